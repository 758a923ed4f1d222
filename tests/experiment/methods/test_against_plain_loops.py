"""A-GEM, CorDA and OSF, against training loops that use only PEFT, Transformers and torch."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, OSFConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import curlora
from tests.support import records, run, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")
A_GEM = Path(__file__).parents[3] / "examples/a_gem.py"
TARGETS = ["q_proj", "v_proj"]
RATE, BATCH, EPOCHS = 0.02, 8, 3


@pytest.fixture
def plain(experiment, tmp_path):
    """The experiment on a Llama, with the settings that a plain loop has."""
    experiment["model"] = str(save_tiny_model(tmp_path / "llama", "llama"))
    experiment["training"] = {"epochs": EPOCHS, "batch_size": BATCH, "max_length": 64}
    experiment["training"] |= {"learning_rate": RATE, "head_learning_rate": RATE, "shuffle": False}
    experiment["training"] |= {"schedule": "constant", "max_grad_norm": None, "weight_decay": 0.0}
    return experiment


def read_tasks(experiment):
    tokenizer = AutoTokenizer.from_pretrained(experiment["model"])
    for task in experiment["tasks"]:
        rows = [json.loads(line) for line in Path(task["train"]).read_text().splitlines()]
        classes = sorted({row["label"] for row in rows})
        yield [
            (tokenizer(row["text"], return_tensors="pt").input_ids, classes.index(row["label"]))
            for row in rows
        ]


def plain_loop(model, tasks, change_gradients=None):
    """Train a head at zero for each task, a row at a time, and return every step's loss."""

    def loss_of(head, rows):
        states = [model(ids, output_hidden_states=True).hidden_states[-1][0, -1] for ids, _ in rows]
        labels = torch.tensor([label for _, label in rows])
        return torch.nn.functional.cross_entropy(torch.stack(states) @ head.T, labels)

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    losses, earlier = [], None
    for rows in tasks:
        head = torch.zeros(len({label for _, label in rows}), 32, requires_grad=True)
        optimizer = torch.optim.AdamW([*weights, head], lr=RATE, weight_decay=0)
        for start in [*range(0, len(rows), BATCH)] * EPOCHS:
            loss = loss_of(head, rows[start : start + BATCH])
            optimizer.zero_grad()
            loss.backward()
            if earlier and change_gradients:
                change_gradients(weights, loss_of(*earlier))
            optimizer.step()
            losses.append(loss.item())
        earlier = (head.detach(), rows)
    return losses


def our_losses(folder):
    [found] = records(folder).values()
    return [loss for stage in found.stages for loss in stage.steps.get("loss", ())]


