"""How long `curlora check` takes to sample a CSV of Sentiment140's size, and in how much memory.

    python benchmarks/large_table.py [ROWS]

The file is synthetic, in the shape of the publishers': six quoted columns with no header, sorted
by label, in ISO-8859-1. Peak memory is read with `os.wait4`, so this needs Linux or macOS.
"""

import csv
import json
import os
import random
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COLUMNS = ["sentiment", "id", "date", "query", "user", "text"]


def write_table(path: Path, rows: int) -> None:
    draw = random.Random(0)
    words = [
        "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 8))) for _ in range(9999)
    ]
    words += ["café", "well,", '"so"']
    with path.open("w", newline="", encoding="latin-1") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
        for row in range(rows):
            text = " ".join(draw.choices(words, k=draw.randint(4, 22)))
            label, date = 4 * (2 * row >= rows), "Mon Apr 06 22:19:45 PDT 2009"
            writer.writerow([label, 1467810369 + row, date, "NO_QUERY", f"user{row}", text])


def measure(folder: Path, task: dict[str, object]) -> str:
    experiment = folder / "experiment.yaml"
    experiment.write_text(json.dumps({"model": "no/model", "tasks": [task], "perplexity": None}))
    start = time.perf_counter()
    command = [sys.executable, "-m", "curlora", "check", str(experiment)]
    child = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit("curlora check failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cpu = usage.ru_utime + usage.ru_stime
    return f"{time.perf_counter() - start:.1f} s ({cpu:.1f} s of CPU), {peak / 1e9:.2f} GB"


def main(rows: int = 1_600_000) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_table(folder / "large.csv", rows)
        write_table(folder / "small.csv", 500)
        print(f"{rows:,} rows, {(folder / 'large.csv').stat().st_size / 1e6:.0f} MB")
        large = {"path": "large.csv", "columns": COLUMNS, "limit": 2000}
        task = {"name": "tweets", "label": "sentiment", "train": large}
        small = {"path": "small.csv", "columns": COLUMNS}
        print("sampled:             ", measure(folder, task | {"eval": small}))
        print("held out and sampled:", measure(folder, task))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
