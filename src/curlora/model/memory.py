"""Work out the memory that a model needs before it is loaded, and what would make it fit."""

from collections.abc import Collection, Iterator
from typing import Any

import psutil
import torch

from curlora.data.model_files import ModelFiles
from curlora.data.model_shape import BYTES_PER_WEIGHT, ModelShape
from curlora.errors import InputError
from curlora.runtime import runtime

LESS_MEMORY = (
    "Use a --device with more, or give --dtype bfloat16, --device-map auto or, for an adapter, "
    "--quantize 4bit."
)
_CACHE_SHARE = 0.2  # of the weights' bytes
_SMALLEST_CACHE = 1e9
_TRAINED_TOKENS = 512  # of a step that has been halved to fit
_OTHER_BYTES = 1.2e9  # activations, logits, and freed memory that is kept for reuse


def cache_positions(network: Any) -> int:
    """Return how many positions the key-value cache of a loaded Transformers model may hold."""
    config = network.config
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_width = head_size * (getattr(config, "num_key_value_heads", None) or heads)
    each = 2 * config.num_hidden_layers * key_width * network.dtype.itemsize
    room = _cache_bytes(sum(weight.nbytes for weight in network.parameters()))
    if network.device.type == "cuda":  # where a step takes as long for one row as for a hundred
        room = max(room, free_bytes(network.device, is_spread=False) / 4)
    return int(room // each)


def _cache_bytes(weights: float) -> float:
    return max(_SMALLEST_CACHE, _CACHE_SHARE * weights)


def weight_bytes(files: ModelFiles, dtype: str) -> float:
    """Estimate the bytes of a model's weights once loaded, or return 0 for an unknown shape."""
    shape = ModelShape.of_model(files.config)
    if not shape:
        return 0
    saved = files.config.get("quantization_config") or {}
    in_blocks = files.settings.quantize or dtype
    if saved.get("load_in_8bit") or saved.get("bits") == 8:
        in_blocks = "8bit"
    elif files.stays_quantised:
        in_blocks = "4bit"
    return shape.weight_bytes(dtype, in_blocks)


def saved_bytes(files: ModelFiles) -> float:
    """Estimate the bytes of a model's weight files, or return 0 for an unknown shape."""
    shape = ModelShape.of_model(files.config)
    if not shape:
        return 0
    if not files.saved_quantisation:
        return shape.weight_bytes(files.saved_dtype, files.saved_dtype)
    return shape.weight_bytes("bfloat16", "8bit" if files.saved_quantisation == "fp8" else "4bit")


def needed_bytes(files: ModelFiles, dtype: str) -> float:
    """Estimate the memory that measuring a model takes, beyond what the libraries take."""
    weights = weight_bytes(files, dtype)
    return weights + min(_cache_bytes(weights) + _OTHER_BYTES, 2 * weights)


def training_bytes(files: ModelFiles, dtype: str) -> float:
    """Estimate the activations that a step of `repair` keeps for its backward pass."""
    shape = ModelShape.of_model(files.config)
    if not shape:
        return 0
    per_token = shape.activations(files.settings.gradient_checkpointing)
    return _TRAINED_TOKENS * per_token * BYTES_PER_WEIGHT[dtype]


def free_bytes(device: torch.device, is_spread: bool) -> float:
    """Return the memory that one process may take on a device or, if spread, on all the GPUs."""
    if device.type != "cuda":
        return float(psutil.virtual_memory().available / runtime().local_size)
    gpus = range(torch.cuda.device_count()) if is_spread else [device]
    # What torch has cached and does not use is free to this process.
    return sum(
        torch.cuda.mem_get_info(gpu)[0]
        + torch.cuda.memory_reserved(gpu)
        - torch.cuda.memory_allocated(gpu)
        for gpu in gpus
    )


def fits_in_memory(files: ModelFiles, device: torch.device, dtype: str, extra: float = 0) -> bool:
    """Return whether a model can be measured on a device, with `extra` more bytes beside it."""
    free = min(runtime().gather(lambda: free_bytes(device, bool(files.settings.device_map))))
    return needed_bytes(files, dtype) + extra <= free


def require_memory(
    files: ModelFiles,
    device: torch.device,
    dtype: str,
    may_advise: Collection[str],
    extra: float = 0,
) -> None:
    """Raise `InputError` if a model will not fit, and name the options with which it would.

    Args:
        files: The model, with its settings.
        device: Where it is to run.
        dtype: The precision that it is to be loaded in.
        may_advise: Those of "dtype" and "quantize" that the command would accept.
        extra: The bytes that the command needs beside the model, as for training.
    """
    is_offloaded = (
        files.settings.device_map == "auto"
    )  # Accelerate puts the rest in the CPU's memory
    if is_offloaded or fits_in_memory(files, device, dtype, extra):
        return
    fitting = [
        f"{options} ({format_bytes(needed_bytes(other, precision) + extra)})"
        for options, other, precision in _cheaper_ways(files, device, dtype, may_advise)
        if fits_in_memory(other, device, precision, extra)
    ]
    advice = f"Give {', or '.join(fitting[:2])}." if fitting else "Use a machine with more."
    free = free_bytes(device, bool(files.settings.device_map))
    raise InputError(
        f"{files.settings.name}: needs about {format_bytes(needed_bytes(files, dtype) + extra)} of "
        f"memory in {dtype}, and {format_bytes(free)} is free. {advice}"
    )


def format_bytes(count: float) -> str:
    """Format a size as "850 MB" or "6.8 GB"."""
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def _cheaper_ways(
    files: ModelFiles, device: torch.device, dtype: str, may_advise: Collection[str]
) -> Iterator[tuple[str, ModelFiles, str]]:
    """Yield options that save memory, the most exact first, with their settings and their dtype."""
    is_cuda = device.type == "cuda"
    if is_cuda and torch.cuda.device_count() > 1 and not files.settings.device_map:
        yield "--device-map balanced", files.with_settings(device_map="balanced"), dtype
    half = dtype
    if "dtype" in may_advise and BYTES_PER_WEIGHT[dtype] > 2:
        is_old_gpu = is_cuda and not torch.cuda.is_bf16_supported(including_emulation=False)
        half = "float16" if is_old_gpu else "bfloat16"
        yield f"--dtype {half}", files, half
    if "quantize" in may_advise and not (files.saved_quantisation or files.settings.quantize):
        in_half = f"--dtype {half} " if half != dtype else ""
        yield f"{in_half}--quantize 4bit", files.with_settings(quantize="4bit"), half
