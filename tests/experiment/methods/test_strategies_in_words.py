"""`anchor` in chats, and `distill` on tasks that answer in words."""

import pytest
from transformers import AutoTokenizer

import curlora
from curlora import InputError
from curlora.experiment.methods.strategies import anchor
from tests.experiment.methods.test_strategy_effects import rows
from tests.support import TEMPLATE, observations, run, save_tiny_model, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def in_words(tmp_path):
    model = save_tiny_model(tmp_path / "chat", "llama")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    tasks = [
        {
            "name": task,
            "format": "label_words",
            "chat": True,
            "prompt": f"{task}: {{text}}",
            "train": write_rows(tmp_path / f"{task}.jsonl", rows(task, 128, seed=0)),
            "eval": write_rows(tmp_path / f"{task}-eval.jsonl", rows(task, 100, seed=1)),
        }
        for task in ("mood", "size")
    ]
    training = {"epochs": 6, "batch_size": 16, "learning_rate": 0.02}
    return {"model": model, "tasks": tasks, "training": training, "perplexity": []}


def methods(**strategies):
    lora = {"adapter": "lora", "rank": 8, "target_modules": "all-linear"}
    return {"methods": [lora | {"name": name, "strategy": s} for name, s in strategies.items()]}


@pytest.mark.parametrize("first", ["label_words", "head"])
def test_distill_keeps_an_earlier_task_while_words_are_trained(in_words, first, tmp_path):
    in_words["training"] |= {"epochs": 10, "learning_rate": 0.01}  # at 0.02, rounding decides
    if first == "head":
        in_words["tasks"][0] = {k: in_words["tasks"][0][k] for k in ("name", "train", "eval")}
        in_words["training"]["head_learning_rate"] = 0.02
    # A tiny model's next token is never sure, so its KL is small beside the task's loss.
    distill = {"name": "distill", "weight": 1 if first == "head" else 20}
    plain, kept = run(in_words | methods(plain=[], kept=distill), tmp_path / "out").runs
    assert kept.metrics["forgetting"] < 0.05 < 0.2 < plain.metrics["forgetting"]
    assert kept.metrics["learning_score"] > 0.9


def test_an_anchor_in_chats_keeps_chats(in_words, tmp_path):
    in_words["tasks"].pop()
    chat = {"name": "anchor", "chat": True, "length": 8, "batch_size": 4}
    run(in_words | methods(plain=[], chat=chat, fresh=chat | {"fresh": True}), tmp_path / "out")
    stages = [tmp_path / f"out/runs/{name}-seed0/stage-1" for name in ("plain", "chat", "fresh")]
    found = curlora.diff(stages, in_words["model"], limit=20, out=tmp_path / "d", progress=False)
    plain, *anchored = (model.drift[0].first_token_kl.value for model in found.models)
    assert max(anchored) < plain / 2


@pytest.mark.parametrize(
    "settings", [{"chat": True}, {"fresh": True}, {"chat": True, "fresh": True}]
)
def test_fresh_passages_are_used_once_and_a_run_resumes_exactly(
    monkeypatch, stopped_after, in_words, settings, tmp_path
):
    in_words["training"]["epochs"] = 1
    strategy = {"name": "anchor", "length": 6, "batch_size": 8, **settings}
    experiment = in_words | methods(m=strategy) | {"checkpoint_seconds": 0}
    used, original = [], anchor.Batch.mean_over

    def noted(self, passages, losses):
        used.extend(tuple(getattr(passage, "tokens", passage)) for passage in passages)
        return original(self, passages, losses)

    monkeypatch.setattr(anchor.Batch, "mean_over", noted)
    run(experiment, tmp_path / "whole")
    assert len(used) == 2 * 8 * (8 + 1)  # each step adds the task in a later turn
    assert (len(set(used)) == len(used)) == ("fresh" in settings)
    with stopped_after(5, "size"):
        run(experiment, tmp_path / "again")
    run(experiment, tmp_path / "again")
    assert observations(tmp_path / "again") == observations(tmp_path / "whole")


@pytest.mark.parametrize("system", [None, "Be a clerk."])
def test_an_anchor_in_chats_trains_on_the_task_s_rows_in_other_requests(
    monkeypatch, in_words, system, tmp_path
):
    in_words["tasks"].pop()
    in_words["training"]["epochs"] = 1
    used, original = [], anchor.Batch.mean_over

    def noted(self, passages, losses):
        used.extend(passage.tokens for passage in passages)
        return original(self, passages, losses)

    monkeypatch.setattr(anchor.Batch, "mean_over", noted)
    strategy = {"name": "anchor", "length": 4, "batch_size": 8, "fresh": True, "system": system}
    run(in_words | methods(m=strategy), tmp_path / "out")
    chats = AutoTokenizer.from_pretrained(in_words["model"]).batch_decode(used)
    last_requests = [chat.rpartition("user: ")[2] for chat in chats]
    assert any("mood: " in r and not r.startswith("mood: ") for r in last_requests)
    pairs = zip(chats, last_requests, strict=True)
    assert any("user: mood: " in c and "mood: " not in r for c, r in pairs)
    assert (sum("Be a clerk." in chat for chat in chats) > len(chats) / 2) == bool(system)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chat": True}, "needs a model with a chat template"),
        ({"fresh": True, "passages": 9}, "no effect, since `fresh` is set"),
        ({"fresh": True, "text": "wikitext2"}, "has the base model write the text"),
    ],
)
def test_anchor_settings_without_meaning_are_refused(experiment, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run(experiment | methods(m={"name": "anchor", **settings}), tmp_path / "out")
