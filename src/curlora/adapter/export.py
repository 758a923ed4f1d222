"""Write a CURLoRA adapter as a plain LoRA adapter that computes the same function."""

import os
from pathlib import Path

from peft import LoraConfig, PeftConfig, PeftModel, PeftType, get_peft_model_state_dict
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import Tensor

from curlora.adapter.config import CURLoRAConfig
from curlora.adapter.layer import layers_with_adapter

_SETTINGS_SHARED_WITH_LORA = (
    *("r", "task_type", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices"),
)


def export_lora(
    peft_model: PeftModel, folder: str | os.PathLike[str], adapter_name: str = "default"
) -> None:
    """Save a CURLoRA adapter and any trained head as LoRA, which PEFT loads without this package.

    With A = R (r, in_features), B = alpha C U (out_features, r) and `lora_alpha` = r, LoRA's
    update (lora_alpha / r) B A equals alpha C U R.

    Args:
        peft_model: A model with a CURLoRA adapter, merged or not.
        folder: Where to write, created if missing. A LoRA adapter already there is overwritten;
            any other kind of adapter raises ValueError.
        adapter_name: The adapter to export.
    """
    layers = layers_with_adapter(peft_model, adapter_name)
    config = peft_model.peft_config[adapter_name]
    assert isinstance(config, CURLoRAConfig)
    folder = Path(folder)
    _refuse_to_overwrite_non_lora(folder)

    saved = get_peft_model_state_dict(peft_model, adapter_name=adapter_name)
    weights = _to_lora_weights(saved, config.alpha)
    lora_config = LoraConfig(
        **{setting: getattr(config, setting) for setting in _SETTINGS_SHARED_WITH_LORA},
        lora_alpha=config.r,
        fan_in_fan_out=any(layer.is_transposed for layer in layers),
        inference_mode=True,
    )
    if config.task_type is None:  # without a task, `AutoPeftModel` needs the base class
        base_class = type(peft_model.get_base_model())
        lora_config.auto_mapping = {
            "base_model_class": base_class.__name__,
            "parent_library": base_class.__module__,
        }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / SAFETENSORS_WEIGHTS_NAME, metadata={"format": "pt"})
    lora_config.save_pretrained(str(folder))


def _to_lora_weights(saved: dict[str, Tensor], alpha: float) -> dict[str, Tensor]:
    """Replace each layer's C, U and R with LoRA's A and B, and keep all other tensors."""
    # Clone, because safetensors refuses tensors that share memory, such as tied embeddings.
    weights = {key: tensor.cpu().contiguous().clone() for key, tensor in saved.items()}
    for layer in [key.removesuffix(".curlora_U") for key in saved if key.endswith(".curlora_U")]:
        C, U, R = (weights.pop(f"{layer}.curlora_{factor}") for factor in "CUR")
        weights[f"{layer}.lora_A.weight"] = R
        weights[f"{layer}.lora_B.weight"] = (alpha * C.double() @ U.double()).to(C.dtype)
    return weights


def _refuse_to_overwrite_non_lora(folder: Path) -> None:
    if not (folder / CONFIG_NAME).exists():
        return
    kind = PeftConfig.from_json_file(str(folder / CONFIG_NAME)).get("peft_type")
    if kind != PeftType.LORA:
        raise ValueError(
            f"{folder} holds a {kind} adapter, which the export would replace. "
            "Choose another folder."
        )
