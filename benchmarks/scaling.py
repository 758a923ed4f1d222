"""How the time and the memory of `run` grow with ten times the work."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ONE_TASK = "tasks=[{{name: sst2, train: {{limit: {0}}}, eval: {{split: train, limit: {0}}}}}]"


def measure(*arguments):
    """Seconds, and peak memory in MB."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "curlora", *map(str, arguments)]
        command += ["--out", out] * (arguments[0] == "run")
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"failed: {' '.join(command)}")
        return time.perf_counter() - started, usage.ru_maxrss / 1024


def compare(title, small, large):
    (seconds, memory), (more_seconds, more_memory) = measure(*small), measure(*large)
    print(
        f"{title}: {more_seconds / seconds:.2f}x the time ({seconds:.0f} to {more_seconds:.0f} s), "
        f"{more_memory / memory:.2f}x the memory ({memory:.0f} to {more_memory:.0f} MB)",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    data = ("--data-dir", parser.parse_args().data_dir)

    def run(method, rows=16, tokens=None, seeds=1):
        settings = ["training.epochs=1", ONE_TASK.format(rows), f"seeds={list(range(seeds))}"]
        settings.append(f"perplexity.max_tokens={tokens}" if tokens else "perplexity=null")
        return ["run", "quick", *data, "--method", method, *(f"--set={each}" for each in settings)]

    compare("10x the rows", run("curlora", rows=100), run("curlora", rows=1000))
    compare("10x the text", run("frozen", tokens=2048), run("frozen", tokens=20480))
    compare("10x the runs", run("curlora", rows=64), run("curlora", rows=64, seeds=10))
    frozen = ["run", "demo", "--method", "frozen"]
    compare("frozen, 3 seeds", frozen, [*frozen, "--set", "seeds=[0, 1, 2]"])


if __name__ == "__main__":
    main()
