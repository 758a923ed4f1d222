"""Tabulate what it takes to repeat a measurement: the model, the versions and the data."""

import json
from typing import Any

from curlora.findings.wording import format_count
from curlora.render.tables import Cell, ReportTable
from curlora.store.manifest import Manifest, SplitInfo


def model_and_data_tables(manifest: Manifest) -> list[ReportTable]:
    """Return a table of the model and library versions, and one of the data's sizes and digests.

    A table that would have no rows is left out.
    """
    facts = dict(manifest.environment)
    model = manifest.model
    if model:
        about = {"model": model.name, "revision": model.revision, "dtype": model.dtype}
        settings = {key: format_setting(value) for key, value in (model.settings | about).items()}
        facts = settings | facts
    data = []
    for task in manifest.tasks:
        for role, split in (("train", task.train), ("dev", task.dev), ("eval", task.eval)):
            if split and split.rows:
                size = Cell(_describe_split(split), format_setting(task.settings.get(role, "")))
                data.append([Cell(task.name, role), size, Cell(split.digest)])
    for text in manifest.texts:
        is_known = text.window and text.stride
        windows = f"window {text.window:,}, stride {text.stride:,}" if is_known else ""
        size = Cell(f"{text.scored_tokens:,} scored tokens", windows)
        data.append([Cell(text.name, "perplexity"), size, Cell(text.digest)])
    tables = [
        listing_table("Model and versions", facts),
        ReportTable("Data", ["", "size", "digest"], data, labels=3),
    ]
    return [table for table in tables if table.rows]


def _describe_split(split: SplitInfo) -> str:
    """Return a split's row count in words, with its class counts if it has at most six classes."""
    classes = ", ".join(f"{label} {count:,}" for label, count in split.classes.items())
    detail = classes if len(split.classes) <= 6 else f"{len(split.classes)} classes"
    return format_count(split.rows, "row") + (f" ({detail})" if detail else "")


def listing_table(title: str, values: dict[str, str]) -> ReportTable:
    """Return a two-column table with no header, which has a row for each key and its value."""
    return ReportTable(
        title, [], [[Cell(key), Cell(value)] for key, value in values.items()], labels=2
    )


def format_setting(value: Any) -> str:
    """Format a setting on one line, quoting text that has odd spacing or characters."""
    if isinstance(value, dict):
        return ", ".join(
            f"{k}: {{{format_setting(v)}}}" if isinstance(v, dict) else f"{k}: {format_setting(v)}"
            for k, v in value.items()
        )
    is_readable = isinstance(value, str) and value.isprintable() and value == value.strip()
    return value if is_readable else json.dumps(value, ensure_ascii=False)
