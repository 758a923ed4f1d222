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
        writer.writerows(map(_inert, (method.method, *row, *runs)) for row in _rows(method))
    return output.getvalue()


def _rows(method: MethodResult) -> Iterator[tuple[object, ...]]:
    for seen in (*method.scores, *method.perplexities):
        for name, found in seen.measures.items():
            yield seen.order, seen.stage, seen.after, seen.task, name, *found.model_dump().values()
    for name, metric in method.metrics.items():
        if metric:
            yield None, None, None, None, name, *metric.model_dump().values()


def _inert(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value).strip()
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
