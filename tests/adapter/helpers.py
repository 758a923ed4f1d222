"""Tiny random models, and a dense reference that the adapter's results are compared with."""

import copy
from functools import cache

import peft
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.pytorch_utils import Conv1D

from curlora.adapter import CURLoRAConfig

VOCABULARY = 50
TOKENS = torch.tensor([[5, 9, 14, 3, 27, 8], [31, 4, 4, 45, 12, 6]])

_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
_GROUPED = {**_SIZES, "num_key_value_heads": 1, "head_dim": 16}
_T5 = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 2}
_SEPARATE = ["q_proj", "k_proj", "v_proj"]

# model type: (its settings, the names of its query, key and value projections)
FAMILIES = {
    "gpt2": ({"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}, ["c_attn"]),
    "gpt_neox": (_SIZES, ["query_key_value"]),
    "llama": (_GROUPED, _SEPARATE),
    "mistral": (_GROUPED, _SEPARATE),
    "qwen2": (_GROUPED, _SEPARATE),
    "qwen3": (_GROUPED, _SEPARATE),
    "gemma": (_GROUPED, _SEPARATE),
    "gemma3_text": (_GROUPED, _SEPARATE),
    "phi": (_SIZES, _SEPARATE),
    "phi3": (_SIZES, ["qkv_proj"]),
    "bert": (_SIZES, ["query", "key", "value"]),
    "t5": ({**_T5, "decoder_start_token_id": 0}, ["q", "k", "v"]),
}


def auto_class(family):
    special = {"bert": transformers.AutoModelForMaskedLM, "t5": transformers.AutoModelForSeq2SeqLM}
    return special.get(family, transformers.AutoModelForCausalLM)


def tiny(family="llama", *, seed=0, model_class=None, **settings):
    """A new copy of a tiny random model, in evaluation mode."""
    return copy.deepcopy(_built(family, seed, model_class or auto_class(family), **settings))


@cache
def _built(family, seed, model_class, **settings):
    settings = _COMMON | FAMILIES[family][0] | settings
    torch.manual_seed(seed)
    return model_class.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()


def tiny_tokenizer():
    """Reads "w7" as token 7."""
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w2"
    )


def adapt(base, **settings):
    """Add an adapter that looks trained: U at zero would hide most bugs."""
    model = peft.get_peft_model(base, CURLoRAConfig(**{"r": 4, "alpha": 1.5, **settings}))
    return fill_u(model).eval()


def fill_u(model, adapter="default", *, size=0.3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for layer in adapted_layers(model, adapter).values():
        U = layer.curlora_U[adapter]
        U.data.copy_(size * torch.randn(U.shape, generator=generator))
    return model


def adapted_layers(model, adapter="default"):
    return {
        name.removeprefix("base_model.model."): module
        for name, module in model.named_modules()
        if adapter in getattr(module, "curlora_U", ())
    }


def dense_reference(base, model, adapters=("default",)):
    """Turn `base` into a plain model whose weights are W + alpha C U R."""
    for adapter in adapters:
        for name, layer in adapted_layers(model, adapter).items():
            C, U, R = layer.curlora_C[adapter], layer.curlora_U[adapter], layer.curlora_R[adapter]
            update = model.peft_config[adapter].alpha * C @ U.detach().to(C.dtype) @ R
            plain = base.get_submodule(name)
            update = update.T if isinstance(plain, Conv1D) else update
            plain.weight = torch.nn.Parameter(plain.weight.detach() + update)
    return base


def run(model, **arguments):
    if model.config.is_encoder_decoder:
        arguments["decoder_input_ids"] = TOKENS
    return model(input_ids=TOKENS, **arguments)


def logits(model):
    with torch.no_grad():
        return run(model).logits


def u_gradients(model):
    model.zero_grad()
    run(model, labels=TOKENS, use_cache=False).loss.backward()
    return {name: layer.curlora_U["default"].grad for name, layer in adapted_layers(model).items()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def one_layer(weight):
    """A model whose only layer, `q_proj`, has this weight (outputs x inputs)."""
    model = torch.nn.Sequential()
    model.q_proj = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    model.q_proj.weight = torch.nn.Parameter(weight.clone())
    return model
