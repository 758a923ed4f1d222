"""Update sizes, and the warnings about an unsaved head or a different base model."""

from dataclasses import astuple

import peft
import pytest
import torch
import transformers

from curlora.adapter import update_sizes
from tests.adapter.helpers import adapt, adapted_layers, one_layer, tiny

CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.mark.parametrize("merged", [False, True])
def test_a_case_worked_by_hand(merged):
    model = adapt(one_layer(torch.diag(torch.tensor([3.0, 4.0]))), r=2, alpha=2)
    layer = model.q_proj
    layer.curlora_C["default"] = layer.curlora_R["default"] = layer.weight.detach().clone()
    layer.curlora_U["default"].data = torch.tensor([[0.0, 1.0], [0.0, 0.0]])
    if merged:
        model.merge_adapter()
    # |W| = |C| = |R| = 5 and |U| = 1. The update's one entry is 2 * 3 * 1 * 4.
    [row] = update_sizes(model)
    assert astuple(row) == pytest.approx(("q_proj", 5, 24, 50, 4.8, 10))


def test_every_adapted_layer_has_a_row_within_its_bound():
    model = adapt(tiny("gpt2"), target_modules="all-linear")
    rows = update_sizes(model)
    assert [row.layer for row in rows] == list(adapted_layers(model))
    assert all(0 < row.relative_update < row.relative_bound for row in rows)


@pytest.mark.parametrize(
    ("family", "task_type", "head"),
    [
        ("gpt2", None, "score"),
        ("bert", None, "classifier"),
        ("t5", "SEQ_CLS", "classification_head"),
    ],
)
def test_a_head_that_would_come_back_random_is_reported(family, task_type, head):
    with pytest.warns(UserWarning, match=rf"random at every load.*modules_to_save=\['{head}'\]"):
        adapt(tiny(family, model_class=CLASSIFIER), task_type=task_type)
    remedied = adapt(tiny(family, model_class=CLASSIFIER), modules_to_save=[head])
    assert any(head in key for key in peft.get_peft_model_state_dict(remedied))


def test_loading_onto_another_base_model_says_so(tmp_path):
    adapt(tiny("gpt2")).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="different base model.* 2 of 2 weights differ"):
        peft.PeftModel.from_pretrained(tiny("gpt2", seed=1), tmp_path)

    fine_tuned = tiny("gpt2")
    fine_tuned.transformer.h[1].attn.c_attn.weight.data *= 1.02
    with pytest.warns(UserWarning, match=r"1 of 2 weights differ .*h\.1\.attn\.c_attn by 2\.0%"):
        peft.PeftModel.from_pretrained(fine_tuned, tmp_path)

    with (
        pytest.warns(UserWarning, match="another shape"),
        pytest.raises(RuntimeError, match="size"),
    ):
        peft.PeftModel.from_pretrained(tiny("gpt2", n_embd=16), tmp_path)
