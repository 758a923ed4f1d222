"""Compute the accuracy of a head that gains classes, over all the classes that it has seen."""

from collections import defaultdict
from functools import partial, reduce
from operator import add

from pydantic import BaseModel

from curlora.stats.intervals import Estimate, estimate
from curlora.stats.paired import PairedStatistic, Runs, Trajectory, runs_by_stage
from curlora.store.manifest import TaskInfo


class ClassesSeen(BaseModel):
    """A shared head's accuracy after one stage, on the evaluation rows of all its tasks so far.

    Args:
        head: The head's name.
        order: The task order's number.
        stage: The stage's number.
        after: What that stage trained.
        classes: How many classes those rows have.
        accuracy: The share of those rows that are right, averaged over the seeds.
    """

    head: str
    order: int
    stage: int
    after: str
    classes: int
    accuracy: Estimate


def classes_seen(runs: Runs, tasks: list[TaskInfo]) -> list[ClassesSeen]:
    """Return each shared head's accuracy over all classes seen so far, after each stage.

    A head whose tasks all have the same classes gains none, and is left out.

    Args:
        runs: One method's runs.
        tasks: The experiment's tasks, which name their heads.
    """
    by_head = defaultdict(list)
    for task in tasks:
        if task.head:
            by_head[task.head].append(task)
    found = []
    for head, head_tasks in by_head.items():
        for (order, stage, after), stage_runs in runs_by_stage(runs):
            # A task that is only watched gives the head no class, unless it knew them at first.
            class_sources = [
                task for task in head_tasks if task.train or _is_seen(stage_runs[0], task, 0)
            ]
            if len({frozenset(task.eval.classes) for task in class_sources}) < 2:
                continue
            seen = [task for task in head_tasks if _is_seen(stage_runs[0], task, stage)]
            if stage == 0:
                continue
            accuracy = estimate(stage_runs, partial(_pooled_accuracy, seen, stage))
            if accuracy:
                found.append(
                    ClassesSeen(
                        head=str(head),
                        order=order,
                        stage=stage,
                        after=after,
                        classes=len({name for task in seen for name in task.eval.classes}),
                        accuracy=accuracy.clip(0.0, 1.0),
                    )
                )
    return found


def _is_seen(run: Trajectory, task: TaskInfo, stage: int) -> bool:
    """Return whether a run's head has seen a task's classes by `stage`.

    A task that is never trained counts as seen if it was scored at stage 0, since the classifier
    then knew its classes from the start.
    """
    if task.train is None:
        return run.rows(task.name, 0) is not None
    return run.learned_at.get(task.name, stage + 1) <= stage


def _pooled_accuracy(tasks: list[TaskInfo], stage: int, run: Trajectory) -> PairedStatistic | None:
    """Return a run's accuracy over all the tasks' rows at a stage, or None if any is not scored."""
    rows = sum(task.eval.rows for task in tasks)
    weighted = []
    for task in tasks:
        score = run.score(task.name, stage)
        if not score:
            return None
        weighted.append(score * (task.eval.rows / rows))
    return reduce(add, weighted) if weighted else None
