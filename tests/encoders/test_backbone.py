"""An encoder computes what Transformers' own classes do."""

import json
import math

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from curlora import InputError
from curlora.config import ModelSettings
from curlora.data.model_files import find_model
from curlora.model.encoder import group_by_length
from curlora.model.loading import load_model
from tests.encoders.helpers import as_sentence_model
from tests.support import ENCODERS, records, run, save_tiny_encoder, task_rows, write_rows

TEXTS = ["cat", "the dog was very " * 14, "some soup", "we saw a drill and then it was sad"]


def find(folder, **settings):
    return find_model(ModelSettings(name=str(folder), **settings), folder)


def load(folder, **settings):
    return load_model(find(folder, **settings), torch.device("cpu"), "float32")


@pytest.mark.parametrize("family", ENCODERS)
def test_a_classifiers_own_head_on_the_features_gives_its_logits(tmp_path, family):
    model = load(save_tiny_encoder(tmp_path, family, "ForSequenceClassification"))
    stock = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    rows = [model.tokenizer(text, return_tensors="pt") for text in TEXTS]
    rows.append(model.tokenizer("a cat", "was very happy", return_tensors="pt"))
    with model.eval_mode():
        found = model.output(model.features([row["input_ids"][0].tolist() for row in rows]))
        torch.testing.assert_close(found, torch.cat([stock(**row).logits for row in rows]))


@pytest.mark.parametrize("family", ENCODERS)
def test_masked_tokens_are_scored_as_the_stock_loss_does(tmp_path, family):
    model, seen = load(save_tiny_encoder(tmp_path, family)), []
    tokens = model.tokenizer(TEXTS[1])["input_ids"]
    model.network.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: seen.append(ids[0])
    )
    with model.eval_mode():
        found = [model.log_probs([tokens], [8]) for _ in range(2)]
    is_masked = seen[0] == model.tokenizer.mask_token_id
    assert is_masked.sum() == is_masked[0, 1:-1].sum() == 8 and torch.equal(*seen)
    labels = torch.tensor([tokens]).where(is_masked, -100)
    loss = AutoModelForMaskedLM.from_pretrained(tmp_path)(seen[0], labels=labels).loss
    assert -found[0].mean().item() == pytest.approx(loss.item(), abs=1e-5)


def test_a_run_masks_15_percent_of_a_text(experiment, tmp_path):
    results = run(experiment, tmp_path / "out")
    [windows] = records(tmp_path / "out")["lora-4"].initial.windows.values()
    assert windows.tokens.tolist() == [4] * 6 + [3]  # 200 words, 30 to a window
    assert 10 < results.runs[0].perplexity.initial < math.inf
    assert results.runs[0].perplexity.after_task[-1] != results.runs[0].perplexity.initial
    assert "Masked-token perplexity" in (tmp_path / "out/report.html").read_text()


def test_without_that_head_the_report_says_that_nothing_was_measured(experiment, tmp_path):
    experiment["model"] = str(save_tiny_encoder(tmp_path / "bare", kind=""))
    assert run(experiment, tmp_path / "out").runs[0].perplexity is None
    assert "General ability was not measured" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, "mean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode": "mean", "include_prompt": True}, "mean"),
    ],
)
def test_pooling_follows_a_sentence_model(tmp_path, pooling, expected):
    files = find(as_sentence_model(save_tiny_encoder(tmp_path), pooling))
    assert files.settings.pooling == expected and not files.predicts_tokens


def test_another_pooling_must_be_replaced(tmp_path):
    as_sentence_model(save_tiny_encoder(tmp_path), {"pooling_mode_max_tokens": True})
    with pytest.raises(InputError, match=r'"max", which is not offered. Set `model.pooling`'):
        find(tmp_path)
    assert find(tmp_path, pooling="cls").settings.pooling == "cls"


def test_mean_pooling_leaves_out_the_padding(bert):
    model, stock = load(bert, pooling="mean"), AutoModel.from_pretrained(bert)
    rows = model.tokenizer(TEXTS)["input_ids"]
    with model.eval_mode():
        means = torch.cat([stock(torch.tensor([row]))[0].mean(1) for row in rows])
        expected = torch.nn.functional.layer_norm(means, [32]).tanh()
        torch.testing.assert_close(model.features(rows), expected)


