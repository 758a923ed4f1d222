"""Define tables of plain-text cells, which each output format draws in its own way."""

from dataclasses import dataclass

from curlora.analysis.intervals import Estimate
from curlora.analysis.wording import format_magnitude, format_signed

PLUS_MINUS = "\N{PLUS-MINUS SIGN}"


@dataclass(frozen=True)
class Cell:
    """A cell's text, and a fainter second line such as its interval."""

    text: str = ""
    detail: str = ""


MISSING = Cell("-")


@dataclass(frozen=True)
class Table:
    """A table whose first `labels` columns hold words, and the rest numbers."""

    title: str
    header: list[str]
    rows: list[list[Cell]]
    note: str = ""
    labels: int = 1


def score_cell(found: Estimate | None, *, is_change: bool = False) -> Cell:
    """Show a score, with the longer side of its interval as a margin."""
    if found is None:
        return MISSING
    text = format_signed(found.value, 3) if is_change else f"{found.value:.3f}"
    if found.low is None or found.high is None or found.low == found.high:
        return Cell(text)
    return Cell(text, f"{PLUS_MINUS}{max(found.high - found.value, found.value - found.low):.3f}")


def magnitude_cell(found: Estimate | None) -> Cell:
    """Show a perplexity or a ratio, with both ends of its asymmetric interval."""
    if found is None:
        return MISSING
    if found.low is None or found.high is None or found.low == found.high:
        return Cell(format_magnitude(found.value))
    # With more digits than the value has, the interval could seem not to contain it.
    digits = 3 if abs(found.value - 1) < 0.1 else 2 if found.high < 10 else 1
    low, high = (f"{x:.{digits}f}" if x < 1e4 else f"{x:.1e}" for x in (found.low, found.high))
    return Cell(format_magnitude(found.value), f"{low}-{high}")


def metric_cell(name: str, found: Estimate | None) -> Cell:
    """Show a metric as a ratio, a signed change or a score, according to its name."""
    if name == "perplexity_ratio":
        return magnitude_cell(found)
    return score_cell(found, is_change=name.endswith("_transfer"))


def display_name(name: str) -> str:
    """Return a metric's name as it is written in a sentence."""
    return {
        "macro_f1": "macro-F1",
        "f1": "F1",
        "squad_f1": "SQuAD F1",
        "squad_exact_match": "SQuAD exact match",
        "json": "JSON match",
    }.get(name, name.replace("_", " "))
