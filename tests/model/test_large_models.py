"""What large models and their trainers do differently, imitated on tiny ones."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from curlora import InputError
from curlora.checkpoints.folders import base_files
from curlora.model.borrowing import borrow
from curlora.model.generation import generate
from curlora.model.language_model import LanguageModel
from curlora.model.loading import load_network
from curlora.model.tensors import rounded_at_random
from tests.support import save_tiny_model, tiny_network, tiny_tokenizer


def bypassing_the_output_layer(network, most_tokens):
    """Patch a network as Unsloth does, which multiplies by the weight itself for one token."""
    forward = network.forward

    def patched(input_ids, **arguments):
        if input_ids.numel() > most_tokens:
            return forward(input_ids=input_ids, **arguments)
        layer, network.lm_head = network.lm_head, torch.nn.Identity()
        output = forward(input_ids=input_ids, **arguments)
        network.lm_head = layer
        output.logits = output.logits @ layer.weight.T
        return output

    patched.__wrapped__ = forward
    network.forward = patched
    return network


def test_a_model_that_bypasses_its_output_layer_for_one_token_is_still_read_rightly():
    stock, ids = tiny_network("llama"), [5, 6, 7, 8]
    with borrow(bypassing_the_output_layer(tiny_network("llama"), 1), tiny_tokenizer()) as model:
        logits = model.token_logits([ids], [4])
        written = generate(model, [ids], 5, ())
    torch.testing.assert_close(logits, stock(torch.tensor([ids])).logits[0])
    assert written == stock.generate(torch.tensor([ids]), max_new_tokens=5)[:, 4:].tolist()


def test_a_model_that_always_bypasses_it_is_refused():
    with pytest.raises(InputError, match="does not call its output layer"):
        LanguageModel(bypassing_the_output_layer(tiny_network("llama"), 99), tiny_tokenizer())


def test_capped_logits_take_no_pass_through_the_blocks():
    network, ids, passes = tiny_network("gemma2"), [5, 6, 7, 8], []
    expected = network(torch.tensor([ids])).logits[0]
    model = LanguageModel(network, tiny_tokenizer())
    network.model.layers[0].register_forward_hook(lambda *_: passes.append(1))
    logits = [model.logits(states[None]) for states in model.hidden([ids], [4])]
    torch.testing.assert_close(torch.cat(logits), expected)
    assert len(passes) == 1


def test_an_update_of_one_step_in_bfloat16_is_scaled_rightly_on_average():
    base = torch.randn(200_000, generator=torch.Generator().manual_seed(0)).bfloat16()
    tuned = base.nextafter(2 * base)
    update = tuned.float() - base
    for share in (0, 0.4, 0.85, 1):
        scaled = rounded_at_random(base + share * update, torch.bfloat16, seed=0)
        assert ((scaled == base) | (scaled == tuned)).all()
        assert (scaled == tuned).float().mean() == pytest.approx(share, abs=0.005)


def test_mxfp4_is_dequantised_whatever_the_device(tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path, "llama")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    # Transformers dequantises anyway on a machine without a GPU, so the request is what is checked.
    asked = {}
    loaded = (tiny_network("llama"), {"missing_keys": [], "unexpected_keys": []})
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", lambda _, **given: asked.update(given) or loaded
    )
    load_network(base_files(str(folder)), torch.device("cpu"), "float32")
    assert asked["quantization_config"].to_dict()["quant_method"] == "mxfp4"
    assert asked["quantization_config"].dequantize


def test_fp8_is_dequantised(tmp_path):
    folder = save_tiny_model(tmp_path, "llama")
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full(
            [size // 16 for size in weights[name].shape], 0.25
        )
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (folder / "config.json").write_text(json.dumps(config))
    network = load_network(base_files(str(folder)), torch.device("cpu"), "float32")
    name = "model.layers.0.mlp.up_proj.weight"
    torch.testing.assert_close(network.get_parameter(name).data, weights[name].float() / 4)
