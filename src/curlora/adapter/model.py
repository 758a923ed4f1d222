"""The PEFT tuner: puts CURLoRA layers into a model, and merges or removes them."""

from typing import Any

from peft.tuners.tuners_utils import BaseTuner
from torch import nn

from curlora.adapter.layer import CURLoRALinear
from curlora.adapter.targets import default_targets


class CURLoRAModel(BaseTuner):
    prefix = "curlora_"
    tuner_layer_cls = CURLoRALinear

    def _prepare_adapter_config(self, peft_config: Any, model_config: dict[str, Any]) -> Any:
        if peft_config.target_modules is None:
            peft_config.target_modules = set(default_targets(self.model))
        return peft_config

    def _create_and_replace(
        self,
        peft_config: Any,
        adapter_name: str,
        target: nn.Module,
        target_name: str,
        parent: nn.Module,
        current_key: str,
        parameter_name: str | None = None,
    ) -> None:
        layer = target if isinstance(target, CURLoRALinear) else CURLoRALinear(target, current_key)
        layer.add_adapter(adapter_name, layer.draw_factors(peft_config), peft_config.alpha)
        setattr(parent, target_name, layer)
