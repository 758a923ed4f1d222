"""LoRA and CURLoRA, on the same layers and with the same meaning of alpha."""

import math
from abc import ABC
from typing import Any

import torch
from peft import LoraConfig, PeftConfig
from torch import nn
from transformers.pytorch_utils import Conv1D

from curlora.adapter import CURLoRAConfig
from curlora.adapter.config import outside_text_decoder
from curlora.checkpoints.peft_adapter import PeftAdapter
from curlora.errors import InputError
from curlora.experiment.methods.adapters.targets import (
    Targets,
    linear_targets,
    targeted_layers,
    with_default,
)
from curlora.model.tensors import Tensors
from curlora.store.migrations import adapted_layers


class LowRank(PeftAdapter, ABC):
    """Base class of LoRA and CURLoRA, which can adopt the target layers of a stored run."""

    supports_cuda_graphs = True

    def _inject(self, config: Any) -> None:
        """Inject the adapter, into the layers of the `layers` option if a stored run gave one."""
        # Runs of the first release adapted other layers of multimodal and hybrid models.
        layers = self.options.get("layers")
        if layers and layers != targeted_layers(config, self.model.network):
            config.target_modules, config.exclude_modules = set(layers), None
        super()._inject(config)

    def load(self, state: Tensors) -> None:
        """Load saved weights, first injecting the adapter again if they are for other layers."""
        saved = adapted_layers(state)
        if saved != adapted_layers(self.state()):
            self.remove()
            self.options = self.options | {"layers": saved}
            self._inject(self.config())
        super().load(state)


class LoRA(LowRank):
    """PEFT's LoRA, with the update scaled by `alpha` whatever the rank."""

    def config(self) -> PeftConfig:
        """Return the `LoraConfig` for this method, with `lora_alpha` set to alpha x rank."""
        rank = self.options["rank"]
        network = self.model.network
        return LoraConfig(
            r=rank,
            lora_alpha=self.options["alpha"] * rank,
            target_modules=_checked_targets(network, self.options),
            exclude_modules=outside_text_decoder(network),
            fan_in_fan_out=any(isinstance(m, Conv1D) for m in network.modules()),
        )

    @torch.no_grad()
    def _initialise(self, name: str) -> None:
        """Under `init: rank`, scale the named adapter's A matrices by sqrt(in_features / rank)."""
        if self.options["init"] == "rank":
            for layer in self.layers.values():
                layer.lora_A[name].weight.mul_(math.sqrt(layer.in_features / self.options["rank"]))


class CURLoRA(LowRank):
    """CURLoRA, which trains only U in the update C U R. C and R are sampled from the weight."""

    def config(self) -> PeftConfig:
        """Return the `CURLoRAConfig` for this method's options and the run's seed."""
        options = self.options
        return CURLoRAConfig(
            r=options["rank"],
            alpha=options["alpha"],
            target_modules=_checked_targets(self.model.network, options),
            exclude_modules=outside_text_decoder(self.model.network),
            seed=self.seed,
            sampling=options["sampling"],
            smoothing=options["smoothing"],
            replacement=options["replacement"],
        )


def _checked_targets(network: nn.Module, options: dict[str, Any]) -> Targets:
    """Return the method's `target_modules`, or raise `InputError` if the rank exceeds a width."""
    targets = with_default(options["target_modules"], network)
    require_rank_fits(options["rank"], linear_targets(targets, network), "rank")
    return targets


def require_rank_fits(rank: int, layers: dict[str, nn.Linear | Conv1D], key: str) -> None:
    """Raise `InputError`, which blames the setting `key`, if `rank` exceeds a layer's width."""
    for name, layer in layers.items():
        width = _narrower_side(layer)
        if rank > width:
            raise InputError(f"`{key}` is {rank}, above the width of {name} ({width}). Lower it.")


def _narrower_side(layer: nn.Linear | Conv1D) -> int:
    """Return the smaller of a linear layer's input and output widths."""
    is_conv = isinstance(layer, Conv1D)
    return int(min(layer.weight.shape if is_conv else (layer.in_features, layer.out_features)))  # type: ignore[type-var, arg-type]
