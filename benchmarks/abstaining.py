"""Reject CLINC150's out-of-scope rows without training on any, and time a loaded classifier.

    python -m benchmarks.abstaining DATA_DIR

Each classifier's coverage is chosen on the validation rows: the lowest, in steps of half a percent,
at which in-scope accuracy is at least `ACCURACY`. The test rows are then scored once. A rejected
in-scope row counts as wrong. `probe` is logistic regression on the same encoder's features.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sentence_transformers import SentenceTransformer

import curlora

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ACCURACY = 0.91
BINS = 15


def read(data_dir, split):
    rows = pd.read_parquet(data_dir / "clinc150" / f"{split}.parquet")
    names = json.loads((data_dir / "clinc150" / "labels.json").read_text())
    return pd.DataFrame({"text": rows.text, "label": [names[number] for number in rows.intent]})


def scored(classify, rows):
    found = classify(list(rows.text))
    return rows.assign(
        right=[row.prediction for row in found] == rows.label,
        confidence=[max(row.probabilities.values()) for row in found],
    )


def outcome(rows, threshold):
    """Return the in-scope accuracy, and the share of out-of-scope rows that is rejected."""
    kept, in_scope = rows.confidence >= threshold, rows.label != "oos"
    return (rows.right & kept)[in_scope].mean(), 1 - kept[~in_scope].mean()


def calibration_error(rows):
    """Return the expected calibration error on in-scope rows, in bins of equal size."""
    rows = rows[rows.label != "oos"].sort_values("confidence")
    gaps = np.array_split((rows.confidence - rows.right).to_numpy(), BINS)
    return np.mean([abs(gap.mean()) for gap in gaps])


def report_abstaining(folder, method, validation, test):
    classify = curlora.Classifier(folder, method=method)
    held_out, test = scored(classify, validation), scored(classify, test)
    in_scope = held_out.confidence[held_out.label != "oos"]
    coverage = min(
        share
        for share in np.arange(180, 201) / 200
        if outcome(held_out, in_scope.quantile(1 - share))[0] >= ACCURACY
    )
    print(
        f"{method}: accuracy {outcome(test, 0)[0]:.3f}, "
        f"calibration error {calibration_error(test):.3f}"
    )
    for share in (0.95, coverage):
        threshold = curlora.Classifier(folder, method=method, coverage=share).threshold
        accuracy, rejected = outcome(test, threshold)
        print(f"  coverage {share:.3f}: in-scope accuracy {accuracy:.3f}, {rejected:.1%} rejected")


def report_speed(folder, texts):
    """Time the classifier against the encoder alone, in turns. Each counts with its fastest."""
    classify, library = curlora.Classifier(folder, method="ridge"), SentenceTransformer(MODEL)
    encoder, tokenizer = library[0].auto_model, library.tokenizer

    @torch.no_grad()
    def bare(some):
        """Transformers alone, on batches of 32 texts of similar length, without any pooling."""
        some = sorted(some, key=len)
        for start in range(0, len(some), 32):
            encoder(**tokenizer(some[start : start + 32], padding=True, return_tensors="pt"))

    work = {"ours": classify, "Transformers": bare, "sentence-transformers": library.encode}
    for title, calls, rounds in (
        ("one row", [[text] for text in texts[:100]], 5),
        ("10,000 rows", [texts[:10_000]], 2),
    ):
        seconds = dict.fromkeys(work, np.inf)
        for name in [*work] * rounds:
            start = time.perf_counter()
            for some in calls:
                work[name](some)
            seconds[name] = min(seconds[name], (time.perf_counter() - start) / len(calls))
        ours = seconds.pop("ours")
        ratios = ", ".join(f"{ours / other:.2f} times {name}" for name, other in seconds.items())
        print(f"{title}: {1000 * ours:,.1f} ms, {ratios}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    data_dir = parser.parse_args().data_dir
    train, validation, test = (read(data_dir, split) for split in ("train", "validation", "test"))
    task = {"name": "clinc", "train": train[train.label != "oos"]}
    task["eval"] = validation[validation.label != "oos"]
    experiment = {"model": MODEL, "methods": ["ridge", "probe"], "perplexity": None}
    with tempfile.TemporaryDirectory() as folder:
        curlora.run(experiment | {"tasks": [task]}, folder)
        for method in experiment["methods"]:
            report_abstaining(folder, method, validation, test)
        report_speed(folder, list(train.text.sample(frac=1, random_state=0)))


if __name__ == "__main__":
    main()
