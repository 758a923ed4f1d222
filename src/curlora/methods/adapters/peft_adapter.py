"""Any adapter that PEFT injects into the model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_module_weight

from curlora.engine.language_model import LanguageModel
from curlora.engine.learner import Adapter, seeded
from curlora.engine.tensors import Tensors, below
from curlora.identity import stream_seed


class PeftAdapter(Adapter, ABC):
    changes_model = True

    def __init__(self, model: LanguageModel, options: dict[str, Any], seed: int) -> None:
        super().__init__(model, options, seed)
        with seeded(stream_seed(seed, "adapter"), model.device):
            self.peft = PeftModel(model.network, self.config())

    @abstractmethod
    def config(self) -> PeftConfig: ...

    @property
    def layers(self) -> dict[str, Any]:
        modules = self.model.network.named_modules()
        return {name: module for name, module in modules if isinstance(module, BaseTunerLayer)}

    def state(self) -> Tensors:
        return {
            f"{name}/{key}": tensor
            for name in self.peft.peft_config
            for key, tensor in get_peft_model_state_dict(
                self.peft, adapter_name=name, save_embedding_layers=False
            ).items()
        }

    def load(self, state: Tensors) -> None:
        for name in self.peft.peft_config:
            set_peft_model_state_dict(self.peft, below(name, state), adapter_name=name)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        # PEFT's own context also resets `requires_grad`, under the feet of a pending backward.
        layers = [m for m in self.model.network.modules() if hasattr(m, "_disable_adapters")]
        before = [layer._disable_adapters for layer in layers]
        for layer in layers:
            vars(layer)["_disable_adapters"] = True
        try:
            yield
        finally:
            for layer, flag in zip(layers, before, strict=True):
                vars(layer)["_disable_adapters"] = flag

    @torch.no_grad()
    def update_size(self) -> float | None:
        update = weight = 0.0
        for layer in self.layers.values():
            try:
                delta = sum(layer.get_additive_delta(name) for name in self.peft.peft_config)
            except (NotImplementedError, ValueError):  # not a method that adds to the weight
                return None
            update += torch.as_tensor(delta).float().square().sum().item()
            weight += dequantize_module_weight(layer.get_base_layer()).float().square().sum().item()
        return math.sqrt(update / weight) if math.isfinite(update) and weight else None

    def remove(self) -> None:
        tuner: Any = self.peft.base_model
        tuner.unload()
        self.model.network.requires_grad_(False)
