"""Write a Llama, or a LoRA of one, as a GGUF file, with the `gguf` package alone.

conda-forge's llama.cpp comes without its converter, so the tests and the zoo use this. It knows
only the Llama architecture with a byte-level BPE tokenizer, which SmolLM2 has too.
"""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def write_model(folder, file, precision="F32", metadata=None, pre_tokenizer="gpt-2"):
    """Convert a saved model, and return the file's path.

    Args:
        folder: The model, with its tokenizer.
        file: The file to write.
        precision: "F32", "F16", "Q8_0" or "Q4_0". `llama-quantize` makes the others.
        metadata: Values to write in place of the model's own, by key. None leaves a key out.
        pre_tokenizer: llama.cpp's name for the way that the tokenizer splits text.
    """
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    config = model.config
    settings = {
        "general.name": Path(folder).name,
        "general.file_type": int(
            gguf.LlamaFileType["ALL_F32" if precision == "F32" else f"MOSTLY_{precision}"]
        ),
        "llama.block_count": config.num_hidden_layers,
        "llama.context_length": config.max_position_embeddings,
        "llama.embedding_length": config.hidden_size,
        "llama.feed_forward_length": config.intermediate_size,
        "llama.attention.head_count": config.num_attention_heads,
        "llama.attention.head_count_kv": config.num_key_value_heads,
        "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "llama.rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "llama.rope.dimension_count": config.head_dim,
        "llama.vocab_size": config.vocab_size,
        "tokenizer.ggml.pre": pre_tokenizer,
        **_tokenizer_settings(AutoTokenizer.from_pretrained(folder), config.vocab_size),
        **(metadata or {}),
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors = {
        names.get_name(name, try_suffixes=[".weight"]): _reordered(name, weight.numpy(), config)
        for name, weight in model.requires_grad_(False).named_parameters()
    }
    return _write(file, settings, tensors, gguf.GGMLQuantizationType[precision])


def write_lora(folder, config, file):
    """Convert a saved LoRA, as llama.cpp's converter does: `lora_alpha` is passed on unchanged.

    Args:
        folder: PEFT's adapter.
        config: The base model's configuration.
        file: The file to write.
    """
    alpha = json.loads((folder / "adapter_config.json").read_bytes())["lora_alpha"]
    settings = {
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": 1.0 * alpha,
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors = {}
    for name, weight in load_file(folder / "adapter_model.safetensors").items():
        layer, factor, _ = name.removeprefix("base_model.model.").rsplit(".", 2)
        if factor == "lora_B":
            weight = _reordered(name, weight, config)
        tensors[f"{names.get_name(layer)}.weight.{factor.lower()}"] = weight
    return _write(file, settings, tensors, gguf.GGMLQuantizationType.F32)


def _tokenizer_settings(tokenizer, size):
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    special = {token["id"] for token in saved["added_tokens"] if token["special"]}
    kinds = gguf.TokenType
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(list(range(size))),
        "tokenizer.ggml.token_type": [
            int(kinds.CONTROL if token in special else kinds.NORMAL) for token in range(size)
        ],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in saved["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id or 0,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.add_bos_token": tokenizer("a").input_ids[0] == tokenizer.bos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def _reordered(name, weight, config):
    """Put the two halves of each rotary head side by side, as llama.cpp pairs them."""
    if "q_proj" not in name and "k_proj" not in name:
        return weight
    half = config.head_dim // 2
    return weight.reshape(-1, 2, half, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _write(file, settings, tensors, precision):
    writer = gguf.GGUFWriter(file, "llama")
    for key, value in settings.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, weight in tensors.items():
        kind = precision if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(weight), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(file)
