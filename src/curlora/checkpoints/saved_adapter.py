"""Rebuild a trained PEFT adapter, so that it computes what it does in stock PEFT."""

import re
from typing import Any, TypeVar

import torch
from peft import PeftConfig, PeftModelForCausalLM
from torch import nn
from transformers import GenerationConfig

from curlora.adapter import CURLoRAConfig
from curlora.checkpoints.peft_adapter import PEFT_CONFIGS, GenericPeftAdapter, known_settings
from curlora.errors import InputError
from curlora.model.backbone import Backbone
from curlora.model.language_model import LanguageModel
from curlora.model.tensors import Tensors

# The prefix of the text decoder's weights, in each class of model.
_TEXT_ONLY = "model."
_MULTIMODAL = "model.language_model."
_OLD_MULTIMODAL = "language_model.model."  # before Transformers 4.52
_PEFT_PREFIX = "base_model.model."
_STARTS_THAT_KEEP_THE_BASE = (
    "none",
    "true",
    "false",
    "gaussian",
    "eva",
    "orthogonal",
    "mica",
    "nora",
)
_Value = TypeVar("_Value")


class SavedAdapter(GenericPeftAdapter):
    """A trained PEFT adapter, rebuilt from the `config` and `state` in its options.

    Any trainer may have saved it. It may replace the embeddings, have been trained on another class
    of the same model, or act through PEFT's own forward, as a soft prompt does.
    """

    def __init__(self, model: Backbone, options: dict[str, Any], seed: int) -> None:
        self._embeddings = _saved_embeddings(options["state"], model.network)
        super().__init__(model, options, seed)

    def config(self) -> PeftConfig:
        """Rebuild the saved PEFT config, without the settings that this PEFT does not know.

        If the adapter was trained on another class of the model, its target modules are translated
        to this model's paths.
        """
        saved = self.options["config"]
        network = self.model.network
        known = known_settings(saved["peft_type"])  # another version of PEFT may have saved it
        settings = {key: value for key, value in saved.items() if key in known}
        state = renamed_for(network, self.options["state"])
        if state.keys() != self.options["state"].keys():
            layers = {re.sub(r".*?/base_model\.model\.|\.weight$", "", key) for key in state}
            parents = {layer.rpartition(".")[0] for layer in layers}
            with_weight = (name for name, m in network.named_modules() if hasattr(m, "weight"))
            settings["target_modules"] = [name for name in with_weight if name in parents]
            settings |= dict.fromkeys({"layers_to_transform", "layers_pattern"} & settings.keys())
            for key in {"rank_pattern", "alpha_pattern"} & settings.keys():
                settings[key] = {
                    _from_layers_onwards(k): v for k, v in (settings[key] or {}).items()
                }
        config: PeftConfig = PEFT_CONFIGS[settings["peft_type"]](**settings)
        if isinstance(config, CURLoRAConfig):
            config.is_saved = True
        return config

    def _inject(self, config: PeftConfig) -> None:
        """Wrap the network with PEFT, first resizing the embeddings to the saved vocabulary.

        For a soft prompt or an activated LoRA, `self.model` is replaced by a model that calls
        PEFT's forward.
        """
        model, network = self.model, self.model.network
        new_sizes = {len(tensor) for tensor in self._embeddings.values()} - {model.vocabulary}
        for count in new_sizes:  # tokens were added, or spare rows removed
            network.resize_token_embeddings(count, mean_resizing=False)
            model.vocabulary = count
        self.replaces_embeddings = bool(new_sizes) or any(
            _differ(network.get_parameter(name), tensor)
            for name, tensor in self._embeddings.items()
        )
        if self.replaces_embeddings:
            for name in self._embeddings:
                weight = network.get_parameter(name)
                weight.data = weight.data.clone()  # drift may still read the base's output layer
        if not acts_in_forward(self.options["config"]):
            super()._inject(config)
            return
        if not isinstance(model, LanguageModel):
            raise InputError("a soft prompt or an activated LoRA cannot be put on an encoder.")
        config.task_type = "CAUSAL_LM"
        config.inference_mode = config.is_prompt_learning
        network.generation_config = GenerationConfig()  # `generate` cannot reach it through PEFT
        self.peft = PeftModelForCausalLM(network, config)
        wrapped: Any = self.peft.eval()
        self.model = LanguageModel(wrapped, model.tokenizer, model.max_length)
        self.peft.register_forward_pre_hook(self._require_room, with_kwargs=True)

    def load(self, state: Tensors) -> None:
        """Load the saved weights, then update `can_be_disabled` and `alters_base_weights`."""
        super().load(renamed_for(self.model.network, state))
        self._check_disabling()
        settings = self.options["config"]
        self.can_be_disabled &= not (self.replaces_embeddings or acts_in_forward(settings))
        wrapping = ("modules_to_save", "trainable_token_indices", "target_parameters")
        is_plain = settings["peft_type"] in ("LORA", "CURLORA") and self.can_be_disabled
        self.alters_base_weights = not is_plain or any(map(settings.get, wrapping))

    def _require_room(self, _: nn.Module, __: Any, arguments: dict[str, Any]) -> None:
        """Forward pre-hook: raise `InputError` if input and virtual tokens exceed the context."""
        added = self.options["config"].get("num_virtual_tokens")
        limit = self.model.max_length
        if added and limit and arguments["input_ids"].shape[1] + added > limit:
            raise InputError(
                f"its {added} virtual tokens leave room for {limit - added:,}. Lower `max_length` "
                "and the perplexity's `window` to that."
            )


