"""Tables as plain text cells, which every output format draws in its own way."""

import re
from dataclasses import dataclass

from curlora.analysis.comparisons import magnitude, signed
from curlora.analysis.intervals import Estimate

PLUS_MINUS = "\N{PLUS-MINUS SIGN}"
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


@dataclass(frozen=True)
class Cell:
    text: str = ""
    detail: str = ""
    """A second, quieter line, such as the interval."""


MISSING = Cell("-")


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]
    note: str = ""
    labels: int = 1
    """How many of the first columns are words, not numbers."""


def score_cell(found: Estimate | None, *, is_change: bool = False) -> Cell:
    if found is None:
        return MISSING
    text = signed(found.value, 3) if is_change else f"{found.value:.3f}"
    if found.low is None or found.high is None or found.low == found.high:
        return Cell(text)
    return Cell(text, f"{PLUS_MINUS}{max(found.high - found.value, found.value - found.low):.3f}")


def magnitude_cell(found: Estimate | None) -> Cell:
    """For a perplexity or a ratio, whose interval is not symmetric."""
    if found is None:
        return MISSING
    if found.low is None or found.high is None or found.low == found.high:
        return Cell(magnitude(found.value))
    # Never more digits than the value has, or it could seem to lie outside its interval.
    digits = 3 if abs(found.value - 1) < 0.1 else 2 if found.high < 10 else 1
    low, high = (f"{x:.{digits}f}" if x < 1e4 else f"{x:.1e}" for x in (found.low, found.high))
    return Cell(magnitude(found.value), f"{low}-{high}")


def metric_cell(name: str, found: Estimate | None) -> Cell:
    if name == "perplexity_ratio":
        return magnitude_cell(found)
    return score_cell(found, is_change=name.endswith("_transfer"))


def printable(text: str) -> str:
    """On one line, and without the control characters that a terminal or TeX would obey."""
    return _CONTROLS.sub(" ", text)


def spoken(name: str) -> str:
    return {"macro_f1": "macro-F1", "f1": "F1"}.get(name, name.replace("_", " "))
