"""Choose the data for the page's charts, heat maps and confusion matrices."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from statistics import fmean

import numpy as np

from curlora.experiment.analysis.diagnosis import majority_class
from curlora.experiment.analysis.study import MethodRuns, StageSequence
from curlora.experiment.report.report import Report
from curlora.render.charts import Chart, Figure, Point, Series, assign_styles
from curlora.render.tables import display_name
from curlora.stats.calibration import COVERAGES, Calibration
from curlora.stats.intervals import Estimate
from curlora.stats.paired import Runs, When
from curlora.store.manifest import TaskInfo

_LOSS_POINTS = 28
_MAX_CLASSES = 14  # With more, the commonest errors are listed in place of a confusion matrix.
_COMMONEST_CONFUSIONS = 10

_Lookup = Callable[[MethodRuns, StageSequence, int], Estimate | None]


@dataclass(frozen=True)
class GridCell:
    """A cell's text, and the depth of its shade from 0 to 1."""

    text: str
    depth: float


@dataclass(frozen=True)
class Grid:
    """A table of shaded cells: a heat map or a confusion matrix."""

    title: str
    corner: str
    columns: list[str]
    rows: list[tuple[str, list[GridCell | None]]]


class Figures:
    """Builds a report's charts, with one style for each method in all of them."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._study = report.study
        self.styles = assign_styles({m.name: m.is_control for m in report.study.main_methods})

    def all(self) -> list[Figure]:
        """Return every figure of the report."""
        along = product((self.scores, self.losses, self.update_sizes), self._study.sequences)
        return [self.trade_off(), self.coverage(), *(draw(sequence) for draw, sequence in along)]

    def scores(self, sequence: StageSequence) -> Figure:
        """Return charts of each task's score and each text's perplexity after every stage.

        A head that gains classes also gets a chart of its accuracy over all classes seen.
        """
        study = self._study
        report = self._report
        run = sequence.reference
        charts = []

        def all_classes(
            method: MethodRuns, _: StageSequence, stage: int, head: str
        ) -> Estimate | None:
            found = report.classes_seen(method, sequence, stage, head)
            return found.accuracy if found else None

        for head in report.growing_heads:
            title = f"{head}: all classes seen"
            chart = self._along_stages(sequence, title, partial(all_classes, head=head))
            charts.append(replace(chart, y_title="accuracy"))
        for name in run.all_tasks:
            task = study.tasks[name]
            chart = self._along_stages(sequence, name, partial(report.score, task=name))
            majority = majority_class(task)
            reference = (majority[1], "majority") if majority else None
            charts.append(replace(chart, y_title=display_name(task.metric), reference=reference))
        for text in run.texts:
            chart = self._along_stages(sequence, text, partial(report.perplexity, text=text))
            charts.append(replace(chart, y_title=report.perplexity_name, log_y=True))
        return _figure(f"Along the sequence{report.title_suffix(sequence)}", charts)

    def trade_off(self) -> Figure:
        """Return charts of forgetting and of the perplexity ratio against the learning score.

        Each method is a point, and a line joins the Pareto frontier of each sweep.
        """
        study = self._study
        groups = {m.family if m.family in study.sweeps else m.name: m for m in study.main_methods}
        charts = []
        for cost, title in (("forgetting", "Forgetting"), ("perplexity_ratio", "Perplexity")):
            series = []
            for name, leader in groups.items():
                points = list(self._trade_offs(study.sweeps.get(name, [leader]), cost))
                if points:
                    series.append(Series(name, self.styles[leader.name], points, frontier(points)))
            y_title = display_name(cost)
            is_ratio = cost == "perplexity_ratio"
            charts.append(Chart(title, "learning score", y_title, series, log_y=is_ratio))
        note = "Further right learned more, and lower lost less."
        if study.sweeps:
            note += (
                " A line joins a sweep's frontier: the settings that no other of them beats on "
                "both. Compare methods at equal learning. Where a label has no room, point at "
                "the marker."
            )
        return _figure("Learning against forgetting", charts, note)

    def coverage(self) -> Figure:
        """Return a chart for each head of its final accuracy against the share of rows answered."""
        tasks = self._study.manifest.tasks
        charts = []
        for head in dict.fromkeys(task.head for task in tasks if task.head):
            series = []
            for method in self._study.main_methods:
                for run in method.done[:1]:
                    calibration = Calibration.of(run.info, run.evaluations[-1], tasks, head)
                    if calibration:
                        points = _coverage_points(method.name, calibration)
                        series.append(Series(method.name, self.styles[method.name], points, points))
            charts.append(Chart(head, "coverage", "accuracy", series))
        note = (
            "Coverage is the share of held-out rows that get a class, the surest first, and the "
            "accuracy is on those rows. With --coverage, predict abstains on the rest."
        )
        return _figure("Accuracy against coverage", charts, note)

    def losses(self, sequence: StageSequence) -> Figure:
        """Return a chart of training loss by step for each task and loss term."""
        methods = {method.name: sequence.runs_of(method) for method in sequence.methods}
        stages = [stage for runs in methods.values() for run in runs for stage in run.record.stages]
        terms = dict.fromkeys(name for stage in stages for name in stage.steps)
        charts = []
        for term in terms:
            if term in ("task", "learning_rate"):  # stored for each step, but not losses
                continue
            for task in sequence.reference.info.tasks:
                curves = {name: _loss_curve(runs, task, term) for name, runs in methods.items()}
                series = [Series(n, self.styles[n], [], c) for n, c in curves.items() if len(c) > 1]
                charts.append(Chart(task, "step", display_name(term), series))
        note = "Means over seeds and over neighbouring steps."
        return _figure(f"Training loss{self._report.title_suffix(sequence)}", charts, note)

    def update_sizes(self, sequence: StageSequence) -> Figure:
        """Return a chart of the adapter's relative update size, |ΔW| / |W|, after every stage."""

        def size(method: MethodRuns, sequence: StageSequence, stage: int) -> Estimate | None:
            if method.is_joint:
                stage = 1 if stage == sequence.reference.last else 0
            runs = [run for run in sequence.runs_of(method) if 0 < stage <= run.last]
            infos = (run.record.stages[stage - 1].info for run in runs)
            sizes = [info.update_size for info in infos if info and info.update_size is not None]
            if not sizes:
                return None
            return Estimate(value=fmean(sizes), low=None, high=None, seeds=len(sizes))

        chart = replace(self._along_stages(sequence, "", size), y_title="|ΔW| / |W|", log_y=True)
        note = "The update's Frobenius norm over the frozen weights', in the adapted layers."
        return _figure(f"The adapter's size{self._report.title_suffix(sequence)}", [chart], note)

    def _along_stages(self, sequence: StageSequence, title: str, value: _Lookup) -> Chart:
        """Return a chart with a line for each method across a sequence's stages.

        `value` looks up the estimate to plot for a method and a stage, or returns None to skip it.
        """
        run = sequence.reference
        methods = sequence.methods
        estimates = {}
        for method in methods:
            for stage in range(run.last + 1):
                found = value(method, sequence, stage)
                if found:
                    estimates[method, stage] = found
        first = 0 if any(stage == 0 for _, stage in estimates) else 1
        points: dict[str, list[Point]] = {}
        for (method, stage), found in estimates.items():
            # Shift the methods sideways, so that their intervals do not hide each other.
            shift = (methods.index(method) - (len(methods) - 1) / 2) * min(0.09, 0.6 / len(methods))
            tooltip = f"{method.name}, {run.stage_name(stage)}: {found.value:.4g}"
            point = Point(stage - first + shift, found.value, None, found.interval, "", tooltip)
            points.setdefault(method.name, []).append(point)
        series = [Series(name, self.styles[name], line, line) for name, line in points.items()]
        names = [run.stage_name(stage) for stage in range(first, run.last + 1)]
        return Chart(title, "after training on", "", series, names)

    def _trade_offs(self, methods: list[MethodRuns], cost: str) -> Iterator[Point]:
        """Yield a point for each method: x is its learning score, and y its metric `cost`."""
        for method in methods:
            metrics = self._study.metrics[method.name]
            x, y = metrics["learning_score"], metrics[cost]
            if x and y:
                swept = method.runs[0].info.swept.values() if len(methods) > 1 else ()
                lost = f"{display_name(cost)} {y.value:z.3f}"
                tooltip = f"{method.name}: learning {x.value:.3f}, {lost}"
                label = ", ".join(map(str, swept))
                yield Point(x.value, y.value, x.interval, y.interval, label, tooltip)


