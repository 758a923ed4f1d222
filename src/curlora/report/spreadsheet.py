"""Print `curlora predict`'s rows as CSV or JSON lines."""

import csv
import io
import json
import sys

_FORMULA_STARTS = ("=", "+", "-", "@")


def print_predictions(rows: list[tuple[str, dict[str, float]]], form: str) -> None:
    """Write one line to stdout for each row.

    Args:
        rows: Each row's prediction and its class probabilities, which are empty for generated text.
        form: "csv" or "jsonl".
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # This is data, whatever the console's encoding.
    if form == "jsonl":
        for number, (prediction, by_class) in enumerate(rows, start=1):
            print(json.dumps({"row": number, "prediction": prediction, "probabilities": by_class}))
        return
    classes = list(rows[0][1]) if len(rows[0][1]) > 1 else []
    chosen = ["probability"] if rows[0][1] else []
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["row", "prediction", *chosen, *(f"p({name})" for name in classes)])
    for number, (prediction, by_class) in enumerate(rows, start=1):
        shown = [by_class[name] for name in [prediction] * len(chosen) + classes]
        # Generated text could be a formula. A class name is the user's own, so it stays as it is.
        answer = prediction if by_class else escape_formula(prediction)
        writer.writerow([number, answer, *(f"{p:.6f}" for p in shown)])


def escape_formula(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
