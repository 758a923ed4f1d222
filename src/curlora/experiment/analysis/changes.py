"""Describe in words how the trained models changed, and whether other seeds would do the same."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean

from curlora.experiment.analysis.comparisons import Comparison
from curlora.experiment.analysis.study import Study
from curlora.findings.wording import format_magnitude
from curlora.render.changes import Change
from curlora.stats.paired import PairedStatistic, Runs, Trajectory
from curlora.store.run_records import BARE


def describe_generality(comparison: Comparison, study: Study) -> str:
    """Return a sentence on whether a change in these runs holds for the method, over other seeds.

    The result is "" with one seed, or if no change was confirmed in these runs.
    """
    change = change_of(comparison, study)
    seeds = comparison.estimate.seeds
    if seeds < 2 or change.verdict not in ("higher", "lower"):
        return ""
    amount = comparison.describe(change.scale == "points")
    if comparison.verdict == change.verdict:
        return f"That holds for the method too ({amount})."
    return f"For the method in general, {seeds} seeds are too few to fix the size ({amount})."


def describe_since_bare(runs: Runs, stage_of: Callable[[Trajectory], int]) -> Iterator[str]:
    """Yield sentences that compare the base model, the `start_from` weights and the trained model.

    There is one sentence for each perplexity text and each task that was measured at all three
    points in every run.

    Args:
        runs: The runs, which began from `start_from`. Their values are averaged.
        stage_of: Returns the stage of a run that counts as the trained model.
    """
    measures: dict[str, tuple[Callable[..., PairedStatistic | None], str]] = {
        f"perplexity of {text}": (Trajectory.log_perplexity, text) for text in runs[0].texts
    }
    measures |= {f"score on {task}": (Trajectory.score, task) for task in runs[0].all_tasks}
    for title, (measure, name) in measures.items():
        stages = [[measure(run, name, n) for n in (BARE, 0, stage_of(run))] for run in runs]
        if all(all(statistics) for statistics in stages):
            means = (fmean(s.value for s in column if s) for column in zip(*stages, strict=True))
            is_text = measure is Trajectory.log_perplexity
            bare, start, now = (
                format_magnitude(math.exp(x)) if is_text else f"{x:.3f}" for x in means
            )
            yield f"The {title}: {bare} in the bare model, {start} at the start, and {now} now."


def change_of(comparison: Comparison, study: Study) -> Change:
    """Return a comparison's test of the trained models as a `Change`, which can put it in words.

    The scale is "ratio" for a perplexity, "points" for a proportion, and otherwise "plain".
    """
    assert comparison.these_runs
    if comparison.is_ratio:
        return Change(comparison.these_runs, "ratio", "tokens")
    scale = "points" if study.is_proportion(comparison.task) else "plain"
    return Change(comparison.these_runs, scale, "rows" if comparison.task else "rows a task")
