"""`device_map`, as far as a machine without a GPU can show it."""

import accelerate
import peft
import pytest
import transformers

from curlora.adapter import export_lora
from tests.adapter.helpers import adapt, assert_close, assert_equal, logits, tiny, u_gradients

DEVICE_MAP = {
    "model.embed_tokens": "cpu",
    "model.rotary_emb": "cpu",
    "model.layers.0": "cpu",
    "model.layers.1": "disk",
    "model.norm": "cpu",
    "lm_head": "cpu",
}


@pytest.fixture
def half_on_disk(tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", device_map=DEVICE_MAP, offload_folder=tmp_path / "offload"
    )
    assert base.model.layers[1].self_attn.q_proj.weight.is_meta
    return base


def test_an_offloaded_model_trains_and_merges_like_any_other(half_on_disk):
    model, in_memory = adapt(half_on_disk), adapt(tiny())
    assert_close(u_gradients(model), u_gradients(in_memory))
    model.merge_adapter()
    assert_close(logits(model), logits(in_memory))
    with model.disable_adapter():
        assert_close(logits(model), logits(tiny()))
    assert_close(logits(model.merge_and_unload()), logits(in_memory))


def test_an_adapter_loads_onto_an_offloaded_model(half_on_disk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # PEFT copies the offloaded weights to a relative path
    trained = adapt(tiny())
    trained.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(
        half_on_disk,
        tmp_path / "adapter",
        device_map={f"base_model.model.{name}": place for name, place in DEVICE_MAP.items()},
        offload_folder=tmp_path / "offload",
    )
    assert_equal(peft.get_peft_model_state_dict(loaded), peft.get_peft_model_state_dict(trained))
    assert_close(logits(loaded), logits(trained))


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_a_model_can_be_offloaded_after_it_is_adapted(offload_buffers, tmp_path):
    model = adapt(tiny())
    expected = logits(model)
    accelerate.cpu_offload(model, execution_device="cpu", offload_buffers=offload_buffers)
    export_lora(model, tmp_path)
    assert_close(logits(model), expected)
    assert_close(logits(peft.PeftModel.from_pretrained(tiny(), tmp_path)), expected)
