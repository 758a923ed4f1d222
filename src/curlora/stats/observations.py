"""Estimate each task's score after each stage, over a method's seeds."""

from collections import defaultdict
from collections.abc import Iterable

from pydantic import BaseModel

from curlora.stats.intervals import (
    Estimate,
    by_seed,
    estimate_proportion,
    estimate_sum,
)
from curlora.stats.paired import PROPORTIONS, PairedStatistic, Runs, Trajectory, runs_by_stage
from curlora.store.manifest import TaskInfo
from curlora.store.measurements import CUT_SHORT
from curlora.store.run_records import Status

_SHARES = (*PROPORTIONS, CUT_SHORT, "acc_norm", "flexible_extract")
_CLASS_MEASURES = ("macro_f1", "balanced_accuracy")


class Observation(BaseModel):
    """The estimates for one task or perplexity text after one stage, averaged over seeds.

    Args:
        order: The task order's number.
        stage: The stage's number; 0 is the untrained model.
        after: What the method trained in that stage, or a checkpoint's name.
        task: The task or perplexity text.
        measures: The estimates by name, with the task's own metric first.
    """

    order: int
    stage: int
    after: str
    task: str
    measures: dict[str, Estimate]


def _estimate_measures(runs: Runs, task: TaskInfo, stage: int) -> dict[str, Estimate]:
    """Return the estimate of every measure of a task at one stage, by the measure's name.

    The task's metric comes first, then macro-F1 and balanced accuracy if the task has classes,
    then any other stored measures. The result is empty if no run scored the task at that stage.
    """
    statistics: dict[str, dict[Trajectory, PairedStatistic]] = defaultdict(dict)
    for run in runs:
        scored = run.rows(task.name, stage)
        if not scored:
            continue
        measures = {task.metric: scored.score}
        if task.classes:
            measures |= scored.class_measures()
        for name, values in scored.rows.measures.items():
            measures.setdefault(name, scored.mean(values))
        for name, statistic in measures.items():
            statistics[name][run] = statistic
    estimates = {}
    for name, by_run in statistics.items():
        seeds = by_seed(runs, by_run.get)
        estimate = estimate_proportion(seeds) if name in _SHARES else estimate_sum([seeds])
        estimates[name] = estimate.clip(0.0, 1.0) if name in _CLASS_MEASURES else estimate
    return estimates


class MethodScores(BaseModel):
    """One method's scores, averaged over its seeds. All of a diff's models count as one method.

    Args:
        method: The method's name.
        runs: How many of its runs have each status.
        scores: The estimates for each task after each stage.
    """

    method: str
    runs: dict[Status, int]
    scores: list[Observation]


def observe_scores(runs: Runs, tasks: Iterable[TaskInfo]) -> list[Observation]:
    """Return an `Observation` for each task, at each stage at which the runs scored that task.

    Args:
        runs: One method's runs. Their seeds are averaged, and their task orders are kept apart.
        tasks: The tasks to include.
    """
    observations = []
    tasks = list(tasks)
    for (order, stage, after), members in runs_by_stage(runs):
        for task in tasks:
            measures = _estimate_measures(members, task, stage)
            if measures:
                observations.append(
                    Observation(
                        order=order, stage=stage, after=after, task=task.name, measures=measures
                    )
                )
    return observations
