"""Live through a year of Banking77 with `add` and `amend`, deleting each month's file after use.

    python -m benchmarks.classifier_year DATA_DIR WORK_DIR

The training rows are dealt into twelve months. Until April one class has another name, until July
two classes are one, and in February and March a tenth of the labels are wrong. The same months are
also added without any amendment, and all the corrected rows are trained at once. Each of the three
classifiers is scored on Banking77's test rows, which none of them has seen or been chosen on.
"""

import argparse
import json
import os
import shlex
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd

import curlora
from curlora.cli import main as command_line

MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
RENAMED = {"card_arrival": "where_is_my_card"}
UNDIVIDED = dict.fromkeys(["exchange_rate", "exchange_charge"], "exchange")
EXPERIMENT = {"model": "sentence-transformers/all-MiniLM-L6-v2", "methods": ["ridge"]}
EXPERIMENT |= {"perplexity": None}


def read(data_dir, split):
    rows = pd.read_parquet(data_dir / "banking77" / f"{split}.parquet")
    names = json.loads((data_dir / "banking77" / "labels.json").read_text())
    return rows.assign(label=[names[number] for number in rows.label])[["text", "label"]]


def months_of(rows):
    """Return the rows with their month, and the label that they were given at the time."""
    rows = rows.drop_duplicates("text").sample(frac=1, random_state=0).reset_index(drop=True)
    rows["month"] = rows.index % 12
    rows["given"] = rows.label
    rows.loc[rows.month < 3, "given"] = rows.given.replace(RENAMED)
    rows.loc[rows.month < 6, "given"] = rows.given.replace(UNDIVIDED)
    wrong = rows[rows.month.isin([1, 2])].sample(frac=0.1, random_state=0)
    rows.loc[wrong.index, "given"] = wrong.given.sample(frac=1, random_state=1).to_numpy()
    rows["is_wrong"] = rows.index.isin(wrong.index) & ~rows.label.isin([*RENAMED, *UNDIVIDED])
    return rows


def curlora_command(text):
    print(f"\n$ curlora {text}", flush=True)
    start = time.perf_counter()
    with suppress(SystemExit):
        command_line(shlex.split(text))
    print(f"({time.perf_counter() - start:.0f} s)", flush=True)


def start(name, file):
    task = {"name": Path(file).stem, "head": "queue", "train": file}
    Path(f"{name}.yaml").write_text(json.dumps(EXPERIMENT | {"tasks": [task]}))
    curlora_command(f"run {name}.yaml")


def live_through(name, rows, amends):
    """Add each month and, with `amends`, run the commands that the notices give."""
    for number, month in enumerate(MONTHS):
        own = rows[rows.month == number]
        own = own.assign(label=own.given)
        if month == "oct":  # an audit has found the wrong labels
            own = pd.concat([own, rows[rows.is_wrong]])
        own[["text", "label"]].to_csv(f"{month}.csv", index=False)
        if number == 0:
            start(name, "jan.csv")
        else:
            curlora_command(f"add {name}.yaml {month}.csv")
        for finding in curlora.load_results(f"runs/{name}").findings if amends else ():
            if "`curlora amend" in finding.message:
                curlora_command(finding.message.split("`")[1].removeprefix("curlora "))
        Path(f"{month}.csv").unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("work_dir", type=Path)
    arguments = parser.parse_args()
    rows, test = months_of(read(arguments.data_dir, "train")), read(arguments.data_dir, "test")
    arguments.work_dir.mkdir(parents=True)
    os.chdir(arguments.work_dir)
    live_through("amended", rows, amends=True)
    live_through("only-added", rows, amends=False)
    rows[["text", "label"]].to_csv("all.csv", index=False)
    start("at-once", "all.csv")
    is_changed = test.label.isin([*RENAMED, *UNDIVIDED])
    for name in ("only-added", "amended", "at-once"):
        answers = pd.Series([row.prediction for row in curlora.predict(f"runs/{name}", test)])
        right, old = answers == test.label, answers.isin([*RENAMED.values(), *UNDIVIDED.values()])
        print(
            f"{name}: {right.mean():.3f} of {len(test):,} rows, {right[is_changed].mean():.3f} "
            f"of the {is_changed.sum()} in changed classes, and {old.sum()} get an old class"
        )


if __name__ == "__main__":
    main()
