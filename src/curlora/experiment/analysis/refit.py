"""Split a task's forgetting between the head and the model, using the scores of refitted heads."""

from collections.abc import Iterator
from functools import partial

from pydantic import BaseModel

from curlora.findings.wording import make_finding
from curlora.stats.intervals import Estimate, by_seed, estimate_sum
from curlora.stats.paired import PairedStatistic, Runs, ScoredRows, Trajectory, mean_of
from curlora.stats.paired_test import SMALL
from curlora.store.finding_records import Finding
from curlora.store.manifest import TaskInfo


class LossParts(BaseModel):
    """A task's fall in score from just after its training to the end, split into head and model.

    The intervals are uncorrected, and cover only the noise from rows. `head` and `model` need not
    add up to `lost`: just after training, the trained head may have scored above a refitted head,
    as it had fewer classes, or below it.

    Args:
        task: The task, or None for the mean over the earlier tasks.
        lost: The fall in the task's score.
        head: How much of the score a refitted head wins back at the end.
        model: The fall in a refitted head's score, which only the model's features can cause.
        with_new_head: A refitted head's score at the end.
    """

    task: str | None
    lost: Estimate
    head: Estimate
    model: Estimate
    with_new_head: Estimate


def loss_parts(runs: Runs, tasks: list[TaskInfo]) -> list[LossParts]:
    """Return the `LossParts` of each task that was trained before the last stage, then their mean.

    Args:
        runs: One method's finished runs. The result is empty if they have no refitted heads.
        tasks: The experiment's tasks.
    """
    found = {}
    for run in runs:
        for task in tasks:
            parts = _split_loss(run, task)
            if parts:
                found[run, task.name] = parts
    if not found:
        return []
    part_names = list(next(iter(found.values())))

    def mean_in_run(task: str | None, part: str, run: Trajectory) -> PairedStatistic | None:
        """Return one part of a task's loss in a run, or its mean over tasks if `task` is None."""
        statistics = [
            parts[part]
            for (other, name), parts in found.items()
            if other is run and task in (None, name)
        ]
        return mean_of(statistics) if statistics else None

    def estimate_parts(task: str | None) -> LossParts:
        estimates = {}
        for part in part_names:
            seeds = by_seed(runs, partial(mean_in_run, task, part))
            estimates[part] = estimate_sum([seeds], with_seeds=False)
        return LossParts(task=task, **estimates)

    task_names = dict.fromkeys(name for _, name in found)
    return [estimate_parts(name) for name in [*task_names, None]]


def advice(method: str, parts: list[LossParts]) -> Iterator[Finding]:
    """Yield findings that say whether the head, the model or both forgot the earlier tasks.

    Nothing is yielded unless the mean fall in score is both detectable and more than `SMALL`.

    Args:
        method: The method's name.
        parts: The result of `loss_parts`, whose last entry is the mean over the earlier tasks.
    """

    def is_clear(part: Estimate) -> bool:
        return part.value > SMALL and (part.low or 0) > 0

    if not parts:
        return
    mean = parts[-1]
    if not is_clear(mean.lost):
        return
    lost = f"{method}: the earlier tasks lost {100 * mean.lost.value:.1f} points"
    if is_clear(mean.head):
        evidence = f"{lost}, and a new head wins back {100 * mean.head.value:.1f}."
        yield make_finding("head-forgot", evidence, method)
    if is_clear(mean.model):
        evidence = (
            f"{lost}, and even a new head scores {100 * mean.model.value:.1f} less than it did."
        )
        yield make_finding("model-forgot", evidence, method)


def _split_loss(run: Trajectory, task: TaskInfo) -> dict[str, PairedStatistic] | None:
    """Return the statistics of `LossParts` for one task in one run, by field name.

    Return None unless the task was trained before the last stage, and has scores of both the
    trained head and a refitted head just after its training and at the end.
    """

    def refitted_score(stage: int) -> PairedStatistic | None:
        rows = run.evaluations[stage].refit.get(task.name)
        return ScoredRows(task.name, task.eval.digest, rows).score if rows else None

    learned = run.learned_at.get(task.name, run.last)
    if learned == run.last:
        return None
    before, after = run.score(task.name, learned), run.score(task.name, run.last)
    refitted_before, refitted_after = refitted_score(learned), refitted_score(run.last)
    if not (before and after and refitted_before and refitted_after):
        return None
    return {
        "lost": before - after,
        "head": refitted_after - after,
        "model": refitted_before - refitted_after,
        "with_new_head": refitted_after,
    }
