"""Find the linear layers that a method's `target_modules` name."""

from copy import copy
from typing import Any

from peft import LoraConfig
from peft.tuners.tuners_utils import _maybe_include_all_linear_layers, check_target_module_exists
from torch import nn
from transformers.pytorch_utils import Conv1D

from curlora.adapter.config import default_targets, outside_text_decoder
from curlora.errors import InputError, suggest

Targets = list[str] | str


def targeted_layers(config: Any, network: nn.Module) -> set[str]:
    """Return the paths of the network's modules that a PEFT config targets."""
    config = _maybe_include_all_linear_layers(copy(config), network)
    return {name for name, _ in network.named_modules() if check_target_module_exists(config, name)}


def with_default(targets: Targets | None, network: nn.Module) -> Targets:
    """Return `target_modules` as PEFT takes them: by default the query, key and value layers."""
    if targets is None:
        return default_targets(network)
    return [targets] if isinstance(targets, str) and targets.isidentifier() else targets


def linear_targets(targets: Targets, network: nn.Module) -> dict[str, nn.Linear | Conv1D]:
    """Return the layers that `targets` name, by path and in the network's order.

    Raises `InputError` if a name matches no layer, or one that is not linear.
    """
    linear = {name: m for name, m in network.named_modules() if isinstance(m, nn.Linear | Conv1D)}
    endings = dict.fromkeys(name.rpartition(".")[2] for name in linear)
    # Each name is tried alone, so that the error can say which one is wrong.
    singles: list[Targets] = (
        [[name] for name in targets] if isinstance(targets, list) else [targets]
    )
    found: set[str] = set()
    for target in singles:
        alone = LoraConfig(target_modules=target, exclude_modules=outside_text_decoder(network))
        matches = targeted_layers(alone, network)
        if not matches or not linear.keys() >= matches:
            word = target if isinstance(target, str) else target[0]
            what = "matches layers that are not linear" if matches else "matches no layer"
            raise InputError(f'`target_modules`: "{word}" {what}. {suggest(word, endings)}')
        found |= matches
    return {name: layer for name, layer in linear.items() if name in found}
