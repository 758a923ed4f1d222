"""Every estimate as one row of CSV."""

import csv
import io
from collections.abc import Iterator

from curlora.analysis.results import MethodResult
from curlora.report.report import Report
from curlora.report.tables import printable

_HEADER = ("method", "order", "stage", "after", "task", "measure", "value", "low", "high", "seeds")
_FORMULA_STARTS = ("=", "+", "-", "@")


def as_csv(report: Report) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow((*_HEADER, "runs_done", "runs"))
    for method in report.results.methods:
        runs = (method.runs.get("done", 0), sum(method.runs.values()))
        writer.writerows(map(_cell, (method.method, *row, *runs)) for row in _rows(method))
    return output.getvalue()


def _rows(method: MethodResult) -> Iterator[tuple[object, ...]]:
    for seen in (*method.scores, *method.perplexities):
        for name, found in seen.measures.items():
            yield seen.order, seen.stage, seen.after, seen.task, name, *found.model_dump().values()
    for name, metric in method.metrics.items():
        if metric:
            yield None, None, None, None, name, *metric.model_dump().values()


def _cell(value: object) -> object:
    return inert(printable(value).strip()) if isinstance(value, str) else value


def inert(text: str) -> str:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
