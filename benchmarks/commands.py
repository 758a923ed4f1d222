"""Time every command and its Python form, on a small input and on one that is ten times as large.

    python -m benchmarks.commands DATA_DIR

The rows are AG News's. The commands on classifiers use all-MiniLM-L6-v2. The others use the zoo's
tiny chat model, so that their time is the package's own: `diff_speed` times a real model. Python
has its libraries imported already. A command that can reuse its work is then timed once more.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from huggingface_hub import constants

import curlora
from benchmarks import zoo_served
from benchmarks.servers import llama_server

ROWS = (150, 1500)
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
QUIET = {"progress": False}


def write_inputs(news, rows, base):
    """Write the files that the commands read into the working folder."""
    first, second = news[:rows], news[rows : 2 * rows]
    first.to_csv("january.csv", index=False)
    second.to_csv("february.csv", index=False)
    first[: rows // 10].to_csv("wrong.csv", index=False)
    asks = [" ".join(text.split()[:6]) for text in first.text]
    chats = [
        [{"role": "user", "content": ask}, {"role": "assistant", "content": label}]
        for ask, label in zip(asks, first.label, strict=True)
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
    task = {"name": "chats", "messages": "messages", "watch": True, "eval": "chats.jsonl"}
    Path("chats.yaml").write_text(
        json.dumps({"model": str(base), "tasks": [task], "perplexity": None})
    )
    task = {"name": "january", "train": "january.csv"}
    experiment = {"model": ENCODER, "methods": ["ridge"], "perplexity": None, "tasks": [task]}
    Path("news.yaml").write_text(json.dumps(experiment))
    seeds = pd.DataFrame({"stage": 1, "seed": range(10)})
    scored = seeds.merge(first.reset_index(names="example"), how="cross")
    scored = scored.assign(task="news", gold=scored.label, prediction=scored.label.shift().bfill())
    scored.drop(columns=["text", "label"]).to_csv("predictions.csv", index=False)


def commands(adapter, url):
    """Return each command, its Python form if it has one, and whether it can reuse its work."""
    out = "runs/news"
    return [
        (f"init january.csv --model {ENCODER}", None, False),
        ("check news.yaml", None, False),
        ("run news.yaml", lambda: curlora.run("news.yaml", **QUIET), True),
        ("add news.yaml february.csv", None, True),
        (f"amend {out} --retire World", lambda: curlora.amend(out, retire="World", **QUIET), False),
        (
            f"amend {out} --remove wrong.csv",
            lambda: curlora.amend(out, remove="wrong.csv", **QUIET),
            False,
        ),
        (f"report {out}", lambda: curlora.compare(out, out="report"), False),
        (
            f"gate {out} --min-score january=0",
            lambda: curlora.gate(out, min_scores={"january": 0}),
            False,
        ),
        (f"predict {out} february.csv", lambda: curlora.predict(out, "february.csv"), False),
        (
            f"export {out} --format merged",
            lambda: curlora.export_model(out, format="merged"),
            False,
        ),
        ("score predictions.csv", lambda: curlora.score("predictions.csv"), False),
        (
            f"evaluate chats.yaml {adapter}",
            lambda: curlora.evaluate("chats.yaml", [adapter], **QUIET),
            True,
        ),
        (
            f"diff {adapter} --task chats.jsonl",
            lambda: curlora.diff(adapter, tasks="chats.jsonl", **QUIET),
            True,
        ),
        (
            f"diff {url} --base {adapter} --task chats.jsonl",
            lambda: curlora.diff(url, adapter, "chats.jsonl", **QUIET),
            False,
        ),
        (
            f"repair {adapter} --task chats.jsonl --out new",
            lambda: curlora.repair(adapter, "chats.jsonl", "new", **QUIET),
            False,
        ),
    ]


def in_a_shell(command):
    arguments = [sys.executable, "-m", "curlora", *shlex.split(command)]
    done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 3):
        raise SystemExit(f"{command}: {done.stderr}")


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return f"{time.perf_counter() - start:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    folder = parser.parse_args().data_dir / "ag_news"
    names = json.loads((folder / "labels.json").read_text())
    news = pd.read_parquet(folder / "train.parquet").sample(2 * ROWS[1], random_state=0)
    news = news.assign(label=[names[number] for number in news.label])
    with tempfile.TemporaryDirectory() as root:
        workshop = zoo_served.Workshop(Path(root), "served")
        with llama_server(workshop.file()) as url:
            for form, rows in ((form, rows) for form in ("shell", "Python") for rows in ROWS):
                os.chdir(tempfile.mkdtemp(dir=root))
                os.environ["HF_ASSETS_CACHE"] = constants.HF_ASSETS_CACHE = str(
                    Path("cache").absolute()
                )
                write_inputs(news, rows, workshop.base)
                for command, function, reuses in commands(workshop.adapter, url):
                    work = (in_a_shell, command) if form == "shell" else (function,)
                    if work[0]:
                        times = [seconds(*work) for _ in range(1 + reuses)]
                        shown = command.replace(str(workshop.adapter), "ADAPTER").replace(
                            url, "URL"
                        )
                        print(
                            f"{form}, {rows:,} rows, {shown}: {' s, then '.join(times)} s",
                            flush=True,
                        )


if __name__ == "__main__":
    main()
