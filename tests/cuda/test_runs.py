"""Whole runs on a GPU, against the same runs on the CPU."""

import numpy as np
import pytest
import torch

import curlora
from curlora.training.trainer import GradientDescent
from tests.encoders.helpers import seven_classes
from tests.support import (
    ENCODERS,
    observations,
    records,
    run,
    save_tiny_encoder,
    save_tiny_model,
    task_rows,
    write_rows,
    write_task,
)

ANCHOR = {"name": "anchor", "passages": 4, "length": 6}
METHODS = {
    "frozen": {"adapter": "frozen"},
    "probe": {"adapter": "probe"},
    "lora": {"adapter": "lora"},
    "curlora": {"adapter": "curlora", "rank": 4},
    "full": {"adapter": "full", "learning_rate": 1e-4},
    "dora": {"adapter": "peft", "config": {"peft_type": "LORA", "use_dora": True}},
    "vera": {"adapter": "peft", "config": {"peft_type": "VERA", "r": 8}},
    "joint": {"adapter": "lora", "strategy": "joint"},
    "isolated": {"adapter": "curlora", "rank": 4, "strategy": "isolated"},
    "replay": {"adapter": "lora", "strategy": "replay"},
    "ewc": {"adapter": "lora", "strategy": {"name": "ewc", "rows": 8}},
    "distill": {"adapter": "lora", "strategy": "distill"},
    "anchor": {"adapter": "lora", "strategy": ANCHOR},
    "orthogonal": {"adapter": "lora", "strategy": "orthogonal"},
}
TEXTS = [row["text"] for row in task_rows("thing", 12, seed=1)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(
        tmp_path_factory.mktemp("llama"), "llama", hidden_size=64, head_dim=16, intermediate_size=64
    )


@pytest.fixture
def gentle(experiment, llama):
    """At a rate low enough that rounding does not grow from step to step."""
    experiment["training"]["learning_rate"] = 1e-3
    return experiment | {"model": {"name": str(llama)}}


def finished(experiment, out, device, **model):
    [result] = run(experiment | {"model": experiment["model"] | model}, out, device=device).runs
    assert (result.status, result.problem) == ("done", None)
    [recorded] = records(out).values()
    return result, recorded


def last_chances(recorded):
    return recorded.stages[-1].predictions["thing"].probabilities


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("auto", 5e-2)])
@pytest.mark.parametrize("name", METHODS)
def test_every_method_trains_as_on_the_cpu(gentle, tmp_path, name, dtype, tolerance):
    gentle["methods"] = [METHODS[name]]
    expected, on_cpu = finished(gentle, tmp_path / "cpu", "cpu")
    actual, on_gpu = finished(gentle, tmp_path / "gpu", "cuda", dtype=dtype)
    for ours, theirs in zip(on_gpu.stages, on_cpu.stages, strict=True):
        np.testing.assert_allclose(ours.steps["loss"], theirs.steps["loss"], atol=tolerance)
    np.testing.assert_allclose(last_chances(on_gpu), last_chances(on_cpu), atol=tolerance)
    assert actual.perplexity.after_task[-1] == pytest.approx(
        expected.perplexity.after_task[-1], rel=tolerance
    )


def test_the_papers_padded_read_out_trains_as_on_the_cpu(gentle, tmp_path):
    gentle["training"] |= {"readout": "last_position", "head_init": "uniform", "head_bias": True}
    gentle["methods"] = ["curlora"]
    _, on_cpu = finished(gentle, tmp_path / "cpu", "cpu")
    _, on_gpu = finished(gentle, tmp_path / "gpu", "cuda", dtype="float32")
    np.testing.assert_allclose(last_chances(on_gpu), last_chances(on_cpu), atol=2e-3)


@pytest.mark.parametrize("kind", ["label_words", "generation"])
def test_tasks_in_words_train_as_on_the_cpu(gentle, tmp_path, kind):
    task = write_task(tmp_path, "thing") | {"format": kind}
    if kind == "generation":
        rows = [{"text": row["text"], "answer": row["label"]} for row in task_rows("thing", 24)]
        write_rows(tmp_path / "thing-train.jsonl", rows[:16])
        write_rows(tmp_path / "thing-eval.jsonl", rows[16:])
        task["max_new_tokens"] = 3
    gentle |= {"tasks": [task], "methods": ["curlora"]}
    _, on_cpu = finished(gentle, tmp_path / "cpu", "cpu")
    _, exact = finished(gentle, tmp_path / "exact", "cuda", dtype="float32")
    _, half = finished(gentle, tmp_path / "half", "cuda")
    expected, actual = (each.stages[0].predictions["thing"] for each in (on_cpu, exact))
    assert actual.predictions == expected.predictions
    np.testing.assert_allclose(
        half.stages[0].steps["loss"], on_cpu.stages[0].steps["loss"], rtol=5e-2
    )