def acts_in_forward(settings: dict[str, Any]) -> bool:
    """Return whether a PEFT config needs `PeftModel`'s forward pass to take effect.

    Soft prompts, adaption prompts and activated LoRA do.
    """
    return any(map(settings.get, ("num_virtual_tokens", "adapter_len", "alora_invocation_tokens")))


def changes_base(settings: dict[str, Any]) -> bool:
    """Return whether a PEFT config alters the base model's weights.

    That happens at initialisation, as in PiSSA, LoftQ or KaSA, or by training biases. PEFT keeps
    adding initialisations, so one that is not known here counts as altering them.
    """
    initialisation = str(settings.get("init_lora_weights")).lower()
    return (
        initialisation not in _STARTS_THAT_KEEP_THE_BASE
        or settings.get("kasa_config") is not None
        or settings.get("bias", "none") != "none"
    )


def renamed_for(network: nn.Module, state: dict[str, _Value]) -> dict[str, _Value]:
    """Return an adapter's weights, renamed to match the module paths of `network`.

    The text decoder has different paths in the text-only and multimodal classes of a model.

    Args:
        network: A text model, or a multimodal one.
        state: Weights under PEFT's names. If they are renamed, those for images or sound are left
            out.
    """
    paths = (f"{name}.".removeprefix(_PEFT_PREFIX) for name, _ in network.named_modules())
    network_prefix = _MULTIMODAL if _MULTIMODAL in paths else _TEXT_ONLY
    layouts = (
        p for p in (_MULTIMODAL, _OLD_MULTIMODAL) if any(_PEFT_PREFIX + p in key for key in state)
    )
    saved_prefix = next(layouts, _TEXT_ONLY)
    if saved_prefix == network_prefix:
        return state
    renamed = {}
    for key, tensor in state.items():
        if _PEFT_PREFIX + saved_prefix in key:
            renamed[key.replace(_PEFT_PREFIX + saved_prefix, _PEFT_PREFIX + network_prefix)] = (
                tensor
            )
        elif ".lm_head." in key:
            renamed[key.replace("language_model.", "")] = tensor
    return renamed


def _differ(weight: torch.Tensor, saved: torch.Tensor) -> bool:
    """Return whether a saved tensor differs from a weight, in the weight's dtype."""
    return not torch.equal(weight, saved.to(weight))


def _from_layers_onwards(pattern: str) -> str:
    """Return a module pattern from "layers." onwards, so that it matches in any model class."""
    return re.sub(r".*?(?=layers\\?\.)", "", pattern, count=1)


def _saved_embeddings(state: Tensors, network: Any) -> Tensors:
    """Return the input and output embeddings saved with an adapter, by parameter name."""
    layers = (network.get_input_embeddings(), network.get_output_embeddings())
    names = [f"{name}.weight" for name, module in network.named_modules() if module in layers]
    plain = {
        re.sub(r"\.(base_layer|token_adapter)", "", key).partition(_PEFT_PREFIX)[2]: tensor
        for key, tensor in renamed_for(network, state).items()
    }
    return {name: plain[name] for name in names if name in plain}
