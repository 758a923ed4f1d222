"""Build an experiment's report from its stored records, and keep its results.json current."""

from collections.abc import Sequence
from pathlib import Path

from curlora.experiment.analysis.merging import merge
from curlora.experiment.analysis.metrics import run_metrics
from curlora.experiment.analysis.results import Results
from curlora.experiment.report.formats import views_of
from curlora.experiment.report.report import Report
from curlora.runtime import in_first_process
from curlora.stats.paired import Trajectory
from curlora.stats.run_results import RunResult, run_result
from curlora.store.files import write_json
from curlora.store.folder import RunFolder
from curlora.store.run_records import RunInfo


@in_first_process
def write_report(folder: RunFolder) -> Report:
    """Rebuild a run folder's results.json and report.html, and return the report."""
    report = Report(folder.read(), [folder.path])
    views_of(report).save(folder)
    return report


def joint_report(paths: Sequence[Path]) -> Report:
    """Read the run folders of one or more experiments, and join them into one report."""
    names = [path.resolve().name for path in paths]
    if len(set(names)) < len(names):
        names = [path.as_posix() for path in paths]
    records = {name: RunFolder.open(path).read() for name, path in zip(names, paths, strict=True)}
    return Report(merge(records), paths)


class LiveResults:
    """Keeps results.json current while an experiment runs, reading each run only as it ends.

    Comparisons between runs wait for `write_report`.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._runs: dict[str, RunResult] = {}

    @in_first_process
    def update(self, changed: RunInfo | None) -> None:
        """Recompute the metrics of the `changed` run, or all if None, and write results.json."""
        folder = self._folder
        manifest = folder.require_manifest()
        infos = [changed] if changed else filter(None, map(folder.run_info, manifest.runs))
        for info in infos:
            run = Trajectory(manifest, folder.read_run(info))
            self._runs[info.id] = run_result(run, run_metrics(run))
        results = Results(runs=list(self._runs.values()), findings=manifest.findings)
        write_json(folder.path / "results.json", results)