@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        ({"gradient_checkpointing": True}, 1e-2),
        ({"device_map": "auto"}, 1e-2),
        ({"dtype": "float16"}, 5e-2),
        ({"quantize": "8bit"}, 1e-1),
        ({"quantize": "4bit"}, 2e-1),
    ],
    ids=str,
)
@pytest.mark.parametrize("adapter", ["lora", "curlora"])
def test_ways_to_fit_a_large_model(gentle, tmp_path, adapter, model, tolerance):
    gentle["methods"] = [{"adapter": adapter, "strategy": ["replay", ANCHOR]}]
    _, plain = finished(gentle, tmp_path / "plain", "cuda")
    result, fitted = finished(gentle, tmp_path / "fitted", "auto", **model)
    assert result.metrics["perplexity_ratio"] != 1
    np.testing.assert_allclose(
        fitted.stages[0].steps["loss"], plain.stages[0].steps["loss"], atol=tolerance
    )


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("name", ["curlora", "full", "ewc", "replay", "anchor", "orthogonal"])
def test_a_stopped_run_resumes_exactly(experiment, tmp_path, monkeypatch, replays, name, dropout):
    experiment |= {"methods": [METHODS[name]], "checkpoint_seconds": 0}
    experiment["training"]["dropout"] = dropout
    run(experiment, tmp_path / "whole", device="cuda")
    steps, original = [], GradientDescent.step

    def step(self):
        steps.append(self)
        if len(steps) == 10:
            raise KeyboardInterrupt
        original(self)

    monkeypatch.setattr(GradientDescent, "step", step)
    with pytest.raises(KeyboardInterrupt):
        run(experiment, tmp_path / "stopped", device="cuda")
    run(experiment, tmp_path / "stopped", device="cuda")
    assert len(steps) == 12 + 1
    assert len(replays) == (0 if dropout or name == "full" else 2 * 2 * 12)
    assert observations(tmp_path / "stopped") == observations(tmp_path / "whole")


@pytest.mark.parametrize("name", ["curlora", "orthogonal", "full", "frozen"])
def test_what_a_gpu_trained_can_be_used_anywhere(gentle, tmp_path, name):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    gentle["methods"] = [METHODS[name]]
    _, recorded = finished(gentle, tmp_path / "out", "cuda")
    for device in ("cuda", "cpu"):
        found = curlora.predict(tmp_path / "out", TEXTS, device=device, progress=False)
        chances = [list(row.probabilities.values()) for row in found]
        np.testing.assert_allclose(chances, last_chances(recorded), atol=5e-2)

    export = curlora.export_model(tmp_path / "out", format="merged")
    network = AutoModelForSequenceClassification.from_pretrained(export, dtype=torch.float32)
    row = AutoTokenizer.from_pretrained(export)(TEXTS[0], return_tensors="pt")
    chances = network(**row).logits.softmax(1)[0].tolist()
    np.testing.assert_allclose(chances, last_chances(recorded)[0], atol=5e-2)


def test_a_batch_that_really_does_not_fit_is_split(gentle, tmp_path):
    wide = save_tiny_model(tmp_path / "wide", "llama", intermediate_size=1 << 15)
    rows = [{**row, "text": row["text"] * 20} for row in task_rows("thing", 64)]
    task = write_task(tmp_path, "thing") | {"train": write_rows(tmp_path / "long.jsonl", rows)}
    gentle |= {"model": {"name": wide, "dtype": "float32"}, "tasks": [task], "methods": ["lora"]}
    gentle["training"]["batch_size"] = 64
    torch.cuda.reset_peak_memory_stats()
    _, roomy = finished(gentle, tmp_path / "roomy", "cuda")

    share = torch.cuda.max_memory_allocated() / 3 / torch.cuda.mem_get_info()[1]
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(share)
    try:
        _, cramped = finished(gentle, tmp_path / "cramped", "cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > failures
    np.testing.assert_allclose(last_chances(cramped), last_chances(roomy), atol=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("auto", 5e-2)])
@pytest.mark.parametrize(
    ("family", "method"),
    [
        *((family, METHODS["lora"]) for family in ENCODERS),
        *(("bert", METHODS[name]) for name in ("probe", "curlora", "full", "replay")),
        ("bert", {"adapter": "ridge"}),
    ],
    ids=str,
)
def test_an_encoder_gains_classes_as_on_the_cpu(gentle, tmp_path, family, method, dtype, tolerance):
    gentle["model"] = {"name": str(save_tiny_encoder(tmp_path / family, family))}
    gentle["tasks"] = [seven_classes(tmp_path) | {"split_by_class": 3}]
    gentle |= {"methods": [method], "perplexity": None}
    _, on_cpu = finished(gentle, tmp_path / "cpu", "cpu")
    _, on_gpu = finished(gentle, tmp_path / "gpu", "cuda", dtype=dtype)
    for name, expected in on_cpu.stages[-1].predictions.items():
        actual = on_gpu.stages[-1].predictions[name]
        np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=tolerance)
