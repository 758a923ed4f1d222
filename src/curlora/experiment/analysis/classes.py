"""Follow each class of a task: its recall before and after, and where its lost rows went."""

from collections import Counter, defaultdict
from statistics import fmean

from pydantic import BaseModel

from curlora.stats.intervals import Estimate, by_seed, estimate_sum
from curlora.stats.paired import Runs, ScoredRows, Trajectory, was_overanswered
from curlora.store.manifest import TaskInfo

_BeforeAndAfter = dict[Trajectory, tuple[ScoredRows, ScoredRows]]


class ClassChange(BaseModel):
    """How one class's recall changed from just after its task was trained to the end of the run.

    The last task, and a task that is only evaluated, are measured from their first score. Counts
    are means over the runs.

    Args:
        task: The task.
        name: The class.
        rows: The number of evaluation rows of the class.
        before: The recall at the earlier stage.
        after: The recall at the end.
        change: `after` - `before` in these runs, with an uncorrected interval over the rows.
        lost: How many rows went from right to wrong.
        gained: How many went from wrong to right.
        went_to: How many of the lost rows got each other answer, commonest first.
        was_overanswered: Whether training the task raised the class's F1. If its recall fell all
            the same, the class was predicted too often before, so the fall is learning and not a
            loss.
    """

    task: str
    name: str
    rows: int
    before: float
    after: float
    change: Estimate
    lost: float
    gained: float
    went_to: dict[str, float]
    was_overanswered: bool = False


def class_changes(runs: Runs, tasks: list[TaskInfo]) -> list[ClassChange]:
    """Return the change in recall of every class that was scored twice, largest fall first.

    Args:
        runs: One method's finished runs.
        tasks: The tasks. Those without classes are skipped.
    """
    found = []
    for task in (task.name for task in tasks if task.classes):
        by_class: dict[str, _BeforeAndAfter] = defaultdict(dict)
        for run in runs:
            before = run.rows(task, run.earlier_stage(task, run.last))
            after = run.rows(task, "final")
            if before and after and before is not after:
                for name in before.by_class.keys() & after.by_class.keys():
                    by_class[name][run] = before.by_class[name], after.by_class[name]
        found += [_class_change(task, name, by_class[name]) for name in sorted(by_class)]
    return sorted(found, key=lambda each: (round(each.change.value, 9), -each.lost))


def _class_change(task: str, name: str, pairs: _BeforeAndAfter) -> ClassChange:
    """Return the `ClassChange` of the class `name`, from its rows before and after in each run."""
    went_to: Counter[str] = Counter()
    gained = 0
    for before, after in pairs.values():
        moves = after.rows.scores - before.rows.scores
        went_to.update(after.rows.predictions[index] for index in (moves < 0).nonzero()[0])
        gained += int((moves > 0).sum())
    changes = by_seed(list(pairs), lambda run: pairs[run][1].score - pairs[run][0].score)
    return ClassChange(
        task=task,
        name=name,
        rows=len(moves),
        before=fmean(before.score.value for before, _ in pairs.values()),
        after=fmean(after.score.value for _, after in pairs.values()),
        change=estimate_sum([changes], with_seeds=False).clip(-1.0, 1.0),
        lost=went_to.total() / len(pairs),
        gained=gained / len(pairs),
        went_to={answer: count / len(pairs) for answer, count in went_to.most_common()},
        was_overanswered=all(was_overanswered(run, task, name, run.last) for run in pairs),
    )
