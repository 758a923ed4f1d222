"""Compare a classifier with what it was before its latest task, as a monthly report should."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from curlora.findings.wording import amend_command, make_finding
from curlora.stats.intervals import Estimate, estimate_sum
from curlora.stats.paired import ScoredRows, Trajectory
from curlora.store.finding_records import Finding
from curlora.store.manifest import TaskInfo
from curlora.store.measurements import Predictions

# Two classes cannot be told apart if their shares of rows that go to each other sum to this. It
# is 1 for classes that are one, however the head divides their rows.
_SWAPPED_SHARE = 0.7
_FEWEST_ROWS = 8  # of each class


class WorseClass(BaseModel):
    """A class of which the latest task lost held-out rows, in all the head's tasks together.

    Args:
        name: The class.
        rows: How many held-out rows it has.
        before: How many of them were right before the latest task.
        after: How many are right now.
        confused_with: How many of the lost rows got each other class, commonest first.
    """

    name: str
    rows: int
    before: int
    after: int
    confused_with: dict[str, int]


class LatestTask(BaseModel):
    """What the latest task did to a head that had some of its classes already.

    It is of the run that `predict` and `export` use by default.

    Args:
        task: The latest task.
        previous: What the stage before it trained.
        rows: How many held-out rows the task has.
        new_class_rows: How many of those are of classes that the head did not have before.
        before: The accuracy on those rows before the task was trained.
        after: The accuracy on them now.
        change: `after` - `before`, with a paired 95% interval over the rows.
        worse: The classes that got worse, the one that lost most rows first.
    """

    task: str
    previous: str
    rows: int
    new_class_rows: int
    before: float
    after: float
    change: Estimate
    worse: list[WorseClass]


def latest_task(run: Trajectory, tasks: Sequence[TaskInfo]) -> LatestTask | None:
    """Return what a finished run's last task changed, or None if it was not scored beforehand."""
    if run.last < 2:
        return None
    earlier, last = run.evaluations[-2:]
    name = run.record.stages[-1].tasks[-1] if run.record.stages[-1].tasks else ""
    if name not in earlier.upcoming or name not in last.predictions:
        return None
    before = ScoredRows(name, "", earlier.upcoming[name])
    after = ScoredRows(name, "", last.predictions[name])
    head = next(task.head for task in tasks if task.name == name)
    was = earlier.predictions | earlier.upcoming
    scored_twice = was.keys() & last.predictions.keys()
    names = [task.name for task in tasks if task.head == head and task.name in scored_twice]
    change = estimate_sum([{run.info.seed: after.score - before.score}], with_seeds=False)
    known = set(before.rows.classes or ())
    return LatestTask(
        task=name,
        previous=run.stage_name(run.last - 1),
        rows=len(after.rows.gold),
        new_class_rows=sum(label not in known for label in after.rows.gold),
        before=before.score.value,
        after=after.score.value,
        change=change.clip(-1.0, 1.0),
        worse=_worse_classes([(was[each], last.predictions[each]) for each in names]),
    )


def indistinct_classes(
    run: Trajectory, tasks: Sequence[TaskInfo], folder: Path
) -> Iterator[Finding]:
    """Yield a finding for each two classes that a run's last heads answer for each other.

    Args:
        run: A finished run of `ridge`. Other methods also confuse classes by forgetting them.
        tasks: The experiment's tasks.
        folder: The run folder, for the command.
    """
    final = run.evaluations[-1].predictions
    for head in dict.fromkeys(task.head for task in tasks if task.head):
        splits = [final[task.name] for task in tasks if task.head == head and task.name in final]
        pairs = Counter(pair for p in splits for pair in zip(p.gold, p.predictions, strict=True))
        rows = Counter(label for split in splits for label in split.gold)
        classes = splits[0].classes if splits else None
        # If a head's only two classes are alike, the task was not learned.
        if not classes or len(classes) < 3:
            continue
        confused = {frozenset(pair) for pair in pairs if pair[0] != pair[1]}
        for old, new in sorted(
            sorted(pair, key=classes.index) for pair in confused if pair <= {*classes}
        ):
            if min(rows[old], rows[new]) < _FEWEST_ROWS:
                continue
            if pairs[old, new] / rows[old] + pairs[new, old] / rows[new] >= _SWAPPED_SHARE:
                evidence = (
                    f'"{old}" and "{new}" cannot be told apart: {pairs[old, new]:,} of '
                    f"{rows[old]:,} held-out rows of the first get the second, and "
                    f"{pairs[new, old]:,} of {rows[new]:,} the other way. If they are one class, "
                    f"merge them: {amend_command(folder, head, '--rename', f'{old}={new}')}"
                )
                yield make_finding("classes-indistinct", evidence, run.info.method)


def _worse_classes(splits: Sequence[tuple[Predictions, Predictions]]) -> list[WorseClass]:
    """Return the classes with fewer rows right, given each split's predictions before and after."""
    rows: Counter[str] = Counter()
    right_before: Counter[str] = Counter()
    right_after: Counter[str] = Counter()
    went_to: dict[str, Counter[str]] = {}
    for before, after in splits:
        was = dict(zip(before.examples, before.predictions, strict=True))
        for example, gold, answer in zip(
            after.examples, after.gold, after.predictions, strict=True
        ):
            rows[gold] += 1
            right_before[gold] += was.get(example) == gold
            right_after[gold] += answer == gold
            if was.get(example) == gold != answer:
                went_to.setdefault(gold, Counter())[answer] += 1
    return [
        WorseClass(
            name=name,
            rows=rows[name],
            before=right_before[name],
            after=right_after[name],
            confused_with=dict(went_to[name].most_common()),
        )
        for name, _ in (right_before - right_after).most_common()
    ]
