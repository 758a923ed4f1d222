"""`paper-gpt2`, scaled down, against a trace of the author's own layers."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import curlora
from curlora.experiment.methods.adapters.low_rank import CURLoRA
from curlora.store.folder import RunFolder
from tests.support import SHARED_DATA

TRACE = json.loads((Path(__file__).parent / "published_code_trace.json").read_text())
SCALED_DOWN = {
    "tasks.sentiment140-balanced.eval.limit": 8,
    "perplexity.wikitext2-long.max_tokens": 64,
    "training.epochs": 2,
    "training.batch_size": 8,
    "training.dropout": False,
    "training.learning_rate": 0.005,
    "training.warmup_steps": 4,
    "training.schedule_steps": 100,
    "tasks.sentiment140.training.eval_batch_size": 32,
    "perplexity.after_each_task": True,
    **{
        f"tasks.{task}.{split}": {"limit": rows, "sample": "first"}
        for task in ("mrpc", "sst2", "sentiment140")
        for split, rows in (("train", 48), ("eval", 64))
    },
}


@pytest.mark.real_data
def test_the_protocol_reproduces_the_published_code(tmp_path, monkeypatch):
    sample = CURLoRA.__init__

    def with_the_traces_indices(self, *arguments):
        sample(self, *arguments)
        for name, layer in self.layers.items():
            weight, drawn = layer.base_layer.weight.T, TRACE["indices"][name]
            layer.curlora_C["default"].copy_(weight[:, drawn["inputs"]])
            layer.curlora_R["default"].copy_(weight[drawn["outputs"]])

    monkeypatch.setattr(CURLoRA, "__init__", with_the_traces_indices)
    [result] = curlora.run(
        "paper-gpt2",
        tmp_path,
        model="distilbert/distilgpt2",
        methods=["curlora-8"],
        data_dir=SHARED_DATA,
        overrides=SCALED_DOWN,
        device="cpu",
        progress=False,
    ).runs

    assert result.perplexity.initial == pytest.approx(TRACE["initial_perplexity"], abs=1e-3)
    stages = RunFolder(tmp_path).read().runs[0].stages
    for number, (stage, expected) in enumerate(zip(stages, TRACE["stages"], strict=True)):
        np.testing.assert_allclose(stage.steps["loss"], expected["loss"], atol=1e-3)
        assert result.perplexity.after_task[number] == pytest.approx(
            expected["perplexity"], abs=1e-3
        )
        in_paper = {t: rows for t, rows in stage.predictions.items() if "balanced" not in t}
        assert {t: rows.scores.sum() for t, rows in in_paper.items()} == expected["correct"]
        for task, rows in in_paper.items():
            gold = rows.probabilities[range(64), [rows.classes.index(name) for name in rows.gold]]
            assert -np.log(gold).mean() == pytest.approx(expected["eval_loss"][task], abs=1e-3)
        weights = load_file(tmp_path / f"runs/{result.id}/stage-{number + 1}/weights.safetensors")
        norms = [weights[key].norm() for key in sorted(weights) if key.endswith("curlora_U")]
        np.testing.assert_allclose(norms, expected["u_norm"], atol=1e-3)
