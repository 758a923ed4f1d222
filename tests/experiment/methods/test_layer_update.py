"""A user's own adapter, against PEFT's LoRA and against stock Transformers."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import curlora
from curlora.config import load_experiment
from curlora.experiment.methods.adapters.linear_form import LinearForm
from tests.support import observations, records, run, save_tiny_encoder, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLE = Path(__file__).parents[3] / "examples/own_adapter.py"
TOKENS = torch.tensor([[5, 6, 7, 8, 9]])
CODE = """
import torch, curlora

class Mine(curlora.LayerUpdate):
    def __init__(self, weight, size=4):
        super().__init__()
        self.a = torch.nn.Parameter(torch.randn(size, weight.shape[1]) / 4)
        self.b = torch.nn.Parameter(torch.zeros(weight.shape[0], size))
        self.bias = torch.nn.Parameter(torch.zeros(weight.shape[0]), requires_grad=False)
        EXTRA

    def forward(self, x):
        return FORWARD
"""


@pytest.fixture
def mine(experiment, tmp_path):
    """Writes the adapter's file, and makes it the experiment's only method."""

    def write(forward="x @ self.a.T @ self.b.T", extra="", **settings):
        (tmp_path / "mine.py").write_text(CODE.replace("FORWARD", forward).replace("EXTRA", extra))
        experiment["methods"] = [{"adapter": f"{tmp_path}/mine.py:Mine", **settings}]
        return experiment

    return write


def by_hand(model, stage):
    """The base model's logits with the stored update added to each weight."""
    network = AutoModelForCausalLM.from_pretrained(model)
    stored = load_file(stage / "weights.safetensors")
    paths = [key.split("/")[1] for key in stored if key.startswith("update/") and key[-2:] == "/a"]
    assert paths
    for path in paths:
        layer = network.get_submodule(path)
        delta = stored[f"update/{path}/b"] @ stored[f"update/{path}/a"]
        assert delta.any()
        layer.weight.data += delta if isinstance(layer, torch.nn.Linear) else delta.T
        if layer.bias is not None:
            layer.bias.data += stored[f"update/{path}/bias"]
    return network(TOKENS).logits


def test_a_lora_written_as_an_update_trains_as_pefts_does(mine, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "curlora.experiment.methods.adapters.low_rank.LoRA._initialise",
        lambda self, name: [
            layer.lora_A[name].weight.data.copy_(torch.eye(4, 32)) for layer in self.layers.values()
        ],
    )
    experiment = mine(extra="self.a.data = torch.eye(4, 32)")
    experiment["methods"].append({"adapter": "lora", "rank": 4})
    run(experiment, tmp_path / "out")
    found = records(tmp_path / "out")
    for own, peft in zip(found["Mine"].stages, found["lora-4"].stages, strict=True):
        if peft.info:
            assert own.steps["loss"] == pytest.approx(peft.steps["loss"], abs=1e-4)
            assert own.info.update_size == pytest.approx(peft.info.update_size, rel=1e-3)
    assert found["Mine"].info.trainable_parameters == 2 * 4 * (32 + 96)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("form", ["merged", "lora"])
def test_an_export_needs_no_code(mine, tmp_path, family, form):
    model = save_tiny_model(tmp_path / "model", family)
    run(mine(size=3, target_modules="all-linear") | {"model": str(model)}, tmp_path / "out")
    (tmp_path / "mine.py").write_text("raise SystemExit('a run folder must run no code')")
    out = curlora.export_model(tmp_path / "out", format=form, head=False)
    if form == "merged":
        exported = AutoModelForCausalLM.from_pretrained(out)
    else:
        exported = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), out)
        assert json.loads((out / "adapter_config.json").read_text())["r"] == 3
    [stage] = (tmp_path / "out").glob("runs/*/stage-2")
    torch.testing.assert_close(exported(TOKENS).logits, by_hand(model, stage), atol=1e-4, rtol=0)


