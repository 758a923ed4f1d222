"""The tables behind the answer: the tests, the cost, and what is needed to repeat the runs."""

import json
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from curlora.analysis.comparisons import ALL_PAIRS_UP_TO, Comparison, Question, counted
from curlora.analysis.study import MethodRuns
from curlora.progress import duration
from curlora.report.report import Report
from curlora.report.tables import MISSING, Cell, Table, magnitude_cell, score_cell, spoken
from curlora.store.types import SplitInfo

_QUESTIONS: dict[Question, tuple[str, str]] = {
    "learning": ("Learning: each method against the controls", ""),
    "retention": ("Forgetting: each task at the end against just after its training", "earlier"),
    "perplexity": ("Perplexity: the end against the untrained model", "untrained"),
    "methods": ("Each method against the others", ""),
}


def comparison_tables(report: Report) -> Iterator[Table]:
    def row(found: Comparison, itself: str) -> list[Cell]:
        is_ratio = found.measure == "perplexity_ratio"
        p = found.p_adjusted
        return [
            Cell(found.method),
            Cell(found.against or itself),
            Cell(found.task or spoken(found.measure)),
            Cell(found.verdict),
            magnitude_cell(found.estimate)
            if is_ratio
            else score_cell(found.estimate, is_change=True),
            MISSING if p is None else Cell("<0.001" if p < 0.001 else f"{p:.3f}"),
        ]

    header = ["method", "against", "on", "verdict", "difference or ratio", "corrected p"]
    for question, (title, itself) in _QUESTIONS.items():
        rows = [row(c, itself) for c in report.results.comparisons if c.question == question]
        note = ""
        if (
            question == "methods"
            and sum(bool(m.done) for m in report.study.leading) > ALL_PAIRS_UP_TO
        ):
            note = f"With over {ALL_PAIRS_UP_TO} methods, each is compared with the best one only."
        if rows:
            yield Table(title, header, rows, note, labels=4)


def cost_table(report: Report) -> Table:
    """Empty for runs that were trained elsewhere."""
    by_id, rows = {run.id: run for run in report.results.runs}, []
    for method in report.study.methods:
        runs = [by_id[run.info.id] for run in method.shown]
        runs = [run for run in runs if run.cost.adapter_parameters is not None]
        if not runs:
            continue
        trainable = runs[0].trainable_parameters
        rows.append(
            [
                Cell(method.name, "" if method.done else "so far"),
                MISSING if trainable is None else Cell(f"{trainable:,}"),
                Cell(f"{max(run.cost.adapter_parameters or 0 for run in runs):,}"),
                Cell(duration(fmean(run.cost.train_seconds for run in runs))),
                Cell(f"{fmean(run.cost.train_tokens for run in runs):,.0f}"),
            ]
        )
    header = ["method", "trainable parameters", "stored parameters", "training time", "tokens"]
    return Table("Cost of one run", header, rows, "Heads and padding are not counted.")


def provenance_tables(report: Report) -> list[Table]:
    manifest = report.manifest
    facts = dict(manifest.environment)
    if model := manifest.model:
        about = {"model": model.name, "revision": model.revision, "dtype": model.dtype}
        facts = {key: _plain(value) for key, value in (model.settings | about).items()} | facts
    data = [
        [
            Cell(task.name, role),
            Cell(_rows(split), _plain(task.settings.get(role, ""))),
            Cell(split.digest),
        ]
        for task in manifest.tasks
        for role, split in (("train", task.train), ("dev", task.dev), ("eval", task.eval))
        if split and split.rows
    ]
    for text in manifest.texts:
        windows = (
            f"window {text.window:,}, stride {text.stride:,}" if text.window and text.stride else ""
        )
        size = Cell(f"{text.scored_tokens:,} scored tokens", windows)
        data.append([Cell(text.name, "perplexity"), size, Cell(text.digest)])
    tasks = {
        task.name: {"format": task.format, "metric": task.metric} | task.settings
        for task in manifest.tasks
    }
    tables = [
        _listing("Model and versions", facts),
        Table("Data", ["", "size", "digest"], data, labels=3),
        _listing("Tasks", {name: _plain(settings) for name, settings in tasks.items()}),
        *(_listing(f"Settings of {m.name}", _settings(m)) for m in report.study.methods),
    ]
    return [table for table in tables if table.rows]


def _rows(split: SplitInfo) -> str:
    classes = ", ".join(f"{label} {count:,}" for label, count in split.classes.items())
    detail = classes if len(split.classes) <= 6 else f"{len(split.classes)} classes"
    return counted(split.rows, "row") + (f" ({detail})" if detail else "")


def _settings(method: MethodRuns) -> dict[str, str]:
    """A training setting is given once if every task has the same."""
    settings = dict(method.settings)
    by_task: dict[str, dict[str, str]] = defaultdict(dict)
    training = settings.pop("training", {})
    for task, values in training.items():
        for key, value in values.items():
            by_task[key][task] = _plain(value)
    found = {"seeds": _plain(sorted({run.info.seed for run in method.runs}))}
    found |= {key: _plain(value) for key, value in settings.items()}
    for key, shown in by_task.items():
        is_common = len(shown) == len(training) and len(set(shown.values())) == 1
        found[key] = next(iter(shown.values())) if is_common else _plain(shown)
    return found


def _listing(title: str, values: dict[str, str]) -> Table:
    return Table(title, [], [[Cell(key), Cell(value)] for key, value in values.items()], labels=2)


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"{key}: {{{_plain(inner)}}}" if isinstance(inner, dict) else f"{key}: {_plain(inner)}"
            for key, inner in value.items()
        )
    is_readable = isinstance(value, str) and value.isprintable() and value == value.strip()
    return value if is_readable else json.dumps(value, ensure_ascii=False)
