"""Adapters that PEFT injects: their base class, and `adapter: peft` for any PEFT method."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import fields
from itertools import chain
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_bnb_weight
from transformers.pytorch_utils import Conv1D

from curlora.adapter.config import default_targets, outside_text_decoder
from curlora.adapter.layer import CURLoRALinear
from curlora.errors import InputError, suggest
from curlora.hashing import stream_seed
from curlora.model.backbone import Backbone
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


PEFT_CONFIGS: dict[str, Any] = {kind.value: c for kind, c in PEFT_TYPE_TO_CONFIG_MAPPING.items()}
_NEED_CUSTOM_TRAINING_LOOP = ("ADALORA", "XLORA", "POLY")
_INITIALISED_FROM_DATA = ("eva", "lora_ga", "astra")


def portable_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a PEFT config without the keys that only record where and how it was made."""
    return {key: value for key, value in settings.items() if key not in _NOT_PORTABLE}


def refuse_untrainable(kind: str) -> None:
    """Raise `InputError` if this `peft_type` cannot be trained here."""
    if kind == "ADAPTION_PROMPT" or "target_modules" not in known_settings(kind):
        raise InputError(f"{kind} does not adapt weights. Choose one that does, such as VERA.")
    if kind in _NEED_CUSTOM_TRAINING_LOOP:
        raise InputError(f"this {kind} needs a training loop of its own. Choose another.")


def known_settings(kind: str) -> list[str]:
    """Return the names of the config fields that the installed PEFT has for this `peft_type`."""
    return [field.name for field in fields(PEFT_CONFIGS[kind])]


def load_exactly(peft: PeftModel, weights: Tensors, name: str = "default") -> None:
    """Load weights into a PEFT adapter strictly, raising `InputError` on any mismatch.

    PEFT itself only warns about missing and unexpected weights.

    Args:
        peft: A model with an adapter of the right kind, whose weights need gradients.
        weights: The tensors, under the names that PEFT saves.
        name: The adapter's name in `peft`.
    """
    mismatch = _load_and_find_mismatch(peft, weights, name)
    if not mismatch:
        return
    cause = "Use the model that it was trained on."
    resave = "Save it with `save_pretrained`, from a model that has one PEFT wrapper."
    if not all(key.startswith("base_model.") for key in weights):
        cause = f"Its names lack the `base_model.model.` that PEFT begins them with. {resave}"
    elif any(key.count("base_model.model.") > 1 for key in weights):
        cause = f"Its names have `base_model.model.` twice, so it was wrapped twice. {resave}"
    elif any(".default." in key for key in weights):
        cause = f"Its names have the adapter's own name, as those of a state dict do. {resave}"
    raise InputError(f"the saved adapter does not fit this model, at {mismatch}. {cause}")


def _load_and_find_mismatch(peft: PeftModel, weights: Tensors, name: str) -> str | None:
    """Load `weights` into the adapter `name`, and return the first key that does not fit.

    Such a key has the wrong shape, is unexpected, or is a trainable weight left without a value.
    Returns None if everything fits.
    """
    try:
        result: Any = set_peft_model_state_dict(peft, weights, adapter_name=name)
    except (RuntimeError, KeyError) as error:
        return re.sub(r"(?s).*?size mismatch for ([^:]+):.*", r"\1", str(error))
    if peft.peft_config[name].is_prompt_learning:
        return None
    model_state = peft.state_dict(keep_vars=True)
    missing = set(result.missing_keys)
    loaded = {
        id(tensor) for key, tensor in model_state.items() if key not in missing
    }  # some are shared
    needed = (k for k, v in model_state.items() if name in k.split(".") and v.requires_grad)
    unset = (key for key in needed if id(model_state[key]) not in loaded)
    # With resized embeddings, PEFT saves spare copies of a module that is trained in full.
    spare = ("modules_to_save.weight", "original_module.weight")
    unused = (key for key in result.unexpected_keys if not key.endswith(spare))
    return next(chain(unused, unset), None)


