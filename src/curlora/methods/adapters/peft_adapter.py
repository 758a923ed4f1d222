"""Adapters that PEFT injects: their base class, and `adapter: peft` for any PEFT method."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_bnb_weight

from curlora.adapter.config import default_targets
from curlora.errors import InputError, suggest
from curlora.hashing import stream_seed
from curlora.model.language_model import LanguageModel
from curlora.model.learner import Adapter
from curlora.model.tensors import Tensors, seeded, strip_prefix

_NOT_PORTABLE = (
    "auto_mapping",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
    "runtime_config",
    "task_type",
)


_NEED_THEIR_OWN_LOOP = ("ADALORA", "XLORA", "POLY")
_INITIALISED_FROM_DATA = ("eva", "corda", "lora_ga")
_PROBE = [[5, 6, 7]]


def portable_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys of a PEFT configuration that only say where and how it was made."""
    return {key: value for key, value in settings.items() if key not in _NOT_PORTABLE}


class PeftAdapter(Adapter, ABC):
    """An adapter that PEFT injects into the network. A subclass supplies `config`."""

    def __init__(self, model: LanguageModel, options: dict[str, Any], seed: int) -> None:
        super().__init__(model, options, seed)
        with seeded(stream_seed(seed, "adapter"), model.device):
            self.peft = PeftModel(model.network, self.config())
        self._initialise("default")

    @abstractmethod
    def config(self) -> PeftConfig:
        """Build PEFT's configuration from `self.options`."""

    def _initialise(self, name: str) -> None:
        """Change PEFT's initialisation of the adapter with this name."""

    def add_adapter(self) -> None:
        """Freeze the existing adapters, and add a new one of the same kind to their sum."""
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
            self.add_adapter()
        shapes = {key: tensor.shape for key, tensor in self.state().items()}
        state = {k: v for k, v in state.items() if k in shapes or not self._is_base_weight(k, v)}
        for key in shapes.keys() | state.keys():
            if key not in state or state[key].shape != shapes.get(key):
                raise InputError(
                    f"the saved adapter does not fit this model, at {key.partition('/')[2]}. Use "
                    "the model that it was trained on."
                )
        for name in self.peft.peft_config:
            set_peft_model_state_dict(self.peft, strip_prefix(name, state), adapter_name=name)

    def _is_base_weight(self, key: str, tensor: torch.Tensor) -> bool:
        """Whether a saved tensor is a copy of a base weight, as PEFT saves for embeddings."""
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
        # PEFT's own context also resets `requires_grad`, which breaks a pending backward pass.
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
        """Add the update to the model's own weights, permanently."""
        tuner: Any = self.peft.base_model
        tuner.merge_and_unload(safe_merge=True)

    def remove(self) -> None:
        tuner: Any = self.peft.base_model
        tuner.unload()
        self.model.network.requires_grad_(False)


class GenericPeftAdapter(PeftAdapter):
    """Any of PEFT's weight adapters, given by its configuration."""

    alters_base_weights = True  # some do, as PiSSA does, and no setting says which

    def __init__(self, model: LanguageModel, options: dict[str, Any], seed: int) -> None:
        with model.eval_mode():
            base = model.hidden(_PROBE)
        try:
            super().__init__(model, options, seed)
            with model.eval_mode():
                model.hidden(_PROBE)
                with super().disabled():
                    keeps_base = torch.equal(model.hidden(_PROBE), base)
        except InputError:
            raise
        except Exception as error:  # each PEFT method raises its own kind of error
            reason = " ".join(str(error).split())[:300]
            raise InputError(
                f"this {options['config'].get('peft_type')} adapter does not fit "
                f"{type(model.network).__name__}. PEFT says: {reason}"
            ) from None
        trains_biases = options["config"].get("bias", "none") != "none"
        self.can_be_disabled = keeps_base and not trains_biases

    def config(self) -> PeftConfig:
        settings = dict(self.options["config"])
        kinds = {str(kind.value): config for kind, config in PEFT_TYPE_TO_CONFIG_MAPPING.items()}
        kind = str(settings.pop("peft_type", "")).upper()
        if kind not in kinds:
            raise InputError(f'`config.peft_type`: PEFT has no "{kind}". {suggest(kind, kinds)}')
        known = [field.name for field in fields(kinds[kind])]
        for key in settings.keys() - set(known):
            raise InputError(f"`config.{key}`: {kind} has no such setting. {suggest(key, known)}")
        if "target_modules" not in known or kind == "ADAPTION_PROMPT":
            raise InputError(f"{kind} does not adapt weights. Choose one that does, such as VERA.")
        if kind in _NEED_THEIR_OWN_LOOP or settings.get("init_lora_weights") in (
            _INITIALISED_FROM_DATA
        ):
            raise InputError(f"this {kind} needs a training loop of its own. Choose another.")
        if settings.get("task_type") not in (None, "CAUSAL_LM") or settings.get("inference_mode"):
            raise InputError("`config`: leave out `task_type` and `inference_mode`.")
        # IA3's own default includes the feed-forward layer, which is part of that method.
        has_targets = settings.get("target_modules") or settings.get("target_parameters")
        if not has_targets and kind not in ("IA3", "LN_TUNING", "TRAINABLE_TOKENS"):
            settings["target_modules"] = default_targets(self.model.network)
        settings["task_type"] = None
        return kinds[kind](**settings)


def _dense_weight(layer: Any) -> torch.Tensor:
    weight: torch.Tensor = layer.weight
    is_quantised = type(weight).__name__ in ("Params4bit", "Int8Params")
    return (
        dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
        if is_quantised
        else weight
    )
