import json
import re

import numpy as np
import pytest
from transformers import pipeline

import curlora
from tests.support import CUES, task_rows, write_rows

TEXTS = [row["text"] for row in task_rows("thing", 9, seed=5)] + ["cat", "a [SEP] dog", "it " * 50]


def ours(folder, rows=TEXTS, **options):
    return [found.probabilities for found in curlora.predict(folder, rows, **options)]


def piped(model, rows=TEXTS, **options):
    served = pipeline("text-classification", model, **options)
    answers = served(rows, top_k=None, truncation=True, batch_size=4)
    return [{each["label"]: each["score"] for each in answer} for answer in answers]


def assert_alike(first, second, tolerance=1e-4):
    assert len(first) == len(second)
    for one, other in zip(first, second, strict=True):
        assert one == pytest.approx(other, abs=tolerance)
    assert np.ptp([[*each.values()] for each in first], axis=0).max() > 10 * tolerance


def run_card(folder):
    """Run the code on an export's card, and return its variables."""
    names = {"folder": str(folder)}
    exec(re.search(r"(?s)```python\n(.*?)```", (folder / "README.md").read_text())[1], names)
    return names


def as_sentence_model(folder, pooling):
    """Add the files by which sentence-transformers knows a model."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


def seven_classes(folder, rows=20):
    """Write a task with the classes of all three small ones, and return its entry."""
    entry = {"name": "all"}
    for role, count, seed in (("train", rows, 0), ("eval", 6, 1)):
        found = [row for task in CUES for row in task_rows(task, count * len(CUES[task]), seed)]
        entry[role] = str(write_rows(folder / f"all-{role}.jsonl", found))
    return entry