def test_a_bias_is_merged_only_where_the_layer_has_one(mine, tmp_path, tiny_model):
    experiment = mine("x @ self.a.T @ self.b.T + self.bias", "self.bias.requires_grad_()")
    run(experiment, tmp_path / "gpt2")
    out = curlora.export_model(tmp_path / "gpt2", format="merged", head=False)
    [stage] = (tmp_path / "gpt2").glob("runs/*/stage-2")
    logits = AutoModelForCausalLM.from_pretrained(out)(TOKENS).logits
    torch.testing.assert_close(logits, by_hand(tiny_model, stage), atol=1e-4, rtol=0)
    run(experiment | {"model": str(save_tiny_model(tmp_path / "m", "llama"))}, tmp_path / "llama")
    with pytest.raises(curlora.InputError, match="bias to layers that have none"):
        curlora.export_model(tmp_path / "llama", format="merged")


@pytest.mark.parametrize("curve", ["torch.relu", "torch.tanh", "(lambda h: h.clamp(-20, 20))"])
def test_a_nonlinear_update_trains_and_is_never_taken_for_the_base(mine, tmp_path, cli, curve):
    [result] = run(mine(f"{curve}(x @ self.a.T) @ self.b.T"), tmp_path / "out").runs
    assert result.status == "done"
    [stage] = (tmp_path / "out").glob("runs/*/stage-2")
    for command in (
        ["export", tmp_path / "out", "--format", "merged"],
        ["predict", tmp_path / "out", tmp_path / "thing-eval.jsonl"],
        ["diff", stage, "--out", tmp_path / "diff"],
    ):
        outcome = cli(*command)
        assert outcome.code == 2
        assert "not linear in its input, so it cannot be merged" in outcome.err


@pytest.mark.parametrize("kind", ["gpt2", "bert", "isolated"])
def test_predict_gives_the_runs_own_answers(mine, tmp_path, kind):
    experiment = mine(**{"strategy": "isolated"} if kind == "isolated" else {})
    if kind == "bert":
        experiment["model"] = str(save_tiny_encoder(tmp_path / "bert"))
    table = run(experiment, tmp_path / "out").predictions()
    scored = table[(table.task == "thing") & (table.stage == 2)]
    predicted = curlora.predict(tmp_path / "out", tmp_path / "thing-eval.jsonl")
    assert [row.prediction for row in predicted] == list(scored.prediction)
    if kind == "isolated":
        with pytest.raises(curlora.InputError, match="Give --stage mood"):
            curlora.predict(tmp_path / "out", tmp_path / "mood-eval.jsonl", task="mood")


def test_a_stopped_run_resumes_exactly(mine, tmp_path, stopped_after):
    experiment = mine("torch.dropout(x, 0.2, self.training) @ self.a.T @ self.b.T", strategy="ewc")
    experiment["checkpoint_seconds"] = 0
    run(experiment, tmp_path / "whole")
    with stopped_after(3, "thing"):
        run(experiment, tmp_path / "out")
    run(experiment, tmp_path / "out")
    assert observations(tmp_path / "out") == observations(tmp_path / "whole")


def test_a_sweep_names_its_methods_and_the_saved_experiment_runs_again(
    experiment, experiment_file, tmp_path, trained_stages
):
    (tmp_path / "core.py").write_text(EXAMPLE.read_text())
    experiment["methods"] = [{"adapter": "core.py:Core", "size": {"sweep": [2, 3]}}, "core.py:Core"]
    run(experiment_file(experiment), tmp_path / "out")
    sizes = {name: r.info.trainable_parameters for name, r in records(tmp_path / "out").items()}
    assert sizes == {"Core size=2": 8, "Core size=3": 18, "Core": 128}
    run(tmp_path / "out/experiment.yaml", tmp_path / "out")
    assert len(trained_stages) == 6


def test_an_update_that_trains_the_weight_leaves_the_base_model_alone(experiment, tmp_path):
    class Whole(curlora.LayerUpdate):
        def __init__(self, weight):
            super().__init__()
            self.register_buffer("start", weight.clone())
            self.weight = torch.nn.Parameter(weight)

        def forward(self, x):
            return x @ (self.weight - self.start).T

    run(experiment | {"methods": ["probe"]}, tmp_path / "alone")
    run(experiment | {"methods": [{"adapter": Whole}, "probe"]}, tmp_path / "after")
    assert observations(tmp_path / "alone").items() <= observations(tmp_path / "after").items()
    assert curlora.export_model(tmp_path / "after", format="merged", method="Whole").is_dir()


