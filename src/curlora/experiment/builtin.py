"""The data sets that an experiment can name without describing them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class BuiltinData:
    repo: str
    file: str
    """The Parquet file of a `{split}` in the Hub repository."""
    splits: tuple[str, ...]
    revision: str | None = None
    task: dict[str, Any] = field(default_factory=dict)
    """The task that the data set's name stands for."""


def _glue(name: str, text: list[str], classes: list[str]) -> BuiltinData:
    return BuiltinData(
        "nyu-mll/glue",
        f"{name}/{{split}}-00000-of-00001.parquet",
        ("train", "validation", "test"),
        task={
            "train": {"split": "train"},
            "eval": {"split": "validation"},
            "text": text,
            "label": "label",
            "labels": dict(enumerate(classes)),
        },
    )


BUILTIN = {
    "mrpc": _glue("mrpc", ["sentence1", "sentence2"], ["not_equivalent", "equivalent"]),
    "sst2": _glue("sst2", ["sentence"], ["negative", "positive"]),
    # The repository holds a loading script; the Hub's Parquet conversion is on another branch.
    "sentiment140": BuiltinData(
        "stanfordnlp/sentiment140",
        "sentiment140/{split}/0000.parquet",
        ("train", "test"),
        revision="refs/convert/parquet",
        task={
            # Swapped, as in the benchmark: only the 498 test rows have all three classes.
            "train": {"split": "test"},
            "eval": {"split": "train", "limit": 2000, "sample": "balanced"},
            "text": ["text"],
            "label": "sentiment",
            "labels": {0: "negative", 2: "neutral", 4: "positive"},
        },
    ),
    "wikitext2": BuiltinData(
        "Salesforce/wikitext",
        "wikitext-2-raw-v1/{split}-00000-of-00001.parquet",
        ("test", "validation", "train"),
    ),
}
BUILTIN_TASKS = [name for name, data in BUILTIN.items() if data.task]
