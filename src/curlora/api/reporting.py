"""Results and reports, from the records alone."""

from os import PathLike
from pathlib import Path

from curlora.analysis.results import Results, RunResult, run_result
from curlora.records.folder import RunFolder, write_json
from curlora.records.types import RunInfo


def load_results(folder: str | PathLike[str]) -> Results:
    """The results of a run folder, finished or not, worked out from its records."""
    records = RunFolder(Path(folder).expanduser()).read()
    runs = [run_result(records.manifest, run) for run in records.runs]
    return Results(runs=runs, findings=records.manifest.findings)


def write_report(folder: RunFolder) -> Results:
    """Bring the folder's results.json and report.html up to date."""
    results = load_results(folder.path)
    write_json(folder.path / "results.json", results)
    return results


class LiveResults:
    """Keeps results.json current while an experiment runs, reading each run only as it ends."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._runs: dict[str, RunResult] = {}

    def update(self, changed: RunInfo | None) -> None:
        folder, manifest = self._folder, self._folder.require_manifest()
        for info in [changed] if changed else filter(None, map(folder.run_info, manifest.runs)):
            self._runs[info.id] = run_result(manifest, folder.read_run(info))
        results = Results(runs=list(self._runs.values()), findings=manifest.findings)
        write_json(folder.path / "results.json", results)
