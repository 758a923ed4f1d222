"""Where the points' labels go, so that they cover neither a marker nor each other."""

from collections.abc import Iterator
from typing import NamedTuple

from curlora.report.html.charts import BOTTOM, LEFT, WIDTH, Chart, shortened

_LETTERS, _LETTER_WIDTH, _LINE_HEIGHT = 14, 5.5, 9
_MARKER_RADIUS, _GAP = 4, 5


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def meets(self, other: "Box") -> bool:
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom


class Tag(NamedTuple):
    text: str
    x: float
    """The middle of the text."""
    y: float
    """Its baseline."""


def tags(chart: Chart) -> list[Tag]:
    """A label with no free corner is left out. Its marker's tooltip still has it."""
    points = [(p.label, chart.x(p.x), chart.y(p.y)) for s in chart.series for p in s.points]
    radius = _MARKER_RADIUS
    taken = [Box(x - radius, y - radius, x + radius, y + radius) for _, x, y in points]
    placed = []
    for label, x, y in points:
        text = shortened(label, _LETTERS)
        free = (box for box in _corners(x, y, text) if not any(map(box.meets, taken)))
        if text and (box := next(free, None)):
            taken.append(box)
            placed.append(Tag(text, round((box.left + box.right) / 2, 1), round(box.bottom - 1, 1)))
    return placed


def _corners(x: float, y: float, text: str) -> Iterator[Box]:
    width = _LETTER_WIDTH * len(text)
    for top in (y - _GAP - _LINE_HEIGHT, y + _GAP):
        for left in (x - _GAP - width, x + _GAP):
            box = Box(left, top, left + width, top + _LINE_HEIGHT)
            if box.left >= LEFT and box.right <= WIDTH and box.top >= 0 and box.bottom <= BOTTOM:
                yield box