@contextmanager
def adapters_disabled(network: torch.nn.Module) -> Iterator[None]:
    """Turn off every PEFT adapter layer of `network` inside the context."""
    # PEFT's own context also resets `requires_grad`, which breaks a pending backward pass.
    layers = [m for m in network.modules() if hasattr(m, "_disable_adapters")]
    before = [layer._disable_adapters for layer in layers]
    for layer in layers:
        vars(layer)["_disable_adapters"] = True
    try:
        yield
    finally:
        for layer, flag in zip(layers, before, strict=True):
            vars(layer)["_disable_adapters"] = flag


class PeftAdapter(Adapter, ABC):
    """An adapter that PEFT injects into the network. A subclass supplies `config`."""

    replaces_embeddings = False
    """Whether the model's embeddings are part of what is saved."""

    def __init__(self, model: Backbone, options: dict[str, Any], seed: int) -> None:
        super().__init__(model, options, seed)
        self._inject(self.config())

    def _inject(self, config: PeftConfig) -> None:
        """Wrap the network in a `PeftModel` with this config, initialised from the run's seed."""
        with seeded(stream_seed(self.seed, "adapter"), self.model.device):
            self.peft = PeftModel(self.model.network, config)
        self._initialise("default")

    @abstractmethod
    def config(self) -> PeftConfig:
        """Build PEFT's configuration from `self.options`."""

    def _initialise(self, name: str) -> None:
        """Hook for subclasses to change PEFT's initial weights of the adapter called `name`."""

    def add_adapter(self) -> None:
        """Freeze the existing adapters, and add a trainable one with the same config.

        All the adapters stay active, so their updates are summed.
        """
        tuner: Any = self.peft.base_model
        older = list(self.peft.peft_config)
        name = f"added{len(older)}"
        with seeded(stream_seed(self.seed, "adapter", name), self.model.device):
            self.peft.add_adapter(name, deepcopy(self.peft.peft_config["default"]))
        self._initialise(name)
        tuner.set_adapter([*older, name])
        tuner.set_requires_grad(older, requires_grad=False)

    def peft_config(self) -> dict[str, Any]:
        """Return the adapter's PEFT config as JSON values, without the keys about its origin."""
        settings = self.peft.peft_config["default"].to_dict()
        return portable_config(json.loads(json.dumps(settings, default=sorted)))

    @property
    def layers(self) -> dict[str, Any]:
        """The layers that PEFT has wrapped with an adapter, by module path."""
        modules = self.model.network.named_modules()
        return {name: module for name, module in modules if isinstance(module, BaseTunerLayer)}

    def state(self) -> Tensors:
        """Return the weights of all PEFT adapters, keyed "ADAPTER_NAME/PEFT_KEY"."""
        return {
            f"{name}/{key}": tensor
            for name in self.peft.peft_config
            for key, tensor in get_peft_model_state_dict(
                self.peft, adapter_name=name, save_embedding_layers=self.replaces_embeddings
            ).items()
        }

    def load(self, state: Tensors) -> None:
        """Load weights as `state()` returns them, first adding any adapters that are missing."""
        while len(self.peft.peft_config) < len({key.partition("/")[0] for key in state}):
            self.add_adapter()
        for name in self.peft.peft_config:
            load_exactly(self.peft, strip_prefix(name, state), name)

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Turn the adapter layers off inside the context."""
        with adapters_disabled(self.model.network):
            yield

    @torch.no_grad()
    def update_size(self) -> float | None:
        """Return |delta W| / |W| over the adapted layers, in the Frobenius norm.

        Returns None if the method does not add to the weights, or the ratio is not finite.
        """
        update = weight = 0.0
        for layer in self.layers.values():
            try:
                delta = sum(self._delta(layer, name) for name in self.peft.peft_config)
            except (NotImplementedError, ValueError):  # not a method that adds to the weight
                return None
            update += torch.as_tensor(delta).float().square().sum().item()
            weight += dense_weight(layer.get_base_layer()).float().square().sum().item()
        return math.sqrt(update / weight) if math.isfinite(update) and weight else None

    def _delta(self, layer: Any, name: str) -> Any:
        """Return the update, delta W, that the adapter `name` adds to a layer's weight."""
        is_lora = isinstance(layer, LoraLayer) and name not in layer.lora_variant
        if is_lora or isinstance(layer, CURLoRALinear):
            return layer.get_delta_weight(name)  # which their quantised layers have too
        if not hasattr(layer, "get_additive_delta"):  # before PEFT 0.22
            raise NotImplementedError
        return layer.get_additive_delta(name)

    def merge(self) -> None:
        """Add the update to the model's own weights, permanently."""
        tuner: Any = self.peft.base_model
        tuner.merge_and_unload(safe_merge=True)

    def remove(self) -> None:
        """Remove the adapter layers without merging them, and freeze the base model again."""
        tuner: Any = self.peft.base_model
        tuner.unload()
        self.model.network.requires_grad_(False)


