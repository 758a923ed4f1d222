"""The report's charts of learning against its costs, as one SVG file."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from curlora.analysis.results import MethodResult, Results
from curlora.experiment import CONTROLS
from curlora.report.html.charts import Chart, Point, Series, interval, styles
from curlora.report.html.figures import frontier
from curlora.report.html.page import templates
from curlora.report.tables import spoken

_TEMPLATE = Path(__file__).with_suffix(".svg.jinja")


def trade_off_picture(results: Results) -> str:
    return _picture([_chart(results, "forgetting"), _chart(results, "perplexity_ratio")])


def frontier_picture(results: Results) -> str:
    """For many settings, whose intervals would hide them, and whose ratios crowd just above 1."""
    forgetting, perplexity = _chart(results, "forgetting"), _chart(results, "perplexity_ratio")
    bare = [
        _redrawn(series, [replace(point, x_range=None, y_range=None) for point in series.points])
        for series in forgetting.series
    ]
    rises = [
        _redrawn(series, [_as_rise(point) for point in series.points])
        for series in perplexity.series
        if series.name not in CONTROLS
    ]
    return _picture(
        [
            replace(forgetting, series=bare),
            replace(perplexity, series=rises, y_title="rise in perplexity, %", log_y=True),
        ]
    )


def _picture(charts: list[Chart]) -> str:
    legend = {series.name: series.style for series in charts[0].series}
    template = templates().from_string(_TEMPLATE.read_text(encoding="utf-8"))
    return template.render(charts=charts, styles=legend) + "\n"


def _chart(results: Results, cost: str) -> Chart:
    """Methods with the same first word in their names are a family, with a frontier."""
    families: dict[str, list[Point]] = defaultdict(list)
    for method in results.methods:
        if point := _point(method, cost):
            families[method.method.split()[0]].append(point)
    series = [
        Series(name, style, families[name], frontier(families[name]))
        for name, style in styles({name: name in CONTROLS for name in families}).items()
    ]
    return Chart("", "learning score", spoken(cost), series)


def _as_rise(ratio: Point) -> Point:
    return Point(ratio.x, 100 * (ratio.y - 1), label=ratio.label, tooltip=ratio.tooltip)


def _redrawn(series: Series, points: list[Point]) -> Series:
    return replace(series, points=points, line=frontier(points))


def _point(method: MethodResult, cost: str) -> Point | None:
    x, y = method.metrics["learning_score"], method.metrics[cost]
    if not (x and y):
        return None
    label = method.method.partition(" ")[2].removeprefix("lr=")
    return Point(x.value, y.value, interval(x), interval(y), label, method.method)
