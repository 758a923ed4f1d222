import json
import sys
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.activations import NewGELUActivation

from curlora.config import ModelSettings
from curlora.data.model_files import find_model
from curlora.errors import InputError
from curlora.model.gelu import fuse_activations
from curlora.model.hardware import choose_device, choose_dtype
from curlora.model.loading import load_model
from curlora.model.quantisation import import_bitsandbytes
from tests.support import save_tiny_model, tiny_network, tiny_tokenizer

CPU = torch.device("cpu")


def load(folder):
    files = find_model(ModelSettings(name=str(folder)), folder)
    return load_model(files, CPU, choose_dtype("auto", CPU))


def test_no_kernel_is_fetched_from_the_hub(tiny_model):
    if not AutoModelForCausalLM.from_pretrained(tiny_model).use_kernels:
        pytest.skip("this version of Transformers fetches none by default")
    assert not load(tiny_model).network.use_kernels


def test_the_fused_activation_changes_no_logit(tiny_model):
    model, tokens = load(tiny_model), list(range(5, 25))
    expected = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([tokens])).logits[0]
    actual = model.logits(model.hidden([tokens], [20]))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_the_fused_activation_has_the_same_values_and_slopes(monkeypatch):
    monkeypatch.setattr("curlora.model.gelu._NUMBERS_AT_ONCE", 300)
    fused = torch.nn.Sequential(NewGELUActivation())
    fuse_activations(fused)
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e4, 1e4])]).requires_grad_()
    actual, expected = fused(x), NewGELUActivation()(x.double()).float()
    assert not isinstance(fused[0], NewGELUActivation)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (actual, expected)))


def test_a_bfloat16_checkpoint_loads_as_float32_on_a_cpu(tmp_path):
    tiny_network("llama").bfloat16().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert load(tmp_path).network.dtype == torch.float32


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "t5", "is_encoder_decoder": True},
        {"model_type": "albert", "architectures": ["AlbertForMaskedLM"]},
        {"model_type": "vit"},
    ],
)
def test_other_kinds_of_model_are_refused(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="not a causal language model"):
        load(tmp_path)


def test_an_encoder_that_loads_as_a_causal_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a causal language model"):
        load(save_tiny_model(tmp_path, "ernie", intermediate_size=32))


def test_a_model_without_its_head_is_refused(tmp_path):
    tiny_network("llama", tie_word_embeddings=False).model.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        load(tmp_path)


def test_a_model_without_a_tokenizer_is_refused(tmp_path):
    tiny_network().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="tokenizer"):
        load(tmp_path)


def test_remote_code_needs_permission(tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="trust_remote_code"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(InputError, match=f"--device {name}"):
        choose_device(name)


def test_bitsandbytes_is_imported_where_it_cannot_fetch_a_kernel(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    import kernels\nexcept ImportError:\n    kernels = None\n"
    )
    (tmp_path / "kernels.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with patch.dict(sys.modules):
        sys.modules.pop("bitsandbytes", None)
        import_bitsandbytes()
        assert sys.modules["bitsandbytes"].kernels is None
        assert import_module("kernels")


def test_weights_in_a_bin_file_are_refused_with_a_way_to_convert_them(tmp_path):
    save_tiny_model(tmp_path / "old")
    torch.save(tiny_network().state_dict(), tmp_path / "old/pytorch_model.bin")
    (tmp_path / "old/model.safetensors").unlink()
    with pytest.raises(InputError, match="convert that with") as refusal:
        load(tmp_path / "old")
    names = {"AutoModelForCausalLM": AutoModelForCausalLM, "FOLDER": tmp_path / "new"}
    exec(str(refusal.value).split("`")[1], names)
    tiny_tokenizer().save_pretrained(tmp_path / "new")
    assert load(tmp_path / "new").vocabulary == 512


@pytest.mark.skipif(bool(find_spec("sentencepiece")), reason="it is installed")
def test_a_sentencepiece_tokenizer_names_what_it_needs(tmp_path):
    tiny_network("llama").save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(b"pieces")
    with pytest.raises(InputError, match="pip install sentencepiece protobuf"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["tekken.json", "tokenizer.model", "vocab.json", "merges.txt"])
def test_every_tokenizer_file_counts_in_the_revision_unless_a_folder_knew_it_without(
    tmp_path, name
):
    def files():
        return find_model(ModelSettings(name=str(tmp_path)), tmp_path)

    save_tiny_model(tmp_path)
    as_first_released = files().revision()
    (tmp_path / name).write_text("one")
    first = files().revision()
    (tmp_path / name).write_text("two")
    assert len({as_first_released, first, files().revision()}) == 3
    assert replace(files(), known_as=as_first_released).revision() == as_first_released
    assert replace(files(), known_as=first).revision() != first


def test_gemma_2_keeps_its_soft_capping(tmp_path):
    model, tokens = load(save_tiny_model(tmp_path, "gemma2")), list(range(5, 25))
    expected = tiny_network("gemma2", attention="eager")(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(model.logits(model.hidden([tokens], [20])), expected)