def test_a_gem_projects_as_the_paper_says(plain, tmp_path):
    torch.manual_seed(0)
    lora = LoraConfig(r=4, lora_alpha=4, target_modules=TARGETS)
    base = AutoModelForCausalLM.from_pretrained(plain["model"])
    get_peft_model(base, lora).save_pretrained(tmp_path / "start")
    strategy = {"name": f"{A_GEM}:AGem", "batch_size": 24}
    plain["methods"] = [{"adapter": "lora", "start_from": tmp_path / "start", "strategy": strategy}]
    run(plain, tmp_path / "out")
    projected = []

    def project(weights, old_loss):
        new = torch.cat([weight.grad.flatten() for weight in weights])
        old = torch.cat([each.flatten() for each in torch.autograd.grad(old_loss, weights)])
        projected.append(bool(new @ old < 0))
        if projected[-1]:
            new = new - (new @ old) / (old @ old) * old
        for weight, part in zip(weights, new.split([w.numel() for w in weights]), strict=True):
            weight.grad = part.view_as(weight)

    def reference(change):
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(plain["model"]), lora)
        set_peft_model_state_dict(model, load_file(tmp_path / "start/adapter_model.safetensors"))
        return plain_loop(model, read_tasks(plain), change)

    ours = our_losses(tmp_path / "out")
    assert ours == pytest.approx(reference(project), abs=1e-4)
    assert ours != pytest.approx(reference(None), abs=1e-3)
    assert any(projected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_update_hooks_reach_the_weights_of_a_whole_model(plain, tmp_path, dtype):
    seen = []

    class Undo(curlora.Strategy):
        def before_update(self, learner, batch):
            weights = learner.adapter.parameters()
            self.before = {name: weight.detach().clone() for name, weight in weights.items()}
            rows = batch.rows
            loss = batch.task.losses(learner, rows, batch.task.read(learner, rows)).mean()
            again = self.gradients_of(learner, loss)
            name = "model.norm.weight"
            torch.testing.assert_close(again[name], weights[name].grad)
            seen.append(bool(again[name].any()))

        def after_update(self, learner, batch):
            for name, weight in learner.adapter.parameters().items():
                weight.data.copy_(self.before[name])

    plain["model"] = {"name": plain["model"], "dtype": dtype}
    plain["methods"] = [{"adapter": "full", "strategy": Undo}, "frozen"]
    run(plain, tmp_path / "out")
    undone, frozen = (found.stages[-1] for found in records(tmp_path / "out").values())
    assert undone.info.update_size == 0
    assert undone.steps["loss"] == pytest.approx(frozen.steps["loss"], abs=0.02)
    assert any(seen)


def assert_export_is(model, folder):
    out = curlora.export_model(folder, format="merged", head=False)
    tokens = torch.tensor([[5, 6, 7, 8]])
    exported = AutoModelForCausalLM.from_pretrained(out)(tokens).logits
    torch.testing.assert_close(exported, model(tokens).logits, atol=2e-2, rtol=0)


def test_corda_trains_as_in_peft_and_exports_for_the_unchanged_base(plain, tmp_path):
    settings = {"r": 4, "target_modules": TARGETS, "init_lora_weights": "corda"}
    plain["methods"] = [{"adapter": "peft", "config": {"peft_type": "LORA", **settings}}]
    [result] = run(plain, tmp_path / "out").runs
    assert result.method == "corda"
    base = AutoModelForCausalLM.from_pretrained(plain["model"])
    config = LoraConfig(**settings, corda_config=CordaConfig(corda_method="ipm"))
    tasks = list(read_tasks(plain))
    preprocess_corda(base, config, lambda: [base(ids) for ids, _ in tasks[0]])
    model = get_peft_model(base, config)
    assert our_losses(tmp_path / "out") == pytest.approx(plain_loop(model, tasks), abs=2e-3)
    assert_export_is(model, tmp_path / "out")
    assert curlora.export_model(tmp_path / "out", format="lora").is_dir()


def test_corda_keeps_knowledge_on_gpt2_and_goes_on_with_another_task(
    experiment, tmp_path, trained_stages
):
    config = {"peft_type": "LORA", "init_lora_weights": "corda", "layers_to_transform": [1]}
    config["corda_config"] = {"corda_method": "kpm"}
    experiment["methods"] = [{"adapter": "peft", "config": config}]
    run(experiment, tmp_path / "whole")
    run(experiment | {"tasks": experiment["tasks"][:1]}, tmp_path / "out")
    Path(experiment["tasks"][0]["train"]).unlink()
    run(experiment, tmp_path / "out")
    assert len(trained_stages) == 4
    assert our_losses(tmp_path / "out") == our_losses(tmp_path / "whole")


def test_osf_trains_as_in_peft(plain, tmp_path):
    settings = {"effective_rank": 12, "target_modules": TARGETS}
    plain["methods"] = [{"adapter": "peft", "config": {"peft_type": "OSF", **settings}}]
    run(plain, tmp_path / "out")
    base = AutoModelForCausalLM.from_pretrained(plain["model"])
    model = get_peft_model(base, OSFConfig(**settings))
    losses = plain_loop(model, read_tasks(plain))
    assert our_losses(tmp_path / "out") == pytest.approx(losses, abs=2e-3)
    assert_export_is(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"peft_type": "OSF"}, "has `Conv1D`"),
        ({"peft_type": "LORA", "init_lora_weights": "corda", "use_dora": True}, "use_dora"),
        ({"peft_type": "LORA", "init_lora_weights": "corda", "r": 99}, "above the width"),
        ({"peft_type": "VERA", "init_lora_weights": "corda"}, "no such setting"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(experiment, tmp_path, config, message):
    with pytest.raises(curlora.InputError, match=message):
        run(experiment | {"methods": [{"adapter": "peft", "config": config}]}, tmp_path / "out")
