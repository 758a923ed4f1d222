"""Which stored weights can be sampled: plain ones, and bitsandbytes' 4-bit and 8-bit kinds."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from accelerate.hooks import remove_hook_from_module
from accelerate.utils import align_module_device, has_offloaded_params
from peft.tuners.tuners_utils import onload_layer
from torch import Tensor, nn


def check_readable(weight: Tensor, layer_name: str) -> None:
    # Other quantisers subclass `nn.Linear` too, and their codes must not be taken for weights.
    is_plain = type(weight.data) is Tensor and weight.is_floating_point() and weight.itemsize > 1
    if not is_plain and type(weight).__name__ not in ("Params4bit", "Int8Params"):
        raise ValueError(
            f"{layer_name} holds its weight as {type(weight).__name__} of {weight.dtype}, which "
            "CURLoRA cannot sample. Load the model unquantised, or quantised with bitsandbytes."
        )
    if getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False):
        raise ValueError(
            f"{layer_name}: bitsandbytes has repacked this weight for inference on the CPU, and it "
            "can no longer be read. Load the model again, and add the adapter before running it."
        )


def prevent_repacking(model: nn.Module) -> None:
    """On CPUs with AVX512-BF16, bitsandbytes repacks 4-bit weights at the first evaluation.

    After that they dequantise to the wrong values, and take a path that is meant for inference.
    """
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def readable_weight(layer: Any) -> AbstractContextManager[None]:
    """Fetch an adapted layer's base weight for a while, unless it is at hand already."""
    return align_module_device(layer.base_layer) if layer.weight.is_meta else nullcontext()


def writable_weight(layer: Any) -> AbstractContextManager[None]:
    """As `readable_weight`, and a change to the weight is kept."""
    return onload_layer(layer) if layer.weight.is_meta else nullcontext()


def bring_back(factors: Any) -> None:
    """Undo the offloading of a dict of factors, for good.

    Accelerate fetches a module's tensors when the module is called, which a dict never is.
    """
    if not has_offloaded_params(factors):
        return
    hook = factors._hf_hook
    hook.weights_map = {
        name: _offloaded_value(hook.weights_map, name) if factor.is_meta else factor
        for name, factor in factors.items()
    }
    remove_hook_from_module(factors)
    factors.to(hook.execution_device)


def _offloaded_value(weights_map: Any, adapter_name: str) -> Tensor:
    try:
        value: Tensor = weights_map[adapter_name]
    except KeyError:
        # On disk, PEFT files "layer.curlora_U.default" as "layer.default.curlora_U".
        store: Mapping[str, Tensor] = weights_map.dataset
        layer, _, factor = weights_map.prefix.removesuffix(".").rpartition(".")
        value = store[f"{layer}.{adapter_name}.{factor}"]
    return value
