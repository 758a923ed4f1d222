"""LoRA and CURLoRA, on the same layers and with the same meaning of alpha."""

import math
from typing import Any

import torch
from peft import LoraConfig, PeftConfig
from peft.tuners.tuners_utils import _maybe_include_all_linear_layers, check_target_module_exists
from torch import nn
from transformers.pytorch_utils import Conv1D

from curlora.adapter import CURLoRAConfig
from curlora.adapter.config import default_targets
from curlora.errors import InputError, suggest
from curlora.methods.adapters.peft_adapter import PeftAdapter
from curlora.model.language_model import LanguageModel


class LoRA(PeftAdapter):
    supports_cuda_graphs = True

    def __init__(self, model: LanguageModel, options: dict[str, Any], seed: int) -> None:
        self._targets = _checked_targets(model.network, options)
        super().__init__(model, options, seed)

    def config(self) -> PeftConfig:
        rank = self.options["rank"]
        return LoraConfig(
            r=rank,
            lora_alpha=self.options["alpha"] * rank,
            target_modules=self._targets,
            fan_in_fan_out=any(isinstance(m, Conv1D) for m in self.model.network.modules()),
        )

    def _delta(self, layer: Any, name: str) -> Any:
        return layer.get_delta_weight(name)  # which its quantised layers have too

    @torch.no_grad()
    def _initialise(self, name: str) -> None:
        if self.options["init"] == "rank":
            for layer in self.layers.values():
                layer.lora_A[name].weight.mul_(math.sqrt(layer.in_features / self.options["rank"]))


class CURLoRA(PeftAdapter):
    supports_cuda_graphs = True

    def config(self) -> PeftConfig:
        options = self.options
        return CURLoRAConfig(
            r=options["rank"],
            alpha=options["alpha"],
            target_modules=_checked_targets(self.model.network, options),
            seed=self.seed,
            sampling=options["sampling"],
            smoothing=options["smoothing"],
            replacement=options["replacement"],
        )


def _checked_targets(network: nn.Module, options: dict[str, Any]) -> list[str] | str:
    """Return the target layers, after checking that each name matches and the rank fits."""
    targets: list[str] | str | None = options["target_modules"]
    if isinstance(targets, str) and targets.isidentifier():
        targets = [targets]
    targets = default_targets(network) if targets is None else targets
    modules = dict(network.named_modules())
    linear = {name: m for name, m in modules.items() if isinstance(m, nn.Linear | Conv1D)}
    endings = dict.fromkeys(name.rpartition(".")[2] for name in linear)
    for target in [[name] for name in targets] if isinstance(targets, list) else [targets]:
        config = _maybe_include_all_linear_layers(LoraConfig(target_modules=target), network)
        matches = [name for name in modules if check_target_module_exists(config, name)]
        if not matches or not linear.keys() >= set(matches):
            word = target if isinstance(target, str) else target[0]
            what = "matches layers that are not linear" if matches else "matches no layer"
            raise InputError(f'`target_modules`: "{word}" {what}. {suggest(word, endings)}')
        for name in matches:
            if options["rank"] > (width := _narrower_side(linear[name])):
                raise InputError(
                    f"`rank` is {options['rank']}, above the width of {name} ({width}). Lower it."
                )
    return targets


def _narrower_side(layer: nn.Linear | Conv1D) -> int:
    is_conv = isinstance(layer, Conv1D)
    return int(min(layer.weight.shape if is_conv else (layer.in_features, layer.out_features)))  # type: ignore[type-var, arg-type]
