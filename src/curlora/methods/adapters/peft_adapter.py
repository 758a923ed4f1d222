"""Any adapter that PEFT injects into the model."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_bnb_weight

from curlora.engine.language_model import LanguageModel
from curlora.engine.learner import Adapter, seeded
from curlora.engine.tensors import Tensors, below
from curlora.errors import InputError
from curlora.identity import stream_seed

_CIRCUMSTANCES = (
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
    "runtime_config",
    "task_type",
)


def portable_config(settings: dict[str, Any]) -> dict[str, Any]:
    """A PEFT configuration without what it says about where and how it was made."""
    return {key: value for key, value in settings.items() if key not in _CIRCUMSTANCES}


def _dense_weight(layer: Any) -> torch.Tensor:
    weight: torch.Tensor = layer.weight
    is_quantised = type(weight).__name__ in ("Params4bit", "Int8Params")
    return (
        dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
        if is_quantised
        else weight
    )


class PeftAdapter(Adapter, ABC):
    changes_model = True

    def __init__(self, model: LanguageModel, options: dict[str, Any], seed: int) -> None:
        super().__init__(model, options, seed)
        with seeded(stream_seed(seed, "adapter"), model.device):
            self.peft = PeftModel(model.network, self.config())
        self._initialise("default")

    @abstractmethod
    def config(self) -> PeftConfig: ...

    def _initialise(self, name: str) -> None:
        """Change PEFT's initialisation of the adapter with this name."""

    def grow(self) -> None:
        """Freeze what is there, and add a new adapter of the same kind to it."""
        tuner: Any = self.peft.base_model
        older = list(self.peft.peft_config)
        name = f"added{len(older)}"
        with seeded(stream_seed(self.seed, "adapter", name), self.model.device):
            self.peft.add_adapter(name, self.config())
        self._initialise(name)
        tuner.set_adapter([*older, name])
        tuner.set_requires_grad(older, requires_grad=False)

    def peft_config(self) -> dict[str, Any]:
        settings = self.peft.peft_config["default"].to_dict()
        return portable_config(json.loads(json.dumps(settings, default=sorted)))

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
        while len(self.peft.peft_config) < len({key.partition("/")[0] for key in state}):
            self.grow()
        shapes = {key: tensor.shape for key, tensor in self.state().items()}
        state = {k: v for k, v in state.items() if k in shapes or not self._is_base_weight(k, v)}
        for key in shapes.keys() | state.keys():
            if key not in state or state[key].shape != shapes.get(key):
                raise InputError(
                    f"the saved adapter does not fit this model, at {key.partition('/')[2]}. Use "
                    "the model that it was trained on."
                )
        for name in self.peft.peft_config:
            set_peft_model_state_dict(self.peft, below(name, state), adapter_name=name)

    def _is_base_weight(self, key: str, tensor: torch.Tensor) -> bool:
        """PEFT saves copies of the embeddings with an adapter that targets one of them."""
        own = self.peft.state_dict().get(key.partition("/")[2])
        if own is None:
            return False
        if own.shape != tensor.shape or not torch.allclose(own, tensor.to(own), rtol=0.01):
            raise InputError(
                f"the saved adapter also replaces {key.partition('/')[2]}. Merge it into its "
                "model, and give that."
            )
        return True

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
                delta = sum(self._delta(layer, name) for name in self.peft.peft_config)
            except (NotImplementedError, ValueError):  # not a method that adds to the weight
                return None
            update += torch.as_tensor(delta).float().square().sum().item()
            weight += _dense_weight(layer.get_base_layer()).float().square().sum().item()
        return math.sqrt(update / weight) if math.isfinite(update) and weight else None

    def _delta(self, layer: Any, name: str) -> Any:
        return layer.get_additive_delta(name)

    def merge(self) -> None:
        """Add the update to the model's own weights, for good."""
        tuner: Any = self.peft.base_model
        tuner.merge_and_unload(safe_merge=True)

    def remove(self) -> None:
        tuner: Any = self.peft.base_model
        tuner.unload()
        self.model.network.requires_grad_(False)