class GenericPeftAdapter(PeftAdapter):
    """Any of PEFT's weight adapters, given by its configuration."""

    alters_base_weights = True  # some do, as PiSSA does, and no setting says which

    def __init__(self, model: Backbone, options: dict[str, Any], seed: int) -> None:
        self._base_output = self._probe(model)
        try:
            super().__init__(model, options, seed)
            self._probe(self.model)
            self._check_disabling()
        except InputError:
            raise
        except Exception as error:  # each PEFT method raises its own kind of error
            reason = " ".join(str(error).split())[:300]
            raise InputError(
                f"this {options['config'].get('peft_type')} adapter does not fit "
                f"{type(model.network).__name__}. PEFT says: {reason}"
            ) from None

    def _check_disabling(self) -> None:
        """Set `can_be_disabled` by testing that disabling reproduces the base model's output.

        An adapter that trains biases never counts as one that can be disabled.
        """
        with self.disabled():
            keeps_base = torch.equal(self._probe(self.model), self._base_output)
        self.can_be_disabled = keeps_base and self.options["config"].get("bias", "none") == "none"

    @staticmethod
    def _probe(model: Backbone) -> torch.Tensor:
        """Return the model's features for a fixed three-token input, in eval mode."""
        with model.eval_mode():
            return model.features([[5, 6, 7]])

    def config(self) -> PeftConfig:
        """Build a PEFT config from the user's `config` block, with default target modules.

        Raises `InputError` for an unknown type or setting, or a method that cannot be trained here.
        """
        settings = dict(self.options["config"])
        network = self.model.network
        kind = str(settings.pop("peft_type", "")).upper()
        if kind not in PEFT_CONFIGS:
            remedy = suggest(kind, PEFT_CONFIGS)
            raise InputError(f'`config.peft_type`: PEFT has no "{kind}". {remedy}')
        known = known_settings(kind)
        unknown = settings.keys() - set(known)
        if unknown:
            key = next(iter(unknown))
            raise InputError(f"`config.{key}`: {kind} has no such setting. {suggest(key, known)}")
        refuse_untrainable(kind)
        if settings.get("init_lora_weights") in _INITIALISED_FROM_DATA:
            raise InputError(f"this {kind} needs a training loop of its own. Choose another.")
        if settings.get("task_type") not in (None, "CAUSAL_LM") or settings.get("inference_mode"):
            raise InputError("`config`: leave out `task_type` and `inference_mode`.")
        # IA3's own default includes the feed-forward layer, which is part of that method.
        has_targets = settings.get("target_modules") or settings.get("target_parameters")
        if not has_targets and kind not in ("IA3", "LN_TUNING", "TRAINABLE_TOKENS"):
            settings["target_modules"] = default_targets(network)
        if "exclude_modules" in known and not settings.get("exclude_modules"):
            settings["exclude_modules"] = outside_text_decoder(network)
        if kind == "OSF" and any(isinstance(layer, Conv1D) for layer in network.modules()):
            raise InputError(
                f"OSF adapts only `nn.Linear` layers, and {type(network).__name__} has `Conv1D` "
                "ones. Choose another model, such as one of Llama's kind."
            )
        config: PeftConfig = PEFT_CONFIGS[kind](**settings | {"task_type": None})
        return config


def dense_weight(layer: Any) -> torch.Tensor:
    """Return a layer's weight matrix, dequantised if bitsandbytes has quantised it."""
    weight: torch.Tensor = layer.weight
    is_quantised = type(weight).__name__ in ("Params4bit", "Int8Params")
    if not is_quantised:
        return weight
    dense: torch.Tensor = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
    return dense
