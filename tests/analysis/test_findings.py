"""Each finding fires on its own fault, and on a sound experiment none does."""

import re
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from curlora.analysis.checks import REMEDIES, check_findings
from curlora.analysis.results import summarise
from curlora.analysis.study import Study
from curlora.config import load_experiment
from curlora.data.inputs import load_inputs
from tests.analysis.synthetic import ROWS, make_records, two_tasks
from tests.support import SHARED_DATA, write_rows


def rows(name, count=120, labels=("no", "yes")):
    return [{"text": f"{name} row {n}", "label": labels[n % len(labels)]} for n in range(count)]


@pytest.fixture
def check(tmp_path):
    """Two tasks of three-word rows and a text of 50 words, with a token for each word or mark."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    (tmp_path / "prose.txt").write_text("word, " * 50)

    def run(files=None, **overrides):
        def file(name):
            return str(write_rows(tmp_path / f"{name}.jsonl", (files or {}).get(name, rows(name))))

        values = {
            "model": "tiny",
            "methods": ["frozen", "probe", "lora"],
            "tasks": [
                {"name": n, "train": file(f"{n}_train"), "eval": file(f"{n}_eval")} for n in "ab"
            ],
            "perplexity": {"source": str(tmp_path / "prose.txt")},
        }
        experiment = load_experiment(values, overrides=overrides)
        return check_findings(experiment, load_inputs(experiment, None), tokenizer, 1024)

    return run


LEAK = [*rows("b_train"), {"text": "A_eval  ROW 7", "label": "yes"}]
GROUPED = [row | {"passage": n // 10} for n, row in enumerate(rows("a_eval"))]
PASSAGES = {"a_eval": GROUPED, "a_train": [row | {"passage": "x"} for row in rows("a_train")]}


@pytest.mark.parametrize(
    ("files", "settings", "code", "evidence"),
    [
        (
            {"a_eval": rows("a_eval", labels=["no"])},
            {},
            "single-class-eval",
            'all 120 evaluation rows are "no"',
        ),
        ({"a_eval": rows("a_eval", 25)}, {}, "eval-too-small", "off by 20 points"),
        (PASSAGES, {"tasks.a.group": "passage"}, "eval-too-small", "in 12 groups"),
        (
            {"b_train": LEAK},
            {},
            "train-eval-overlap",
            "b's training rows (one is a_eval.jsonl, line 8)",
        ),
        ({}, {"tasks.a.classes": ["no", "yes", "maybe"]}, "class-never-trained", '"maybe"'),
        (
            {},
            {"tasks.a.training.readout": "last_position"},
            "reads-padding",
            "training and evaluation",
        ),
        (
            {},
            {"tasks.a.training.warmup_steps": 22},
            "warmup-never-ends",
            "step 12 and the warm-up at 22, so the rate only reaches 50%",
        ),
        (
            {},
            {"tasks.a.training.max_length": 2},
            "inputs-truncated",
            "120 of 120 training rows and 120 of",
        ),
        ({}, {"perplexity.max_tokens": 99}, "partial-perplexity", "first 99 tokens"),
    ],
)
def test_a_fault_in_the_data_or_settings_is_found_once(check, files, settings, code, evidence):
    [found] = check(files, **settings)
    assert (found.code, found.task) == (code, None if code == "partial-perplexity" else "a")
    assert evidence in found.message
    assert found.message.endswith(REMEDIES[code])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"training.readout": "last_position", "training.padding_side": "left"},
        {"training.warmup_steps": 11},
        {"training.max_length": 3},
        {"perplexity.max_tokens": 100},
    ],
)
def test_sound_data_and_settings_are_quiet(check, settings):
    assert check(**settings) == []


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("preset", "padding"), [("paper-gpt2", {"reads-padding"}), ("paper-mistral", set())]
)
def test_the_published_procedure(preset, padding):
    experiment = load_experiment(preset)
    found = check_findings(experiment, load_inputs(experiment, SHARED_DATA), None, None)
    always = {"single-class-eval", "class-never-trained", "warmup-never-ends", "partial-perplexity"}
    assert {finding.code for finding in found} == always | padding
    steps = [re.search(r"step (\d+)", f.message)[1] for f in found if f.code == "warmup-never-ends"]
    assert steps == (["345", "471"] if padding else ["375", "375", "189"])


def diagnosed(lora, *others, **manifest):
    """Three seeds of two controls, and of `lora(seed)`."""
    runs = [
        run
        for seed in range(3)
        for run in (
            two_tasks("frozen", 0.7, 0.7, seed=seed),
            two_tasks("probe", 0.8, 0.8, seed=seed),
            lora(seed),
        )
    ]
    return summarise(Study(make_records([*runs, *others], **manifest))).findings


def sound(seed, **changes):
    return two_tasks("lora", **{"learned": 0.95, "kept": 0.9, "seed": seed} | changes)


def test_sound_runs_are_quiet():
    assert diagnosed(sound) == []


def test_a_constant_answer_is_folded_across_seeds():
    always_no = np.arange(ROWS) % 2 == 0
    [found] = diagnosed(lambda seed: sound(seed, kept=always_no if seed else 0.9))
    assert (found.code, found.method, found.task) == ("constant-predictor", "lora", "a")
    assert 'answers "no" on 200 of 200 rows after b, in 2 of 3 runs' in found.message


def test_beating_frozen_is_not_enough_when_the_probe_does_too():
    found = diagnosed(lambda seed: sound(seed, learned=0.805))
    assert [(f.code, f.method, f.task) for f in found] == [
        ("no-gain-over-frozen", "lora", task) for task in "ab"
    ]
    assert "no detectable gain over probe (+0.5 points" in found[0].message


def test_a_score_within_noise_of_the_majority():
    found = [f for f in diagnosed(lambda seed: sound(seed, learned=0.52)) if f.task == "a"]
    assert [f.code for f in found] == ["not-above-majority", "no-gain-over-frozen"]
    assert "0.520 just after training is not detectably above the 0.500" in found[0].message


@pytest.mark.parametrize(
    ("status", "code"),
    [("diverged", "diverged"), ("failed", "runs-missing"), ("unfinished", "runs-missing")],
)
def test_a_lost_run_is_named_with_its_reason(status, code):
    [found] = diagnosed(sound, sound(7, status=status, problem="the disk is full"))
    assert (found.code, found.method) == (code, "lora")
    assert re.search(r"1 of 4 runs .* \(seed 7\): the disk is full\.", found.message)


def test_a_sweep_without_dev_rows():
    other = two_tasks("lora-8", 0.95, 0.9, family="lora")
    assert [f.code for f in diagnosed(sound, other)] == ["selected-on-eval"]


def test_only_unlike_scales_are_called_mixed():
    assert [f.code for f in diagnosed(sound, metrics={"b": "log_likelihood"})] == ["mixed-scales"]
    assert diagnosed(sound, metrics={"b": "f1"}) == []


def test_the_manual_lists_every_code():
    manual = (Path(__file__).parents[2] / "docs" / "report.md").read_text(encoding="utf-8")
    assert [code for code in REMEDIES if f"| `{code}` |" not in manual] == []
