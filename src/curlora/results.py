"""The functions that read a run folder of any kind, such as `load_results` and `gate`.

Each checks whether the folder holds a diff or an experiment, and calls the matching package.
"""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal

from curlora.diff.formats import diff_views
from curlora.diff.gate import judge_diff
from curlora.diff.report import DiffReport, DiffResults
from curlora.errors import InputError
from curlora.experiment.analysis.results import Results
from curlora.experiment.api.gate import judge_experiment
from curlora.experiment.api.report import joint_report
from curlora.experiment.report.formats import views_of
from curlora.gating.limits import Gate, Limits
from curlora.gating.stage_runs import StageRuns
from curlora.gating.verdict import Verdict
from curlora.render.chart_files import write_charts
from curlora.render.views import Views
from curlora.store.folder import RunFolder
from curlora.store.ownership import claim


def load_results(folder: str | PathLike[str]) -> Results | DiffResults:
    """Compute the results of a run folder, finished or not. No model is loaded.

    Args:
        folder: The run folder.
    Returns:
        The contents of the folder's results.json, as objects.
    """
    opened = RunFolder.open(folder)
    if opened.require_manifest().diff:
        return DiffReport(opened).results()
    return joint_report([opened.path]).results


def compare(
    *folders: str | PathLike[str], out: str | PathLike[str] | None = None
) -> Results | DiffResults:
    """Compare the methods of one or more run folders with each other.

    Args:
        *folders: Run folders. `InputError` is raised unless they were scored on the same examples.
        out: A folder to write results.json and report.html to.
    Returns:
        The results of all their runs. Runs that differ only in their seed are pooled.
    """
    views = report_on(folders)
    if out is not None:
        save_elsewhere(views, out)
    assert isinstance(views.results, Results | DiffResults)
    return views.results


def save_charts(
    *folders: str | PathLike[str], out: str | PathLike[str], format: Literal["svg", "pdf"] = "svg"
) -> list[Path]:
    """Save each chart of a report as a file of its own, with its legend.

    Args:
        *folders: A run folder, or several to compare.
        out: A new or empty folder.
        format: `svg`, or `pdf`, which needs the extra `pdf`.
    Returns:
        The files that were written.
    """
    return write_charts(report_on(folders).figures(), Path(out).expanduser(), format)


def report_on(folders: Sequence[str | PathLike[str]]) -> Views:
    """Read run `folders` (one diff, or any experiments), and return the report in every format."""
    paths = [Path(folder).expanduser() for folder in folders]
    if not paths:
        raise InputError("Give at least one run folder.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("A folder is given twice. Give each once.")
    if not any(RunFolder.open(path).require_manifest().diff for path in paths):
        return views_of(joint_report(paths))
    if len(paths) > 1:
        raise InputError(
            "A diff is reported alone. To compare fine-tunes, give them all to `curlora diff`."
        )
    return diff_views(DiffReport(RunFolder(paths[0])))


def save_elsewhere(views: Views, out: str | PathLike[str]) -> None:
    """Write the report `views` as results.json and report.html in the folder `out`.

    Raises `InputError` if `out` is a run folder, or if a user's file would be replaced.
    """
    folder = RunFolder(Path(out).expanduser())
    if folder.has_manifest or folder.imported.has_manifest:
        raise InputError(
            f"--out {out}: is a run folder, and its own report would be replaced. Give another."
        )
    claim(folder, [folder.manifest_file])
    views.save(folder)


def gate(
    folder: str | PathLike[str],
    *,
    max_drop: float | None = None,
    max_perplexity_ratio: float | None = None,
    min_scores: Mapping[str, float] | None = None,
    against: str | int | PathLike[str] | None = None,
    method: str | None = None,
    seed: int | None = None,
    order: int | None = None,
    stage: str | int | None = None,
    max_class_drop: float | None = None,
    max_drift: float | None = None,
    every_run: bool = False,
) -> Verdict:
    """Check a method against limits: the mean of its runs, and the run that `export` writes.

    Whatever the limits, it fails if `diff` found damage or was inconclusive, if a finding voids a
    figure that is judged, or if the folder's last command failed. A diff's folder needs no limit.

    Args:
        folder: A run folder, or one that `score` wrote.
        max_drop: The most that any one task's score may fall.
        max_perplexity_ratio: The most that perplexity may grow, as a factor.
        min_scores: The least that each of these tasks may score.
        against: The baseline for drops and ratios: another run folder, or a stage.
        method: The method, as `--method` names it. By default the only one besides the controls.
        seed: Judge only this seed.
        order: Judge only this task order.
        stage: A stage's number, or the task that it trained. By default the last.
        max_class_drop: The most that any one class's recall may fall.
        max_drift: For a folder of `diff`, the most drift, in nats. By default 0.5.
        every_run: Each of the other runs must also keep the limits by itself.
    Returns:
        A verdict with `passed`; `checks` with `subject`, `limit`, `estimate` and `passed`; and
        `failing_alone`, the checks that each run fails by itself.
    """
    relative_limits = [max_drop, max_class_drop, max_perplexity_ratio]
    all_limits = [*relative_limits, max_drift, *(min_scores or {}).values()]
    given = [limit for limit in all_limits if limit is not None]
    if not (given or RunFolder.open(folder).require_manifest().diff):
        raise InputError(
            "Give a limit: --max-drop, --max-class-drop, --max-drift, --max-perplexity-ratio or "
            "--min-score."
        )
    if not all(map(math.isfinite, given)):
        raise InputError("A limit must be a finite number.")
    if against is not None and all(limit is None for limit in relative_limits):
        raise InputError("--against has no effect without a limit on a drop or a ratio.")
    candidate = StageRuns.read(RunFolder.open(folder), method, seed, order, stage)
    baseline = None if against is None else candidate.baseline(against)
    limits = Limits(max_drop, max_class_drop, max_perplexity_ratio, min_scores or {}, max_drift)
    if candidate.manifest.diff:
        return judge_diff(Gate(candidate, baseline), limits)
    return judge_experiment(Gate(candidate, baseline), limits, every_run)
