"""Draw a study's charts of learning against forgetting and perplexity as one SVG file."""

from collections import defaultdict
from dataclasses import replace

from curlora.config.specs import is_control
from curlora.experiment.analysis.results import Results
from curlora.experiment.report.html.figures import frontier
from curlora.render.chart_files import as_svg
from curlora.render.charts import Chart, Point, Series, assign_styles


def trade_off_picture(results: Results) -> str:
    """Plot forgetting and the perplexity ratio against the learning score, with intervals."""
    return as_svg(
        [
            _chart("forgetting", _points(results, "forgetting")),
            _chart("perplexity ratio", _points(results, "perplexity_ratio"), log_y=True),
        ]
    )


def frontier_picture(results: Results) -> str:
    """Plot many settings: without intervals, which would hide them, and with ratios as rises."""
    forgetting = [replace(p, x_range=None, y_range=None) for p in _points(results, "forgetting")]
    # The ratios crowd just above 1, so plot their rise on a log scale.
    rises = [
        replace(ratio, y=100 * (ratio.y - 1), x_range=None, y_range=None)
        for ratio in _points(results, "perplexity_ratio")
    ]
    rise = _chart("rise in perplexity, %", rises, log_y=True)
    adapted = [series for series in rise.series if not is_control(series.name)]
    return as_svg([_chart("forgetting", forgetting), replace(rise, series=adapted)])


def _chart(cost: str, points: list[Point], *, log_y: bool = False) -> Chart:
    """Plot a series and a frontier for each family: the methods with the same first word."""
    families: dict[str, list[Point]] = defaultdict(list)
    for point in points:
        families[point.tooltip.split()[0]].append(point)
    series = [
        Series(name, style, families[name], frontier(families[name]))
        for name, style in assign_styles({name: is_control(name) for name in families}).items()
    ]
    return Chart("", "learning score", cost, series, log_y=log_y)


def _points(results: Results, cost: str) -> list[Point]:
    points = []
    for each in results.methods:
        x, y = each.metrics["learning_score"], each.metrics[cost]
        if x and y:
            label = each.method.partition(" ")[2].removeprefix("lr=")
            points.append(Point(x.value, y.value, x.interval, y.interval, label, each.method))
    return points
