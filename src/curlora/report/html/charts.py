"""Charts as geometry. The template turns them into SVG, and the style sheet colours them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median_low
from typing import NamedTuple

from curlora.analysis.intervals import Estimate

WIDTH, HEIGHT = 360, 250
LEFT, RIGHT, TOP, BOTTOM = 52, 346, 10, 204
_COLOURS = 7
_SHAPES = 5


@dataclass(frozen=True)
class Style:
    """Colour never stands alone: neighbours differ in shape and dashes too."""

    colour: str
    shape: int
    dashes: int

    @classmethod
    def numbered(cls, number: int, *, is_control: bool = False) -> "Style":
        if is_control:
            return cls("control", _SHAPES + number % 2, 3 + number % 2)
        return cls(f"c{number % _COLOURS}", number % _SHAPES, number % 3)


def styles(is_control: Mapping[str, bool]) -> dict[str, Style]:
    """By name, with the controls first."""
    return {
        name: Style.numbered(number, is_control=kind)
        for kind in (True, False)
        for number, name in enumerate(name for name in is_control if is_control[name] == kind)
    }


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    x_range: tuple[float, float] | None = None
    y_range: tuple[float, float] | None = None
    label: str = ""
    tooltip: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    style: Style
    points: list[Point]
    """Drawn as markers."""
    line: list[Point] = field(default_factory=list)


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    start: float
    end: float
    ticks: list[tuple[float, str]]
    is_log: bool = False

    def __call__(self, value: float) -> float:
        """The pixel for a value, held within the axis."""
        share = ((math.log10(value) if self.is_log else value) - self.low) / (self.high - self.low)
        return round(self.start + min(max(share, 0), 1) * (self.end - self.start), 1)


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    y_title: str
    series: list[Series]
    categories: Sequence[str] = ()
    """Names for x = 0, 1, ..., in place of a scale."""
    reference: tuple[float, str] | None = None
    """A horizontal line, and its name."""
    log_y: bool = False

    @cached_property
    def x(self) -> Axis:
        if self.categories:
            room = max(3, 50 // len(self.categories))
            names = [shortened(name, room) for name in self.categories]
            return Axis(-0.5, len(names) - 0.5, LEFT, RIGHT, list(enumerate(names)))
        return _linear(_extent([(point.x, point.x_range) for point in self._points]), LEFT, RIGHT)

    @cached_property
    def y(self) -> Axis:
        reference = [(self.reference[0], None)] if self.reference else []
        extent = _extent([*((point.y, point.y_range) for point in self._points), *reference])
        if self.log_y and extent[0] > 0 and extent[1] / extent[0] > 5:
            return _logarithmic(extent, BOTTOM, TOP)
        return _linear(extent, BOTTOM, TOP)

    @property
    def _points(self) -> list[Point]:
        return [point for series in self.series for point in (*series.points, *series.line)]


def interval(found: Estimate) -> tuple[float, float] | None:
    return None if found.low is None or found.high is None else (found.low, found.high)


def _extent(values: list[tuple[float, tuple[float, float] | None]]) -> tuple[float, float]:
    """Room for the values and their intervals, unless one wide interval would flatten the rest."""
    low, high = min(value for value, _ in values), max(value for value, _ in values)
    ends = [end for _, ends in values for end in ends or ()]
    widths = [ends[1] - ends[0] for _, ends in values if ends and ends[1] > ends[0]]
    slack = max(high - low, median_low(widths or [0]))
    return max(min([low, *ends]), low - slack), min(max([high, *ends]), high + slack)


def _linear(extent: tuple[float, float], start: float, end: float) -> Axis:
    margin = (extent[1] - extent[0]) * 0.06 or abs(extent[0]) * 0.05 or 0.05
    low, high = extent[0] - margin, extent[1] + margin
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
    ticks = [step * n for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    digits = max(0, -math.floor(math.log10(step)))
    labels = [f"{tick:,.{digits}f}" if abs(tick) < 1e5 else f"{tick:.2g}" for tick in ticks]
    return Axis(low, high, start, end, list(zip(ticks, labels, strict=True)))


def _logarithmic(extent: tuple[float, float], start: float, end: float) -> Axis:
    low, high = map(math.log10, extent)
    low, high = low - (high - low) * 0.06, high + (high - low) * 0.06
    powers = range(math.floor(low), min(math.ceil(high), 305), math.ceil((high - low) / 6))
    ticks = [f * 10.0**power for power in powers for f in ((1, 2, 5) if high - low < 2 else (1,))]
    shown = [(tick, f"{tick:g}") for tick in ticks if low <= math.log10(tick) <= high]
    return Axis(low, high, start, end, shown, is_log=True)


def shortened(name: str, room: int) -> str:
    return name if len(name) <= room else f"{name[: room - 1]}\N{HORIZONTAL ELLIPSIS}"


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
