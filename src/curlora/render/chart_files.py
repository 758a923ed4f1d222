"""Save a report's charts as SVG or PDF files, each with its legend, on white."""

import re
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from curlora.errors import InputError
from curlora.render.charts import WIDTH, Chart, Figure, Style
from curlora.render.escaping import printable
from curlora.render.page import templates
from curlora.store.files import write_atomically
from curlora.store.whole_folder import require_new_or_empty

CHART_FORMATS = ("svg", "pdf")
_MARGIN = 10
_LINE_HEIGHT = 16
_KEY_WIDTH = 43  # the line and marker before a name, and the gap after it
_LETTER_WIDTH = 6


class _LegendEntry(NamedTuple):
    """A series' name and style, and where its line starts, in pixels."""

    name: str
    style: Style
    x: int
    y: int


def write_charts(figures: Sequence[Figure], out: Path, format_name: str) -> list[Path]:
    """Write each chart to a file that is named for it, and return the files.

    Args:
        figures: A report's figures.
        out: A new or empty folder, since an earlier chart there may have been edited by hand.
        format_name: "svg" or "pdf".
    """
    if format_name not in CHART_FORMATS:
        raise InputError(f'--format: charts are saved as svg or pdf, and not as "{format_name}".')
    if format_name == "pdf" and not find_spec("vl_convert"):
        raise InputError("PDF needs vl-convert. Run `pip install vl-convert-python`, or use svg.")
    require_new_or_empty(out)
    charts = {f"{name}.{format_name}": chart for name, chart in _named_charts(figures).items()}
    if not charts:
        raise InputError("This report has no chart. Use --format latex for its tables.")
    for name, chart in charts.items():
        svg = as_svg([chart])
        write_atomically(out / name, _as_pdf(svg) if format_name == "pdf" else svg)
    return [out / name for name in charts]


def as_svg(charts: Sequence[Chart]) -> str:
    """Draw charts side by side under one legend, as an SVG file that needs nothing else."""
    styles = Figure("", list(charts)).legend
    width = max(len(charts) * WIDTH, *(_entry_width(name) + _MARGIN for name in styles))
    legend = list(_legend(styles, width))
    template = templates().get_template("charts.svg")
    svg = template.render(
        charts=charts, legend=legend, width=width, top=legend[-1].y + _MARGIN, css=_plain_css()
    )
    # XML forbids control characters, which a user's names may have.
    return "".join(f"{printable(line)}\n" for line in svg.split("\n"))


def _as_pdf(svg: str) -> bytes:
    from vl_convert import svg_to_pdf

    return svg_to_pdf(svg)


def _named_charts(figures: Sequence[Figure]) -> dict[str, Chart]:
    """Return the figures' charts by distinct file names, such as `training-loss-mrpc-loss`."""
    named: dict[str, Chart] = {}
    for figure in figures:
        for chart in figure.charts:
            title = f"{figure.title} {chart.title[:40]} {chart.y_title[:40]}".lower()
            words = dict.fromkeys(re.findall(r"[a-z0-9]{2,}|[0-9]", title.replace("'", "")))
            name = stem = "-".join(words)
            copies = 1
            while name in named:
                copies += 1
                name = f"{stem}-{copies}"
            named[name] = chart
    return named


def _legend(styles: dict[str, Style], width: int) -> Iterator[_LegendEntry]:
    """Lay out a legend's entries from left to right, in as many lines as they need."""
    x = y = _MARGIN
    for name, style in styles.items():
        if x + _entry_width(name) > width:
            x, y = _MARGIN, y + _LINE_HEIGHT
        yield _LegendEntry(name, style, x, y)
        x += _entry_width(name)


def _entry_width(name: str) -> int:
    return _KEY_WIDTH + _LETTER_WIDTH * len(name)


def _plain_css() -> str:
    """Return the charts' style sheet with the page's light colours written out.

    Programs that edit or convert SVG do not know CSS variables.
    """
    page = templates().get_template("page.css").render()
    light = dict(re.findall(r"(--\w+): (#\w+)", page.partition("@media")[0]))
    css = templates().get_template("chart.css").render()
    return re.sub(r"var\((--\w+)\)", lambda found: light[found[1]], css)
