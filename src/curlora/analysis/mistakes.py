"""What the answers were: confusions between classes, and rows that were right and became wrong."""

from collections import Counter
from dataclasses import dataclass

from curlora.analysis.statistics import Runs, When
from curlora.store.types import TaskInfo


def confusions(runs: Runs, task: str, when: When) -> Counter[tuple[str, str]]:
    """How often each (gold, answer) pair occurs, summed over the runs."""
    counts: Counter[tuple[str, str]] = Counter()
    for run in runs:
        if scored := run.rows(task, when):
            counts.update(zip(scored.rows.gold, scored.rows.predictions, strict=True))
    return counts


@dataclass(frozen=True)
class LostExample:
    id: str
    text: str | None
    gold: str
    answer: str
    runs: int


@dataclass(frozen=True)
class Flips:
    """Between a task's own training and the end. The counts are means over runs."""

    runs: int
    lost: float
    gained: float
    examples: list[LostExample]


def flips(runs: Runs, task: TaskInfo, texts: dict[str, str], limit: int) -> Flips | None:
    """A row is right if it has the full score. The examples are those lost in most runs."""
    lost: Counter[str] = Counter()
    answers, gained, compared = {}, 0, 0
    for run in runs:
        before, after = run.rows(task.name, "learned"), run.rows(task.name, "final")
        if not before or not after or before is after:
            continue
        rows, was_right, is_right = after.rows, before.rows.scores == 1, after.rows.scores == 1
        compared += 1
        gained += int((is_right & ~was_right).sum())
        for index in (was_right & ~is_right).nonzero()[0]:
            lost[rows.examples[index]] += 1
            answers[rows.examples[index]] = rows.gold[index], rows.predictions[index]
    if not compared:
        return None
    # Without fixed classes the answers are text too, and are shown only where the inputs are.
    if not (task.classes or texts):
        answers = dict.fromkeys(answers, ("", ""))
    examples = [
        LostExample(example, texts.get(example), *answers[example], count)
        for example, count in lost.most_common(limit)
    ]
    return Flips(compared, lost.total() / compared, gained / compared, examples)
