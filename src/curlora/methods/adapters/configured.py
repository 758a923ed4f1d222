"""Any of PEFT's weight adapters, given by its configuration."""

from dataclasses import fields
from typing import Any

import torch
from peft import PeftConfig
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING

from curlora.adapter.targets import default_targets
from curlora.engine.language_model import LanguageModel
from curlora.errors import InputError, suggest
from curlora.methods.adapters.peft_adapter import PeftAdapter

_NEED_THEIR_OWN_LOOP = ("ADALORA", "XLORA", "POLY")
_INITIALISED_FROM_DATA = ("eva", "corda", "lora_ga")
_PROBE = [[5, 6, 7]]


class Configured(PeftAdapter):
    alters_base_weights = True  # some do, as PiSSA does, and no setting says which

    def __init__(self, model: LanguageModel, options: dict[str, Any], seed: int) -> None:
        with model.scoring():
            base = model.hidden(_PROBE)
        try:
            super().__init__(model, options, seed)
            with model.scoring():
                model.hidden(_PROBE)
                with super().disabled():
                    keeps_base = torch.equal(model.hidden(_PROBE), base)
        except InputError:
            raise
        except Exception as error:  # each method has its own ways of saying so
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
