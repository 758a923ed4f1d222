"""Real torchrun processes on loopback, against the same command in one process."""

import json
import os
import shutil
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from safetensors.torch import load_file

import curlora
from curlora.runtime import Runtime
from tests.diff.test_command import tune
from tests.support import TEMPLATE, run, save_tiny_encoder, save_tiny_model, write_prose

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals"),
    pytest.mark.filterwarnings("ignore"),
]

SPY = """
import os, pathlib, curlora

class Spy(curlora.Strategy):
    def __init__(self, action="note"):
        self.action = action

    def losses(self, learner, batch):
        here, rank = pathlib.Path(__file__).parent, os.environ.get("RANK")
        if (batch.task.name, batch.step) == ("thing", 4):
            if self.action == "raise" and rank == "1":
                raise KeyError("only here")
            if (here / f"kill-{rank}").exists():
                os.kill(os.getpid(), 9)
        if self.action == "note":
            with (here / "seen.txt").open("a") as seen:
                for row in batch.rows:
                    number = batch.task.rows.index(row)
                    print(rank, batch.task.name, batch.step, number, file=seen, flush=True)
        return {}

    def after_stage(self, learner, tasks):
        marker = pathlib.Path(__file__).parent / f"kill-{os.environ.get('RANK')}-after"
        if marker.exists():
            marker.unlink()
            os.kill(os.getpid(), 9)
"""


# Counts Gloo's threads during training and at exit, in each process.
THREAD_COUNTER = """
import atexit, pathlib, curlora

def note(when):
    names = [file.read_text() for file in pathlib.Path("/proc/self/task").glob("*/comm")]
    with pathlib.Path(__file__).with_name(when).open("a") as counts:
        print(sum("gloo" in name for name in names), file=counts)

class Counter(curlora.Strategy):
    def after_stage(self, learner, tasks):
        note("training")
        atexit.register(note, "exit")
"""


def torchrun(count, *arguments, restarts=0):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = [f"--nproc-per-node={count}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    launch += [f"--max-restarts={restarts}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "curlora", *arguments]
    return subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=900)


def assert_same_records(actual, expected):
    names = {
        file.relative_to(expected)
        for pattern in ("*.parquet", "weights.safetensors")
        for file in expected.glob(f"runs/*/*/{pattern}")
    }
    assert names
    for name in names:
        if name.suffix == ".safetensors":
            both = (load_file(folder / name) for folder in (actual, expected))
            torch.testing.assert_close(*both, atol=2e-4, rtol=2e-3, msg=f"{name}: {{}}".format)
            continue
        ours, theirs = (pandas.read_parquet(folder / name) for folder in (actual, expected))
        pandas.testing.assert_frame_equal(ours, theirs, atol=2e-4, rtol=2e-3, obj=str(name))


def seen(folder):
    return [line.split() for line in (folder / "seen.txt").read_text().splitlines()]