def frontier(points: list[Point]) -> list[Point]:
    """Return the points on the Pareto frontier, from left to right.

    A point is on it if no other point beats it on both higher x and lower y.
    """
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (-point.x, point.y)):
        if not best or point.y < best[-1].y:
            best.append(point)
    return best[::-1]


def heat_maps(report: Report, sequence: StageSequence) -> Iterator[Grid]:
    """Yield a heat map of scores for each method, with a row per stage and a column per task.

    A task's shades span the range of its scores over all methods and stages of `sequence`.
    """
    run = sequence.reference
    methods = sequence.methods
    scores = {}
    for method, stage, task in product(methods, range(run.last + 1), run.all_tasks):
        found = report.score(method, sequence, stage, task)
        if found:
            scores[method, stage, task] = found.value
    by_task = {task: [v for key, v in scores.items() if key[2] == task] for task in run.all_tasks}
    spans = {task: (min(values), max(values)) for task, values in by_task.items() if values}

    def cell(method: MethodRuns, stage: int, task: str) -> GridCell | None:
        value = scores.get((method, stage, task))
        if value is None:
            return None
        low, high = spans[task]
        # Differences of a point or two must not look like the whole range.
        return GridCell(f"{value:.3f}", 1 - (high - value) / max(high - low, 0.1))

    for method in methods:
        rows = []
        for stage in range(run.last + 1):
            name = "all at once" if method.is_joint and stage else run.stage_name(stage)
            cells = [cell(method, stage, task) for task in run.all_tasks]
            if any(cells):
                rows.append((name, cells))
        if rows:
            yield Grid(method.name, "after", run.all_tasks, rows)


