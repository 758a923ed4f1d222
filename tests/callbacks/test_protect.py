"""`protect`'s gradient, against one that is written out with stock PEFT."""

import re

import pytest
import torch
import trl
from datasets import Dataset
from torch.nn.functional import kl_div
from transformers import AutoTokenizer, TrainerCallback

import curlora
from curlora.callbacks import protector
from tests.callbacks.trainers import PLAIN_SGD, SETTINGS, load, logged, make, weights
from tests.support import save_tiny_model, write_rows

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def lessons(monkeypatch):
    """Every lesson that is trained on, with the whole vocabulary, so that the KL is exact."""
    seen, original = [], protector.distillation_losses
    monkeypatch.setattr("curlora.training.teacher_targets.TOP", 512)
    monkeypatch.setattr(
        protector, "distillation_losses", lambda *a: (seen.extend(a[2]), original(*a))[1]
    )
    return seen


def moved(base):
    model = load(base, dropout=0.0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    return model


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({}, 1e-3),
        ({"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}, 1e-3),
        (
            {
                "kind": "sft",
                "gradient_accumulation_steps": 3,
                "neftune_noise_alpha": 5,
                "gradient_checkpointing": True,
            },
            1e-3,
        ),
        ({"kind": "dpo", "gradient_accumulation_steps": 2}, 1e-3),
        ({"bf16": True}, 0.1),
    ],
)
def test_a_step_gains_the_gradient_of_the_weighted_kl_once(
    base, tmp_path, lessons, changes, tolerance
):
    def step(*weight):
        trainer = make(
            base, tmp_path, model=moved(base), max_steps=1, learning_rate=1, **PLAIN_SGD, **changes
        )
        for each in weight:
            curlora.protect(trainer, each, rows=5)
        trainer.train()
        return trainer

    alone, protected = step(), step(9, 2)  # the second call replaces the first
    model, loss = moved(base), 0
    for lesson in lessons:
        ids = torch.tensor([lesson.tokens[:-1]])
        with torch.no_grad(), model.disable_adapter():
            target = model(ids).logits[0, -lesson.answer :].log_softmax(1)
        own = model(ids).logits[0, -lesson.answer :].log_softmax(1)
        kl = kl_div(own, target, reduction="none", log_target=True).sum(1)
        loss = loss + 2 * (0.3 * kl[0] + 0.7 * kl.mean()) / 5
    loss.backward()
    assert logged(protected, "forgetting/anchor")[1] == pytest.approx(loss.item(), rel=tolerance)
    before, after, own = weights(alone), weights(protected), dict(model.named_parameters())
    found = torch.cat([(before[name] - after[name]).flatten() for name in before])
    expected = torch.cat([own[name].grad.flatten() for name in before])
    assert (found - expected).norm() < tolerance * expected.norm()


def test_the_scale_of_float16_training_is_applied_to_it_too(base, tmp_path):
    def train(scaler):
        trainer = make(base, tmp_path, model=moved(base), max_steps=2, **PLAIN_SGD)
        trainer.accelerator.scaler = scaler  # which Accelerate itself makes only on a GPU
        curlora.protect(trainer)
        trainer.train()
        return weights(trainer)

    torch.testing.assert_close(train(torch.amp.GradScaler("cpu", 256)), train(None))


@pytest.mark.parametrize("adapter", ["lora", "full"])
def test_each_step_has_new_prompts_and_trackers_see_the_term(base, tmp_path, lessons, adapter):
    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            seen.append(set(logs))

    seen, trainer = (
        [],
        make(base, tmp_path, adapter=adapter, per_device_train_batch_size=8, max_steps=-1),
    )
    trainer.add_callback(Tracker())
    curlora.protect(trainer)
    trainer.train()
    assert len({tuple(each.tokens[: -each.answer]) for each in lessons}) == len(lessons) == 12 * 4
    assert all({"loss", "forgetting/anchor"} <= keys for keys in seen[:12])


def test_a_users_own_prompts_are_the_ones_that_are_kept(base, tmp_path, lessons):
    file = write_rows(tmp_path / "own.jsonl", [{"prompt": "we saw it"}])
    curlora.protect(trainer := make(base, tmp_path), prompts=file)
    trainer.train()
    asked = {trainer.processing_class.decode(each.tokens[: -each.answer]) for each in lessons}
    assert asked == {"user: we saw it<eos>assistant: "}


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat_trainer(tmp_path, kind="sft", **changes):
    """A trainer whose rows say "order N" under the system prompt "Shop.", and get "done N"."""
    base = save_tiny_model(tmp_path / "base", "llama", max_position_embeddings=1024)
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<eos>")
    tokenizer.chat_template = CHATML
    rows = []
    for number in range(16):
        prompt = [{"role": "system", "content": "Shop."}]
        prompt.append({"role": "user", "content": f"order {number}"})
        reply = [{"role": "assistant", "content": f"done {number}"}]
        answers = {"completion": reply} if kind == "sft" else {"chosen": reply, "rejected": reply}
        rows.append({"prompt": prompt, **answers})
    trainer, config = trl.SFTTrainer, trl.SFTConfig
    if kind == "dpo":
        trainer, config = trl.DPOTrainer, trl.DPOConfig
    arguments = config(str(tmp_path / "out"), **SETTINGS | changes)
    rows = Dataset.from_list(rows)
    return trainer(load(base), args=arguments, train_dataset=rows, processing_class=tokenizer)


@pytest.mark.parametrize(
    ("kind", "changes"), [("sft", {}), ("sft", {"packing": True}), ("dpo", {})]
)
def test_the_trainers_own_chats_are_crossed_under_their_system_prompt(
    tmp_path, lessons, kind, changes
):
    curlora.protect(trainer := chat_trainer(tmp_path, kind, **changes), rows=12)
    trainer.train()
    asked = [trainer.processing_class.decode(each.tokens[: -each.answer]) for each in lessons]
    assert len(asked) == 4 * (12 + 1)
    assert 0.6 < sum(text.startswith("<|im_start|>system\nShop.") for text in asked) / 52 < 0.95
    last_requests = [text.rpartition("user\n")[2].partition("<|im_end|>")[0] for text in asked]
    is_the_task = [bool(re.fullmatch(r"order \d+", request)) for request in last_requests]
    assert is_the_task == ([False] * 12 + [True]) * 4
    assert all(text.count("user\n") == 2 for text in asked[12::13])
    assert sum(bool(re.search(r"assistant\ndone \d+<", text)) for text in asked) >= 16


def test_an_empty_system_prompt_leaves_the_tasks_own_to_the_task(tmp_path, lessons):
    curlora.protect(trainer := chat_trainer(tmp_path), rows=12, system="")
    trainer.train()
    has_it = ["Shop." in trainer.processing_class.decode(each.tokens) for each in lessons]
    assert has_it == ([False] * 12 + [True]) * 4


def test_rows_that_are_no_chats_are_said_to_be_unprotected(base, tmp_path, capsys):
    curlora.protect(make(base, tmp_path))
    assert "near its task are not protected" in " ".join(capsys.readouterr().err.split())