@pytest.fixture
def spy(tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    return f"{tmp_path}/spy.py:Spy"


def test_two_processes_give_the_numbers_of_one(mixed, experiment_file, tmp_path, spy):
    strategies = ["replay", "ewc", "distill", "isolated", "orthogonal", "joint"]
    strategies += [{"name": "anchor", "length": 8, "passages": 6, "batch_size": 3}]
    strategies += [{"name": "anchor", "length": 8, "fresh": True, "batch_size": 1}]
    mixed["methods"] += ["probe", {"adapter": "full", "learning_rate": 1e-4}]
    mixed["methods"] += [{"adapter": "peft", "config": {"peft_type": "IA3"}}]
    examples = Path(__file__).parents[3] / "examples"
    mixed["methods"] += [
        {"adapter": f"{examples}/own_adapter.py:Core", "strategy": f"{examples}/a_gem.py:AGem"},
        {"adapter": "peft", "config": {"peft_type": "LORA", "init_lora_weights": "corda"}},
    ]
    mixed["methods"] += [
        {"name": f"with-{number}", "adapter": "lora", "rank": 4, "strategy": strategy}
        for number, strategy in enumerate([*strategies, spy])
    ]
    mixed["tasks"].insert(0, {"name": "prose", "format": "text", "holdout": 4})
    mixed["tasks"][0]["train"] = mixed["tasks"][1]["train"]
    # 24 rows leave a last batch of one. Adam's usual epsilon would magnify rounding.
    mixed["training"] |= {"batch_size": 23, "adam_epsilon": 1e-3, "eval_batch_size": 5}
    expected = run(mixed, tmp_path / "one")
    alone = seen(tmp_path)
    (tmp_path / "seen.txt").unlink()
    failing = {"name": "failing", "adapter": "lora", "strategy": {"name": spy, "action": "raise"}}
    mixed["methods"].insert(0, failing | {"epochs": 3})

    done = torchrun(2, "run", experiment_file(mixed), "--out", tmp_path / "two")
    failed, *actual = curlora.load_results(tmp_path / "two").runs
    assert_same_records(tmp_path / "two", tmp_path / "one")
    assert {each.status for each in actual} == {"done"}
    assert {each.cost.processes for each in actual} == {2}
    assert {each.cost.processes for each in expected.runs} == {1}
    assert [e.cost.train_tokens for e in actual] == [e.cost.train_tokens for e in expected.runs]
    assert Counter(tuple(row[1:]) for row in seen(tmp_path)) == Counter(tuple(r[1:]) for r in alone)
    by_rank = Counter(row[0] for row in seen(tmp_path))
    assert 0.4 < by_rank["1"] / len(alone) <= 0.5
    # One process's error ends that run in all, and they go on together.
    assert failed.status == "failed" and "in process 1, KeyError: 'only here'" in failed.problem
    assert "spy.py" in (tmp_path / "two/runs" / failed.id / "error.txt").read_text()
    assert done.returncode != 0
    assert done.stderr.count("in each of 2 processes") == 1
    assert done.stderr.count("report.html are in") == 1


def test_an_encoder_in_three_processes(experiment, experiment_file, tmp_path):
    experiment["model"] = str(save_tiny_encoder(tmp_path / "bert"))
    strategy = ["replay", {"name": "anchor", "length": 16, "batch_size": 2}]
    experiment["methods"] = [{"adapter": "ridge", "features": 64}]
    experiment["methods"] += [{"adapter": "curlora", "rank": 4, "strategy": strategy}]
    experiment["training"] |= {"batch_size": 11, "max_length": 32, "adam_epsilon": 1e-3}
    experiment["perplexity"]["window"] = 32
    run(experiment, tmp_path / "one")
    done = torchrun(3, "run", experiment_file(experiment), "--out", tmp_path / "three")
    assert done.returncode == 0, done.stderr
    assert_same_records(tmp_path / "three", tmp_path / "one")


@pytest.mark.parametrize(("killed", "then"), [(0, 3), (1, 1)])
def test_a_killed_process_loses_no_step_and_any_number_go_on(
    killed, then, experiment, experiment_file, tmp_path, spy
):
    experiment["methods"] = [{"adapter": "lora", "rank": 4, "strategy": ["replay", spy]}]
    experiment["training"]["adam_epsilon"] = 1e-3
    run(experiment, tmp_path / "one")
    command = ["run", experiment_file(experiment), "--out", tmp_path / "several"]
    (marker := tmp_path / f"kill-{killed}").touch()
    stopped = torchrun(2, *command)
    assert stopped.returncode != 0 and "curlora/runner" not in stopped.stderr
    assert curlora.load_results(tmp_path / "several").runs[0].status == "unfinished"
    for file in (marker, tmp_path / "seen.txt"):
        file.unlink()

    if then == 1:
        run(experiment, tmp_path / "several")
    else:
        assert torchrun(then, *command).returncode == 0
    assert Counter(f"{task} {step}" for _, task, step, _ in seen(tmp_path)) == {
        "thing 4": 8,
        "thing 5": 8,
    }
    assert_same_records(tmp_path / "several", tmp_path / "one")
    assert curlora.load_results(tmp_path / "several").runs[0].cost.processes == max(2, then)


def test_a_restart_after_a_stages_last_step_repeats_none(
    experiment, experiment_file, tmp_path, spy
):
    experiment["methods"] = [{"adapter": "lora", "rank": 4, "strategy": spy}]
    (marker := tmp_path / "kill-0-after").touch()
    done = torchrun(2, "run", experiment_file(experiment), "--out", tmp_path / "out", restarts=1)
    assert done.returncode == 0 and not marker.exists(), done.stderr
    assert len(seen(tmp_path)) == 2 * 2 * 24  # tasks, epochs, rows


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_no_gloo_thread_is_left_to_abort_a_finished_run(experiment, experiment_file, tmp_path):
    (counter := tmp_path / "counter.py").write_text(THREAD_COUNTER)
    experiment["methods"] = [{"adapter": "lora", "rank": 4, "strategy": f"{counter}:Counter"}]
    del experiment["tasks"][1]
    done = torchrun(2, "run", experiment_file(experiment), "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert "0" not in (tmp_path / "training").read_text().split()
    assert (tmp_path / "exit").read_text().split() == ["0", "0"]


def test_evaluate_is_shared_too(experiment, experiment_file, tmp_path, tiny_model):
    for task in experiment["tasks"]:
        task["format"] = "label_words"
    tune(tiny_model, tmp_path / "adapter")
    checkpoints = [tmp_path / "adapter", save_tiny_model(tmp_path / "whole", seed=1)]
    curlora.evaluate(file := experiment_file(experiment), checkpoints, tmp_path / "one")
    done = torchrun(2, "evaluate", file, *checkpoints, "--out", tmp_path / "two")
    assert done.returncode == 0, done.stderr
    assert_same_records(tmp_path / "two", tmp_path / "one")


def test_diff_shares_its_rows(tmp_path, monkeypatch, experiment):
    base = save_tiny_model(tmp_path / "chat", "llama", max_position_embeddings=1024)
    (base / "chat_template.jinja").write_text(TEMPLATE)
    tune(base, tuned := tmp_path / "tuned")
    text, task = write_prose(tmp_path, words=3000), experiment["tasks"][0]["train"]
    expected = curlora.diff(tuned, tasks=task, texts=text, limit=5, out=tmp_path / "one")
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "cache"))
    options = ["--task", task, "--text", text, "--limit", 5, "--json", "--out", tmp_path / "two"]
    done = torchrun(2, "diff", tuned, *options)
    assert done.returncode == 0, done.stderr
    assert_same_records(tmp_path / "two", tmp_path / "one")
    codes = [finding["code"] for finding in json.loads(done.stdout)["findings"]]
    assert codes == [finding.code for finding in expected.findings]

    # Another fine-tune, with the base model's records from the cache.
    shutil.rmtree(tuned)
    tune(base, tuned, size=0.1)
    curlora.diff(tuned, tasks=task, texts=text, limit=5, out=tmp_path / "one")
    assert torchrun(2, "diff", tuned, *options).returncode == 0
    assert_same_records(tmp_path / "two", tmp_path / "one")


def test_bad_input_is_named_once(experiment, experiment_file, tmp_path):
    done = torchrun(
        2, "run", experiment_file(experiment), "--ray", "local", "--out", tmp_path / "o"
    )
    assert done.returncode != 0
    assert done.stderr.count("error: --ray starts processes of its own") == 1
    assert "curlora/cli" not in done.stderr  # torchrun adds a traceback of its own


def test_a_command_that_a_training_script_starts_is_alone(tmp_path):
    environment = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "RANK": "1"}
    script = "import subprocess, sys; subprocess.run([sys.executable, '-m', 'curlora', 'run', 'x'])"
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert 'so it works alone.\nerror: "x" is neither' in done.stderr


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_parts_are_dealt_out_once_and_come_back_in_order(count):
    class InTurn(Runtime):
        world_size = count

        def gather(self, work):
            return [work() for self.rank in range(count)]

    processes, done, parts = InTurn(), [], [[n] for n in range(7)]
    results = processes.share(lambda part: done.append(processes.rank) or -part[0], parts)
    assert results == [0, -1, -2, -3, -4, -5, -6]
    assert len(done) == 7 and np.ptp(np.bincount(done, minlength=count)) <= 1