def confusion_grids(report: Report, method: MethodRuns) -> Iterator[Grid]:
    """Yield a method's confusion matrix for each task, just after its training and at the end."""
    for task in report.manifest.tasks:
        if not task.classes:
            continue
        if any(run.stage_number("learned", task.name) < run.last for run in method.shown):
            moment = "just learned" if task.train else "untrained"
            yield from _confusion_grid(method.shown, task, "learned", f"{task.name}, {moment}")
        yield from _confusion_grid(method.shown, task, "final", f"{task.name}, at the end")


def _figure(title: str, charts: list[Chart], note: str = "") -> Figure:
    """Return a `Figure` of the charts that have at least one series."""
    return Figure(title, [chart for chart in charts if chart.series], note)


def _coverage_points(method: str, calibration: Calibration) -> list[Point]:
    """Return a classifier's accuracy at each of several coverages, with its threshold there."""
    points = []
    for share in sorted(COVERAGES):
        accuracy, threshold = calibration.accuracy(share), calibration.threshold(share)
        tooltip = f"{method}: {accuracy:.3f} at {share:.0%}, from a probability of {threshold:.3f}"
        points.append(Point(share, accuracy, tooltip=tooltip))
    return points


def _loss_curve(runs: Runs, task: str, term: str) -> list[Point]:
    """Return the curve of one loss term on a task, averaged over runs and neighbouring steps.

    The curve has at most `_LOSS_POINTS` points. Losses that are not finite are left out.
    """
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


def _confusion_grid(runs: Runs, task: TaskInfo, when: When, title: str) -> Iterator[Grid]:
    """Yield a task's confusion matrix at `when`, summed over the runs, if any run scored the task.

    With more than `_MAX_CLASSES` classes, the grid lists only the commonest confusions.
    """
    scored = [found.rows for run in runs if (found := run.rows(task.name, when))]
    counts = Counter(pair for p in scored for pair in zip(p.gold, p.predictions, strict=True))
    totals = Counter(gold for p in scored for gold in p.gold)

    def cell(gold: str, answer: str) -> GridCell | None:
        return GridCell(f"{counts[gold, answer]:,}", counts[gold, answer] / totals[gold])

    answers = list(dict.fromkeys([*task.classes, *totals, *(answer for _, answer in counts)]))
    if counts and len(answers) > _MAX_CLASSES:
        wrong = [pair for pair, _ in counts.most_common() if pair[0] != pair[1]]
        rows = [(" → ".join(pair), [cell(*pair)]) for pair in wrong[:_COMMONEST_CONFUSIONS]]
        yield Grid(f"{title}: the commonest confusions", "gold → answer", ["rows"], rows)
    elif counts:
        rows = [(gold, [cell(gold, a) for a in answers]) for gold in answers if gold in totals]
        yield Grid(title, "gold", answers, rows)
