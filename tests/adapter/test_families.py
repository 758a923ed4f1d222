"""One table of behaviours, which every model family must show."""

import peft
import pytest
import torch

from curlora.adapter import CURLoRAConfig, export_lora
from curlora.adapter.config import default_targets
from tests.adapter.helpers import (
    FAMILIES,
    TOKENS,
    adapt,
    adapted_layers,
    assert_close,
    assert_equal,
    dense_reference,
    fill_u,
    logits,
    run,
    tiny,
    u_gradients,
)

pytestmark = pytest.mark.parametrize("family", FAMILIES)


def test_default_targets_are_query_key_and_value(family):
    expected = sorted(FAMILIES[family][1])
    assert sorted(default_targets(tiny(family))) == expected
    assert sorted(default_targets(adapt(tiny(family)))) == expected


def test_a_new_adapter_changes_nothing_and_trains_only_u(family):
    model = peft.get_peft_model(tiny(family), CURLoRAConfig(r=4))
    assert_equal(logits(model), logits(tiny(family)))
    trainable = [name for name, value in model.named_parameters() if value.requires_grad]
    assert trainable == [
        f"base_model.model.{name}.curlora_U.default" for name in adapted_layers(model)
    ]


@pytest.mark.parametrize("targets", [None, "all-linear"])
def test_forward_merge_and_unmerge_match_dense_weights(family, targets):
    model = adapt(tiny(family), target_modules=targets)
    reference = dense_reference(tiny(family), model)
    expected = logits(reference)
    assert (expected - logits(tiny(family))).abs().max() > 0.01
    assert_close(logits(model), expected)

    model.merge_adapter()
    assert_close(logits(model), expected)
    model.unmerge_adapter()
    assert_close(logits(model), expected)
    assert_close(model.merge_and_unload().state_dict(), reference.state_dict())


def test_disabling_or_unloading_gives_back_the_base_model(family):
    model = adapt(tiny(family))
    model.merge_adapter()
    with model.disable_adapter():
        assert_equal(logits(model), logits(tiny(family)))
    unloaded = model.unload()
    assert_equal(unloaded.state_dict(), tiny(family).state_dict())
    assert repr(unloaded) == repr(tiny(family))


def test_the_gradient_follows_the_chain_rule_from_the_dense_weight(family):
    model = adapt(tiny(family))
    reference = dense_reference(tiny(family), model)
    run(reference, labels=TOKENS).loss.backward()
    gradients = u_gradients(model)
    for name, layer in adapted_layers(model).items():
        dense = reference.get_submodule(name).weight.grad
        dense = dense.T if family == "gpt2" else dense
        C, R = layer.curlora_C["default"], layer.curlora_R["default"]
        assert_close(gradients[name], 1.5 * C.T @ dense @ R.T)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_same_gradients(family, reentrant):
    def gradients(model):
        torch.manual_seed(0)  # the same dropout
        return u_gradients(model.train())

    base = tiny(family)
    base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_close(gradients(adapt(base)), gradients(adapt(tiny(family))))


def test_saved_and_exported_adapters_give_the_same_logits(family, tmp_path):
    model = adapt(tiny(family), target_modules="all-linear")
    model.save_pretrained(tmp_path / "curlora")
    export_lora(model, tmp_path / "lora")
    reloaded = peft.PeftModel.from_pretrained(tiny(family), tmp_path / "curlora")
    assert_equal(logits(reloaded), logits(model))
    exported = peft.PeftModel.from_pretrained(tiny(family), tmp_path / "lora")
    assert_close(logits(exported), logits(model))


def test_named_adapters_switch_and_add_up(family):
    model = adapt(tiny(family))
    model.add_adapter("second", CURLoRAConfig(r=2, alpha=0.5, seed=1, target_modules="all-linear"))
    fill_u(model, "second", seed=1)
    assert_close(logits(model), logits(dense_reference(tiny(family), model)))
    for active in (["second"], ["default", "second"]):
        model.base_model.set_adapter(active)
        assert_close(logits(model), logits(dense_reference(tiny(family), model, active)))


def test_autocast_stays_near_full_precision(family):
    model = adapt(tiny(family))
    expected = logits(model)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        actual, gradients = logits(model), u_gradients(model)
    assert (actual - expected).norm() < 0.25 * (logits(tiny(family)) - expected).norm()
    assert all(
        gradient.dtype == torch.float32 and gradient.any() for gradient in gradients.values()
    )