@pytest.mark.parametrize(("rank", "stored"), [(1, 1), (5, 5), (40, 40), (550, 600)])
def test_the_factors_have_the_matrixs_own_rank(rank, stored):
    matrix = torch.randn(630, rank) @ torch.randn(rank, 600)
    b, a, _ = LinearForm(matrix, torch.zeros(630)).factorised()
    assert len(a) == stored
    assert (b @ a - matrix).norm() < 2e-5 * matrix.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": "self.requires_grad_(False)"}, "Mine has nothing to train"),
        ({"extra": "self.a.data.zero_()"}, "Mine gets no gradient"),
        ({"forward": "(x @ self.a.T @ self.b.T).detach()"}, "Mine gets no gradient"),
        ({"forward": "x.cumsum(-2) @ self.a.T @ self.b.T"}, "depends on other tokens"),
        ({"forward": "x @ self.a.T"}, "Return a tensor of shape"),
        ({"forward": "x @ self.b"}, "mine.py, line 13: RuntimeError"),
        ({"extra": "1 / 0"}, "line 10, in __init__\n    1 / 0"),
        ({"sise": 3}, "Its constructor takes (weight, size)"),
        ({"target_modules": "lm_head"}, "cannot go on the output layer"),
        ({"start_from": "."}, "has no effect on `Mine`"),
    ],
)
def test_check_and_run_refuse_what_cannot_train(
    mine, experiment_file, tmp_path, cli, change, message
):
    file = experiment_file(mine(**change))
    for outcome in (cli("check", file), cli("run", file, "--out", tmp_path / "out")):
        assert outcome.code == 2
        assert message in outcome.err
        assert "site-packages" not in outcome.err
    assert not (tmp_path / "out/runs").exists()


@pytest.mark.parametrize(
    ("change", "notice"),
    [
        ({}, None),
        ({"extra": "self.b.data += 0.1"}, "changes the model before training"),
        ({"extra": "self.bias.requires_grad_()"}, "gets no gradient for bias"),
        ({"forward": "(x @ self.a.T).relu() @ self.b.T"}, "cannot be merged"),
    ],
)
def test_check_says_what_is_odd(mine, experiment_file, cli, change, notice):
    outcome = cli("check", experiment_file(mine(**change)), "--json")
    notices = [each for each in json.loads(outcome.out)["notices"] if each.startswith("Mine:")]
    assert [notice in each for each in notices] == ([True] if notice else [])


def test_a_training_setting_is_not_silently_kept_from_the_constructor(experiment, tmp_path):
    class Dropping(curlora.LayerUpdate):
        def __init__(self, weight, epochs=1): ...

    experiment["methods"] = [{"adapter": Dropping, "epochs": 3}]
    with pytest.raises(curlora.InputError, match="`epochs` is a setting of curlora's own"):
        run(experiment, tmp_path / "out")


def test_a_gate_that_only_real_inputs_open_is_not_taken_for_linear(mine, tmp_path, tiny_model):
    # After GPT-2's layer norm, inputs have a mean of zero and a variance of one. Noise never has.
    gate = "(x.mean(-1, True).abs() < 1e-5) * (x.norm(dim=-1, keepdim=True) > 1)"
    run(mine(f"{gate} * (x @ self.a.T @ self.b.T)"), tmp_path / "out")
    with pytest.raises(curlora.InputError, match="not linear"):
        curlora.export_model(tmp_path / "out", format="merged")
    assert "curlora export" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("asked", "names"),
    [
        (["FILE:Mine"], ["Mine"]),
        (["Mine+replay", "probe"], ["probe", "Mine+replay"]),
        (["probe", f"{EXAMPLE}:Core"], ["probe", "Core"]),
    ],
)
def test_the_command_line_selects_and_sets_a_users_adapter(mine, tmp_path, asked, names):
    experiment = mine()
    experiment["methods"].insert(0, "probe")
    asked = [name.replace("FILE", f"{tmp_path}/mine.py") for name in asked]
    loaded = load_experiment(experiment, methods=asked, overrides={"methods.Mine.size": 2})
    assert [method.name for method in loaded.methods] == names
    assert all(m.arguments == {"size": 2} for m in loaded.methods if m.adapter == "Mine")
