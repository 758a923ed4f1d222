"""CSV output."""

import csv
import io
import json
import sys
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


def print_predictions(rows: list[tuple[str, dict[str, float]]], form: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # data for a file, whatever the console shows
    if form == "jsonl":
        for number, (prediction, chances) in enumerate(rows, start=1):
            print(json.dumps({"row": number, "prediction": prediction, "probabilities": chances}))
        return
    classes = list(rows[0][1]) if len(rows[0][1]) > 1 else []
    chosen = ["probability"] if rows[0][1] else []
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["row", "prediction", *chosen, *(f"p({name})" for name in classes)])
    for number, (prediction, chances) in enumerate(rows, start=1):
        shown = [chances[name] for name in [prediction] * len(chosen) + classes]
        # Generated text could be a formula to a spreadsheet. A class is the user's own word.
        answer = prediction if chances else inert(prediction)
        writer.writerow([number, answer, *(f"{chance:.6f}" for chance in shown)])
