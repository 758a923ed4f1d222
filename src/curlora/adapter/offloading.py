"""Work with models that accelerate has partly offloaded to the CPU or to disk (`device_map`)."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from accelerate.hooks import remove_hook_from_module
from accelerate.utils import align_module_device, has_offloaded_params
from peft.tuners.tuners_utils import onload_layer
from torch import Tensor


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
