"""Define tables of plain-text cells, which each output format draws in its own way."""

from dataclasses import dataclass, field, replace
from statistics import fmean, stdev

from curlora.findings.wording import format_magnitude, format_signed
from curlora.stats.intervals import Estimate
from curlora.stats.paired import RATIOS
from curlora.store.measurements import SHORT_CONTEXT

PLUS_MINUS = "\N{PLUS-MINUS SIGN}"
WITH_INTERVALS = "With 95% intervals."


@dataclass(frozen=True)
class Cell:
    """One cell of a report's table.

    Args:
        text: The main text.
        detail: A fainter second line, such as the interval.
        estimate: The estimate that the cell shows, if any. `with_deviation` reads it.
    """

    text: str = ""
    detail: str = ""
    estimate: Estimate | None = field(default=None, compare=False)

    def with_deviation(self) -> "Cell":
        """Return a cell with the mean and standard deviation over seeds, in place of the interval.

        With fewer than two seeds, or a number in scientific notation, only the text is kept. A
        cell with no estimate is returned unchanged.
        """
        if not self.estimate:
            return self
        values = list(self.estimate.by_seed.values())
        if len(values) < 2 or "e" in self.text:
            return Cell(self.text)
        digits = len(self.text.partition(".")[2])
        sign = "+" if self.text.startswith("+") else ""
        mean = f"{fmean(values):{sign}.{digits}f}"
        return Cell(mean, f"{PLUS_MINUS}{stdev(values):.{digits}f}")


MISSING = Cell("-")


@dataclass(frozen=True)
class ReportTable:
    """A table of a report, independent of the output format.

    Args:
        title: The table's title.
        header: The column headings.
        rows: The cells of each row.
        note: A remark to print with the table.
        labels: How many of the first columns hold words. The rest hold numbers.
    """

    title: str
    header: list[str]
    rows: list[list[Cell]]
    note: str = ""
    labels: int = 1

    def with_deviations(self) -> "ReportTable":
        """Return the table with standard deviations over seeds in place of its intervals."""
        if not any(cell.estimate for row in self.rows for cell in row):
            return self
        rows = [[cell.with_deviation() for cell in row] for row in self.rows]
        note = self.note.removeprefix(WITH_INTERVALS).strip()
        return replace(
            self,
            rows=rows,
            note=f"Mean and, with several seeds, standard deviation. {note}".strip(),
        )


def score_cell(found: Estimate | None, *, is_change: bool = False) -> Cell:
    """Return a cell with a score and its margin of error, or both ends of an asymmetric interval.

    Args:
        found: The score's estimate. None gives the `MISSING` cell.
        is_change: Whether the score is a difference, which is shown with its sign.
    """
    if found is None:
        return MISSING
    text = format_signed(found.value, 3) if is_change else f"{found.value:z.3f}"
    if found.low is None or found.high is None or found.low == found.high:
        return Cell(text, "", found)
    shorter, longer = sorted([found.high - found.value, found.value - found.low])
    if shorter < 0.8 * longer:
        between = " to " if is_change or found.low < 0 else "-"
        digits = 2 if longer > 0.05 else 3
        return Cell(text, f"{found.low:z.{digits}f}{between}{found.high:z.{digits}f}", found)
    return Cell(text, f"{PLUS_MINUS}{longer:.3f}", found)


def magnitude_cell(found: Estimate | None) -> Cell:
    """Return a cell with a perplexity or a ratio and both ends of its interval, or `MISSING`."""
    if found is None:
        return MISSING
    if found.low is None or found.high is None or found.low == found.high:
        return Cell(format_magnitude(found.value), "", found)
    # With more digits than the value has, the interval could seem not to contain it.
    if abs(found.value - 1) < 0.1:
        digits = 3
    elif found.high < 10:
        digits = 2
    else:
        digits = 1
    low, high = (f"{x:.{digits}f}" if x < 1e4 else f"{x:.1e}" for x in (found.low, found.high))
    return Cell(format_magnitude(found.value), f"{low}-{high}", found)


def metric_cell(name: str, found: Estimate | None) -> Cell:
    """Return a cell that shows the metric `name` as a ratio, a signed change or a score."""
    if name in RATIOS:
        return magnitude_cell(found)
    return score_cell(found, is_change=name.endswith("_transfer"))


def display_name(name: str) -> str:
    """Return a metric's name as it is written in a sentence."""
    return {
        "macro_f1": "macro-F1",
        "f1": "F1",
        "checked_f1": "fact-checked F1",
        "squad_f1": "SQuAD F1",
        "squad_exact_match": "SQuAD exact match",
        "json": "JSON match",
        "short_perplexity_ratio": f"perplexity ratio, first {SHORT_CONTEXT} tokens",
    }.get(name, name.replace("_", " "))
