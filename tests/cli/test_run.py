import json
import os
import subprocess
import sys

import pytest

from tests.support import SHARED_DATA


def test_the_table_goes_to_stdout_and_progress_to_stderr(
    cli, experiment, experiment_file, tmp_path
):
    done = cli(
        "run", experiment_file(experiment), "--out", tmp_path / "out", "--seed", 0, "--seed", 1
    )
    assert done.code == 0
    for words in ("mood after mood", "thing after thing", "mood after thing", "majority", "lora-4"):
        assert words in done.out
    assert "[6/6] curlora-4, seed 1: done" in done.err
    assert "[6/6]" not in done.out
    assert "\x1b" not in done.out + done.err


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("methods.curlora.rank=33", "`rank` is 33, above the width of transformer.h.0.attn.c_attn"),
        ("methods.lora.rank=33", "method lora-33: `rank` is 33"),
        ("methods.lora.target_modules=[c_attn, c_atn]", 'no layer. Did you mean "c_attn"?'),
        ("methods.curlora.target_modules=[mlp]", "not linear"),
        ("training.max_length=257", "the model reads at most 256 tokens"),
        ("perplexity.window=257", "the model reads at most 256"),
        ("tasks.thing.eval=gone.jsonl", "gone.jsonl: there is no such file"),
        ("tasks.thing.label=labl", 'Did you mean "label"?'),
        ("model=./nowhere", "there is no such folder"),
    ],
)
def test_a_mistake_stops_everything_before_any_training(
    cli, experiment, experiment_file, tmp_path, assignment, message
):
    done = cli("run", experiment_file(experiment), "--out", tmp_path / "out", "--set", assignment)
    assert (done.code, done.out) == (2, "")
    assert message in done.err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_a_diverged_run_exits_1(cli, experiment, experiment_file, tmp_path):
    experiment["methods"] = [{"adapter": "lora", "learning_rate": 1e30}]
    assert cli("run", experiment_file(experiment), "--out", tmp_path / "out").code == 1


def test_a_users_own_files_are_not_replaced(cli, experiment, experiment_file, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    assert cli("run", experiment_file(experiment), "--out", tmp_path).code == 2
    assert (tmp_path / "results.json").read_text() == "mine"


def test_check_needs_no_torch_and_survives_windows_1252(experiment, experiment_file):
    experiment["tasks"][0]["name"] = "情绪 [bold]"
    program = (
        "import sys\nfrom curlora.cli import main\n"
        "try: main(sys.argv[1:])\n"
        "finally: assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, "check", experiment_file(experiment)],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"[bold]" in done.stdout


def test_check_looks_for_the_weights_to_start_from(cli, experiment, experiment_file):
    methods = [{"adapter": "lora", "start_from": "gone"}]
    done = cli("check", experiment_file(experiment | {"methods": methods}))
    assert (done.code, "`start_from`: there is no folder" in done.err) == (2, True)


def test_check_forecasts_tokens_and_disk(cli, experiment, experiment_file, tmp_path):
    file = experiment_file(experiment | {"methods": ["frozen", "full"]})
    expected = json.loads(cli("check", file, "--json").out)["forecast"]
    cli("run", file, "--out", tmp_path / "out")
    full = json.loads((tmp_path / "out" / "results.json").read_text())["runs"][1]
    stored = sum(f.stat().st_size for f in (tmp_path / "out").rglob("*.safetensors"))
    assert expected["train_tokens"] == full["cost"]["train_tokens"]
    assert expected["parameters"] == pytest.approx(full["trainable_parameters"], rel=0.03)
    assert expected["disk_bytes"] == pytest.approx(stored, rel=0.06)


@pytest.mark.real_data
def test_check_quick_on_the_real_data(cli):
    tasks = json.loads(cli("check", "quick", "--json", "--data-dir", SHARED_DATA).out)["tasks"]
    assert [(t["train"]["rows"], t["eval"]["rows"]) for t in tasks] == [
        (1000, 408),
        (1000, 872),
        (498, 500),
    ]
    assert tasks[0]["train"]["classes"] == {"not_equivalent": 326, "equivalent": 674}
    assert tasks[2]["train"]["classes"] == {"negative": 177, "neutral": 139, "positive": 182}
    assert tasks[2]["eval"]["classes"] == {"negative": 250, "positive": 250}
