"""CorDA (Yang et al., 2024): a LoRA that starts as a part of the weight, which data picks out."""

from dataclasses import replace
from random import Random
from typing import Any

import torch
from peft import LoraConfig, PeftConfig
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from torch import Tensor

from curlora.checkpoints.peft_adapter import GenericPeftAdapter
from curlora.errors import InputError
from curlora.experiment.methods.adapters.low_rank import require_rank_fits
from curlora.experiment.methods.adapters.targets import linear_targets, targeted_layers
from curlora.model.backbone import Backbone
from curlora.runtime import runtime
from curlora.training.pool import general_prompts

_CALIBRATION_ROWS = 256
# With these, the frozen LoRA would not cancel the trained one's start.
_UNSUPPORTED = ("use_dora", "lora_dropout", "lora_bias", "modules_to_save", "target_parameters")


class CorDA(GenericPeftAdapter):
    """PEFT's CorDA, on a base model that stays as it is.

    PEFT subtracts the LoRA's first value from the weight, so its adapter fits only that altered
    model. Here a second, frozen LoRA subtracts it, which gives the same sum. The two are saved and
    exported as one plain LoRA of twice the rank.

    The option `rows` holds the token ids of the first stage's training rows. If there are none, as
    in a dry run or before stored weights are loaded, the LoRAs keep PEFT's ordinary start.
    """

    def __init__(self, model: Backbone, options: dict[str, Any], seed: int) -> None:
        settings = dict(options["config"])
        self._mode = _mode(settings.pop("corda_config", None) or {})
        for key in filter(settings.get, _UNSUPPORTED):
            raise InputError(f"`config.{key}` cannot be combined with CorDA here. Remove it.")
        if getattr(model.network, "is_quantized", False):
            raise InputError("CorDA cannot decompose quantised weights. Remove `model.quantize`.")
        plain = settings | {"init_lora_weights": True}
        super().__init__(model, options | {"config": plain}, seed)

    def _inject(self, config: PeftConfig) -> None:
        """Decompose the target layers, then add the frozen LoRA and the one that trains."""
        assert isinstance(config, LoraConfig)
        targets: Any = config.target_modules
        names = targets if isinstance(targets, str) else sorted(targets)
        named = linear_targets(names, self.model.network)
        adapted = targeted_layers(config, self.model.network)  # fewer, under `exclude_modules`
        layers = {path: layer for path, layer in named.items() if path in adapted}
        require_rank_fits(config.r, layers, "config.r")
        parts = runtime().once(lambda: self._decompose(config, layers))
        super()._inject(config)
        self.add_adapter()
        with torch.no_grad():
            for path, (u, values, v) in parts.items():
                layer = self.layers[path]
                for name, sign in zip(self.peft.peft_config, (-1, 1), strict=True):
                    root = (values / layer.scaling[name]).sqrt()
                    layer.lora_A[name].weight.copy_((v * root).T)
                    layer.lora_B[name].weight.copy_(sign * u * root)

    def _decompose(self, config: LoraConfig, layers: dict[str, Any]) -> dict[str, list[Tensor]]:
        """Have PEFT pick out the part U S V^T of each layer's weight, and return U, S and V."""
        model = self.model
        rows = self.options["rows"]
        if not rows:
            return {}
        if self._mode == "kpm":
            texts = [prompt.texts[0] for prompt in general_prompts(is_chat=False)]
            rows = model.tokenizer(texts)["input_ids"]
        sample = Random(self.seed).sample(rows, min(len(rows), _CALIBRATION_ROWS))

        def read_rows() -> None:
            with model.eval_mode():
                for row in sample:  # one at a time, as PEFT's hook needs
                    model.features([row])

        wanted = replace(
            config,
            target_modules=list(layers),
            layers_to_transform=None,
            layers_pattern=None,
            init_lora_weights="corda",
            corda_config=CordaConfig(corda_method=self._mode),
        )
        preprocess_corda(model.network, wanted, read_rows)
        eigens = {path: vars(layer).pop("eigens") for path, layer in layers.items()}
        return {path: [e.U_WC.cpu(), e.S_WC.cpu(), e.V_WC.cpu()] for path, e in eigens.items()}


def _mode(settings: Any) -> Any:
    """Return the `corda_method` in a `corda_config`, or raise `InputError` for anything else."""
    if settings not in ({}, {"corda_method": "ipm"}, {"corda_method": "kpm"}):
        raise InputError(
            "`config.corda_config`: give `{corda_method: kpm}` to keep general knowledge, or "
            "`{corda_method: ipm}` to favour the first task. It takes no other setting here."
        )
    return settings.get("corda_method", "ipm")
