"""Tell Transformers how to quantise or dequantise a model as it loads."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from transformers import (
    BitsAndBytesConfig,
)
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from curlora.data.model_files import ModelFiles
from curlora.errors import InputError


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if installed, before PEFT does and with the `kernels` package hidden.

    With `kernels` available, bitsandbytes would download and run code on some CPUs.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    hidden: Any = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if hidden:
            sys.modules["kernels"] = hidden


def quantization_arguments(files: ModelFiles, dtype: str, kept: list[str]) -> dict[str, Any]:
    """Return the `from_pretrained` arguments that quantise or dequantise a model, if any.

    Args:
        files: The model, with its `quantize` setting.
        dtype: The name of the dtype that 4-bit layers compute in.
        kept: The paths of modules to leave unquantised.
    """
    # These formats are trained dequantised. As they are, they have no backward pass, and a GPU
    # would fetch their kernels from the Hub and run them.
    if files.saved_quantisation == "mxfp4":
        return {"quantization_config": Mxfp4Config(dequantize=True)}
    if files.saved_quantisation == "fp8":
        return {"quantization_config": FineGrainedFP8Config(dequantize=True)}
    bits = files.settings.quantize
    if bits is None:
        return {}
    if find_spec("bitsandbytes") is None:
        raise InputError("Quantising needs bitsandbytes. Run `pip install bitsandbytes`.")
    config = BitsAndBytesConfig(
        load_in_8bit=bits == "8bit",
        load_in_4bit=bits != "8bit",
        llm_int8_skip_modules=kept or None,
        bnb_4bit_quant_type="fp4" if bits == "fp4" else "nf4",
        bnb_4bit_compute_dtype=getattr(torch, dtype),
    )
    return {"quantization_config": config}
