"""Training in float16 gives float32's gradients, however small or large they are."""

import pytest
import torch
from safetensors.torch import load_file

import curlora
from tests.support import observations, run


@pytest.fixture
def half(experiment):
    experiment["model"] = {"name": experiment["model"], "dtype": "float16"}
    experiment["training"] |= {"epochs": 1, "schedule": "constant", "max_grad_norm": None}
    return experiment | {"tasks": experiment["tasks"][:1], "perplexity": None}


class Penalty(curlora.Strategy):
    """Adds a multiple of a fixed function of the hidden states."""

    def __init__(self, weight):
        self.weight = weight

    def losses(self, learner, batch):
        return {"penalty": self.weight * batch.hidden.float()[:, 0].mean()}


def first_gradient(experiment, folder, monkeypatch, dtype):
    """The adapter's gradient at the first step, where the zero head gives it none."""
    seen, step = [], torch.optim.AdamW.step

    def noted(optimizer):
        weights = optimizer.param_groups[0]["params"]
        seen.append(torch.cat([w.grad.flatten() for w in weights if w.grad is not None]))
        step(optimizer)

    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.AdamW, "step", noted)
        run(experiment, folder / dtype, overrides={"model.dtype": dtype})
    assert len(seen) == 3  # no batch is skipped
    return seen[0]


@pytest.mark.parametrize("adapter", ["lora", "full"])
@pytest.mark.parametrize("weight", [1e-7, 100.0], ids=["underflows", "overflows"])
def test_the_gradient_is_that_of_float32(half, tmp_path, monkeypatch, adapter, weight):
    half["methods"] = [{"adapter": adapter, "strategy": {"name": Penalty, "weight": weight}}]
    expected, found = (
        first_gradient(half, tmp_path, monkeypatch, dtype) for dtype in ("float32", "float16")
    )
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_the_fisher_information_is_that_of_float32(half, tmp_path):
    half["methods"] = [{"adapter": "lora", "strategy": {"name": "ewc", "rows": 4}}]
    half["training"] |= {"head_learning_rate": 1e-8, "learning_rate": 1e-8}  # so tiny gradients

    def fisher(dtype):
        run(half, tmp_path / dtype, overrides={"model.dtype": dtype})
        [file] = (tmp_path / dtype).glob("runs/*/stage-1/weights.safetensors")
        tensors = sorted(load_file(file).items())
        return torch.cat([v.flatten() for k, v in tensors if "fisher" in k and "lora_B" in k])

    expected = fisher("float32").double()
    assert (fisher("float16") - expected).norm() < 0.1 * expected.norm()


def test_a_stopped_run_resumes_with_its_scale(half, tmp_path, stopped_after):
    class Spike(Penalty):
        def losses(self, learner, batch):
            return super().losses(learner, batch) if batch.step == 0 else {}

    half["methods"] = [{"adapter": "lora", "strategy": {"name": Spike, "weight": 100.0}}]
    half["checkpoint_seconds"] = 0
    run(half, tmp_path / "whole")
    with stopped_after(1):
        run(half, tmp_path / "stopped")
    run(half, tmp_path / "stopped")
    assert observations(tmp_path / "stopped") == observations(tmp_path / "whole")
    assert curlora.predict(tmp_path / "stopped", ["good"])
    assert curlora.export_model(tmp_path / "stopped", format="merged").is_dir()
