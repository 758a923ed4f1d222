"""What the page's charts show."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import numpy as np

from curlora.analysis.intervals import Estimate
from curlora.analysis.mistakes import confusions
from curlora.analysis.statistics import Runs
from curlora.analysis.study import MethodRuns, StageSequence, majority
from curlora.report.html.charts import Chart, Point, Series, Style, interval, styles
from curlora.report.report import Report
from curlora.report.tables import spoken
from curlora.store.types import TaskInfo

_LOSS_POINTS = 28


@dataclass(frozen=True)
class Figure:
    """Charts that share a legend."""

    title: str
    charts: list[Chart]
    note: str = ""

    @property
    def legend(self) -> dict[str, Style]:
        return {series.name: series.style for chart in self.charts for series in chart.series}


class Figures:
    def __init__(self, report: Report) -> None:
        self._report, self._study = report, report.study
        self.styles = styles({method.name: method.is_control for method in self._study.leading})

    def sequence(self, sequence: StageSequence) -> Figure:
        study, report, run = self._study, self._report, sequence.reference
        charts = []
        for name in run.columns:
            task = study.tasks[name]
            chart = self._along_stages(sequence, name, partial(report.score, task=name))
            reference = (found[1], "majority") if (found := majority(task)) else None
            charts.append(replace(chart, y_title=spoken(task.metric), reference=reference))
        for text in run.texts:
            chart = self._along_stages(sequence, text, partial(report.perplexity, text=text))
            charts.append(replace(chart, y_title="perplexity", log_y=True))
        return _figure(f"Along the sequence{report.title_suffix(sequence)}", charts)

    def trade_off(self) -> Figure:
        """A point for each method. A sweep's points share a style, and a line is its frontier."""
        study = self._study
        groups = {m.family if m.family in study.sweeps else m.name: m for m in study.leading}
        charts = []
        for cost, title in (("forgetting", "Forgetting"), ("perplexity_ratio", "Perplexity")):
            series = []
            for name, leader in groups.items():
                points = list(self._trade_offs(study.sweeps.get(name, [leader]), cost))
                if points:
                    series.append(Series(name, self.styles[leader.name], points, frontier(points)))
            is_ratio = cost == "perplexity_ratio"
            charts.append(Chart(title, "learning score", spoken(cost), series, log_y=is_ratio))
        note = "Further right learned more, and lower lost less."
        if study.sweeps:
            note += (
                " A line joins a sweep's frontier: the settings that no other of them beats on "
                "both. Compare methods at equal learning. Where a label has no room, point at "
                "the marker."
            )
        return _figure("Learning against forgetting", charts, note)

    def losses(self, sequence: StageSequence) -> Figure:
        methods = {method.name: sequence.runs_of(method) for method in sequence.methods}
        stages = [stage for runs in methods.values() for run in runs for stage in run.record.stages]
        terms = dict.fromkeys(name for stage in stages for name in stage.steps)
        charts = []
        for term in (name for name in terms if name not in ("task", "learning_rate")):
            for task in sequence.reference.info.tasks:
                curves = {name: _loss_curve(runs, task, term) for name, runs in methods.items()}
                series = [Series(n, self.styles[n], [], c) for n, c in curves.items() if len(c) > 1]
                charts.append(Chart(task, "step", spoken(term), series))
        note = "Means over seeds and over neighbouring steps."
        return _figure(f"Training loss{self._report.title_suffix(sequence)}", charts, note)

    def update_sizes(self, sequence: StageSequence) -> Figure:
        def size(method: MethodRuns, sequence: StageSequence, stage: int) -> Estimate | None:
            if method.is_joint:
                stage = 1 if stage == sequence.reference.last else 0
            runs = [run for run in sequence.runs_of(method) if 0 < stage <= run.last]
            infos = (run.record.stages[stage - 1].info for run in runs)
            sizes = [info.update_size for info in infos if info and info.update_size is not None]
            return (
                Estimate(value=fmean(sizes), low=None, high=None, seeds=len(sizes))
                if sizes
                else None
            )

        chart = replace(self._along_stages(sequence, "", size), y_title="|ΔW| / |W|", log_y=True)
        note = "The update's Frobenius norm over the frozen weights', in the adapted layers."
        return _figure(f"The adapter's size{self._report.title_suffix(sequence)}", [chart], note)

    def _along_stages(
        self,
        sequence: StageSequence,
        title: str,
        value: Callable[[MethodRuns, StageSequence, int], Estimate | None],
    ) -> Chart:
        run, methods = sequence.reference, sequence.methods
        found = {
            (method, stage): estimate
            for method in methods
            for stage in range(run.last + 1)
            if (estimate := value(method, sequence, stage))
        }
        first = 0 if any(stage == 0 for _, stage in found) else 1
        points: dict[str, list[Point]] = {}
        for (method, stage), estimate in found.items():
            # Side by side, so that the intervals do not hide each other.
            shift = (methods.index(method) - (len(methods) - 1) / 2) * min(0.09, 0.6 / len(methods))
            tooltip = f"{method.name}, {run.stage_name(stage)}: {estimate.value:.4g}"
            point = Point(
                stage - first + shift, estimate.value, None, interval(estimate), "", tooltip
            )
            points.setdefault(method.name, []).append(point)
        series = [Series(name, self.styles[name], line, line) for name, line in points.items()]
        names = [run.stage_name(stage) for stage in range(first, run.last + 1)]
        return Chart(title, "after training on", "", series, names)

    def _trade_offs(self, methods: list[MethodRuns], cost: str) -> Iterator[Point]:
        for method in methods:
            metrics = self._study.metrics[method.name]
            if (x := metrics["learning_score"]) and (y := metrics[cost]):
                swept = method.runs[0].info.swept.values() if len(methods) > 1 else ()
                tooltip = f"{method.name}: learning {x.value:.3f}, {spoken(cost)} {y.value:.3f}"
                label = ", ".join(map(str, swept))
                yield Point(x.value, y.value, interval(x), interval(y), label, tooltip)


def frontier(points: list[Point]) -> list[Point]:
    """The points that no other beats on both more x and less y, from left to right."""
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (-point.x, point.y)):
        if not best or point.y < best[-1].y:
            best.append(point)
    return best[::-1]


def _figure(title: str, charts: list[Chart], note: str = "") -> Figure:
    return Figure(title, [chart for chart in charts if chart.series], note)


def _loss_curve(runs: Runs, task: str, term: str) -> list[Point]:
    curves = [
        np.asarray(stage.steps[term], dtype=float)[np.asarray(stage.steps["task"]) == task]
        for run in runs
        for stage in run.record.stages
        if term in stage.steps and task in stage.tasks
    ]
    if not curves:
        return []
    steps, values = np.hstack([np.arange(len(curve)) for curve in curves]), np.hstack(curves)
    steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
    bins = steps // (steps.max(initial=0) // _LOSS_POINTS + 1)
    sums = zip(np.bincount(bins), np.bincount(bins, steps), np.bincount(bins, values), strict=True)
    return [Point(step / count + 1, value / count) for count, step, value in sums if count]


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


def heat_maps(report: Report, sequence: StageSequence) -> Iterator[Grid]:
    """A task's shades span its own lowest and highest score, over all methods and stages."""
    run, methods = sequence.reference, sequence.methods
    scores = {
        (method, stage, task): found.value
        for method in methods
        for stage in range(run.last + 1)
        for task in run.columns
        if (found := report.score(method, sequence, stage, task))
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
