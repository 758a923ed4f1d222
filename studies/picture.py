"""The report's charts of learning against its costs, as one SVG file."""

from collections import defaultdict
from pathlib import Path

from curlora.analysis.results import MethodResult, Results
from curlora.experiment import CONTROLS
from curlora.report.html.charts import Chart, Point, Series, interval, styles
from curlora.report.html.figures import frontier
from curlora.report.html.page import templates
from curlora.report.tables import spoken

_TEMPLATE = Path(__file__).with_suffix(".svg.jinja")


def trade_off_picture(results: Results) -> str:
    """Methods with the same first word in their names are a family, with a frontier."""
    families: dict[str, list[MethodResult]] = defaultdict(list)
    for method in results.methods:
        families[method.method.split()[0]].append(method)
    legend = styles({name: name in CONTROLS for name in families})
    charts = []
    for cost in ("forgetting", "perplexity_ratio"):
        series = []
        for name, methods in families.items():
            points = [point for method in methods if (point := _point(method, cost))]
            series.append(Series(name, legend[name], points, frontier(points)))
        charts.append(Chart("", "learning score", spoken(cost), series, log_y=cost != "forgetting"))
    template = templates().from_string(_TEMPLATE.read_text(encoding="utf-8"))
    return template.render(charts=charts, styles=legend) + "\n"


def _point(method: MethodResult, cost: str) -> Point | None:
    x, y = method.metrics["learning_score"], method.metrics[cost]
    if not (x and y):
        return None
    label = method.method.partition(" ")[2]
    return Point(x.value, y.value, interval(x), interval(y), label, method.method)
