"""What `curlora predict` prints: a line for each row, in the order of the input."""

import csv
import io
import json
import sys

from curlora.report.spreadsheet import inert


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
