"""Shaded grids: the stage x task heat maps and the confusion matrices."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from curlora.analysis.mistakes import confusions
from curlora.analysis.study import MethodRuns
from curlora.records.types import TaskInfo
from curlora.report.report import Report

_MOST_CLASSES = 14
_COMMONEST_CONFUSIONS = 10


@dataclass(frozen=True)
class Shade:
    text: str
    depth: float
    """From 0 to 1."""


@dataclass(frozen=True)
class Grid:
    title: str
    corner: str
    columns: list[str]
    rows: list[tuple[str, list[Shade | None]]]


def heat_maps(report: Report, order: int) -> Iterator[Grid]:
    """A task's shades span its own lowest and highest score, over all methods and stages."""
    run, methods = report.study.orders[order], report.study.leading
    scores = {
        (method, stage, task): found.value
        for method in methods
        for stage in range(run.last + 1)
        for task in run.columns
        if (found := report.score(method, order, stage, task))
    }
    spans: dict[str, tuple[float, float]] = {}
    for (_, _, task), value in scores.items():
        low, high = spans.get(task, (value, value))
        spans[task] = min(low, value), max(high, value)

    def shade(method: MethodRuns, stage: int, task: str) -> Shade | None:
        if (value := scores.get((method, stage, task))) is None:
            return None
        low, high = spans[task]
        # Differences of a point or two must not look like the whole range.
        return Shade(f"{value:.3f}", 1 - (high - value) / max(high - low, 0.1))

    for method in methods:
        rows = [
            (
                "all at once" if method.is_joint and stage else run.stage_name(stage),
                [shade(method, stage, task) for task in run.columns],
            )
            for stage in range(run.last + 1)
        ]
        if rows := [(name, shades) for name, shades in rows if any(shades)]:
            yield Grid(method.name, "after", run.columns, rows)


def confusion_grids(report: Report, method: MethodRuns) -> Iterator[Grid]:
    for task in (task for task in report.manifest.tasks if task.classes):
        runs = method.shown
        if any(run.stage_number("learned", task.name) < run.last for run in runs):
            moment = "just learned" if task.train else "untrained"
            if counts := confusions(runs, task.name, "learned"):
                yield _confusion_grid(f"{task.name}, {moment}", task, counts)
        if counts := confusions(runs, task.name, "final"):
            yield _confusion_grid(f"{task.name}, at the end", task, counts)


def _confusion_grid(title: str, task: TaskInfo, counts: Counter[tuple[str, str]]) -> Grid:
    totals: Counter[str] = Counter()
    for (gold, _), count in counts.items():
        totals[gold] += count

    def shade(gold: str, answer: str) -> Shade | None:
        return Shade(f"{counts[gold, answer]:,}", counts[gold, answer] / totals[gold])

    answers = list(dict.fromkeys([*task.classes, *totals, *(answer for _, answer in counts)]))
    if len(answers) > _MOST_CLASSES:
        wrong = [pair for pair, _ in counts.most_common() if pair[0] != pair[1]]
        rows = [(" → ".join(pair), [shade(*pair)]) for pair in wrong[:_COMMONEST_CONFUSIONS]]
        return Grid(f"{title}: the commonest confusions", "gold → answer", ["rows"], rows)
    golds = [gold for gold in answers if gold in totals]
    rows = [(gold, [shade(gold, answer) for answer in answers]) for gold in golds]
    return Grid(title, "gold", answers, rows)