def test_a_folder_does_not_resume_under_another_pooling(experiment, tmp_path):
    run(experiment, tmp_path / "out")
    with pytest.raises(InputError, match="cls pooling"):
        run(experiment, tmp_path / "out", overrides={"model.pooling": "mean"})


@pytest.mark.parametrize(("family", "limit"), [("bert", 66), ("roberta", 64), ("mpnet", 64)])
def test_the_longest_row_fits(tmp_path, family, limit):
    model = load(save_tiny_encoder(tmp_path, family))
    assert model.max_length == limit and model.features([[5] * limit]).shape == (1, 32)


def test_long_rows_do_not_pad_short_ones():
    rows = [[0] * length for length in (200, 190, 12, 11, 11, 10, 9, 9)]
    assert [len(group) for group in group_by_length(rows, 48)] == [2, 6]
    assert [len(group) for group in group_by_length(rows, 4096)] == [8]


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "modernbert"])
def test_every_adapter_trains(experiment, tmp_path, family):
    experiment["model"] = str(save_tiny_encoder(tmp_path / "model", family))
    experiment["methods"] = [
        *("frozen", "probe", {"adapter": "ridge", "features": 64}, "full", "curlora"),
        {"adapter": "lora", "rank": 4, "target_modules": "all-linear"},
        {"adapter": "peft", "config": {"peft_type": "VERA", "r": 8}},
    ]
    results = run(experiment, tmp_path / "out")
    assert [each.status for each in results.runs] == ["done"] * 7
    moved = [each.metrics["perplexity_ratio"] != 1 for each in results.runs]
    assert moved == [False] * 3 + [True] * 4


def test_every_strategy_has_its_effect(experiment, tmp_path):
    terms = ["replay", "ewc", "distill", "anchor", "orthogonal"]
    names = [f"lora-4+{name}" for name in (*terms, "joint", "isolated")]
    assert {each.status for each in run(experiment, tmp_path / "out", methods=names).runs} == {
        "done"
    }
    found = records(tmp_path / "out")
    for term in terms:
        assert found[f"lora-4+{term}"].stages[1].steps[term].max() > 0, term


def test_a_quantised_encoder_with_checkpointing_trains(experiment, tmp_path):
    experiment["model"] |= {"quantize": "4bit", "gradient_checkpointing": True}
    [found] = run(experiment, tmp_path / "out").runs
    assert found.status == "done" and found.metrics["perplexity_ratio"] != 1


@pytest.mark.parametrize(("written", "used"), [({}, None), ({"pair_separator": " "}, " ")])
def test_two_texts_are_a_pair_unless_a_separator_is_written(experiment, tmp_path, written, used):
    rows = [row | {"more": "it was"} for row in task_rows("mood", 20)]
    path = write_rows(tmp_path / "pairs.jsonl", rows)
    experiment["tasks"] = [{"name": "pairs", "train": str(path), "text": ["text", "more"]}]
    experiment["training"] |= written
    settings = run(experiment, tmp_path / "out").runs[0].settings
    assert settings["training"]["pairs"]["pair_separator"] == used


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tasks.mood.format": "label_words"}, "is an encoder. Set `format: head`"),
        ({"training.readout": "last_position"}, "Use `model.pooling`"),
        ({"methods.lora.strategy": {"name": "anchor", "fresh": True}}, "writes no passages"),
        ({"model.new_head": True}, "is no classifier"),
        ({"perplexity.stride": 8}, "Remove `stride`"),
    ],
)
def test_what_an_encoder_cannot_do_is_refused(experiment, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run(experiment, tmp_path / "out", overrides=overrides)


def test_other_models_are_refused_with_the_reason(experiment, tmp_path, tiny_model):
    with pytest.raises(InputError, match="`pooling` has an effect only on an encoder"):
        find(tiny_model, pooling="mean")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "t5", "is_encoder_decoder": True})
    )
    with pytest.raises(InputError, match="Encoder-decoders, such as T5, are not supported"):
        find(tmp_path)


def test_diff_and_repair_refuse_an_encoder(cli, bert, experiment, tmp_path):
    run(experiment, tmp_path / "out")
    stage = tmp_path / "out/runs/lora-4-seed0/stage-2"
    for command in (("diff", bert, "--base", bert), ("repair", stage)):
        found = cli(*command, "--out", tmp_path / "new")
        assert found.code == 2 and "is an encoder" in found.err
