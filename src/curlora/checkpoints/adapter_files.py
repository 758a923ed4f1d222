"""Read a saved adapter's tensors and settings, and refuse those that would be misread."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from curlora.checkpoints.peft_adapter import PEFT_CONFIGS, known_settings, portable_config
from curlora.data.json_settings import wrong_type_error
from curlora.data.saved_weights import (
    ADAPTER_CONFIG,
    adapter_file,
    tensors_problem,
    weights_problem,
)
from curlora.errors import InputError
from curlora.model.tensors import Tensors, is_out_of_memory
from curlora.names import format_names

_TRAINING_ONLY_PREFIXES = ("unsloth_", "nvfp4_merge_aware", "lorap_", "lora_dtype")
"""Prefixes of the training-only config keys that Unsloth, Axolotl and ms-swift add."""
_STARTS_THAT_CANNOT_BE_REPEATED = ("corda", "astra", "lora_ga")
"""Values of `init_lora_weights` that change the base model by data which is not saved."""
_SCALAR_ANNOTATION = re.compile(
    r"(?:<class '|(?:typing\.)?Optional\[)?(bool|int|float)(?:'>|\]| \| None)?"
)


def read_adapter_weights(path: Path) -> tuple[Path, Tensors]:
    """Load a saved adapter's tensors on the CPU, and return the weights file and the tensors.

    Raises `InputError` if the file is missing or damaged, or is not a dict of named tensors.

    Args:
        path: An adapter's folder, or one of MLX-LM's files.
    """
    problem = weights_problem(path)
    file = adapter_file(path)
    if problem or not file:
        raise InputError(f"{path}: {problem}")
    advice = "Save the adapter again, with `save_pretrained`."
    try:
        if file.suffix == ".safetensors":
            weights = load_file(file)
        else:
            weights = torch.load(file, "cpu", weights_only=True)
    except Exception as error:  # unpickling what is no pickle may fail in any way
        if is_out_of_memory(error):
            raise
        raise InputError(f"{path}: {file.name} is not a file of tensors. {advice}") from None
    if not isinstance(weights, dict):
        held = type(weights).__name__
        raise InputError(f"{path}: {file.name} holds a {held}, and not tensors by name. {advice}")
    for name, value in weights.items():
        if not (isinstance(name, str) and isinstance(value, torch.Tensor)):
            raise InputError(
                f"{path}: {file.name} holds a {type(value).__name__} under {name!r}, and not only "
                f"tensors by name. {advice}"
            )
    problem = tensors_problem({name: t.shape for name, t in weights.items()}, [file])
    if problem:
        raise InputError(f"{path}: {problem}")
    return file, weights


def peft_settings(folder: Path, recorded: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Validate an adapter's config against the installed version of PEFT.

    Raises `InputError` if the adapter type is unknown, a flag or number has the wrong type, a
    setting that this PEFT does not know is turned on, or the adapter needs a changed base model
    that cannot be made again.

    Args:
        folder: The adapter's folder.
        recorded: The contents of its adapter_config.json.
    Returns:
        The settings that decide what the adapter computes, and the keys among them that this PEFT
        does not know. Those keys are all turned off, or only affect training.
    """
    file = folder / ADAPTER_CONFIG
    settings = portable_config(recorded)
    kind = settings.get("peft_type")
    if not kind:
        raise InputError(
            f"{file}: has no `peft_type`, so it is not PEFT's. Save the adapter again, with PEFT's "
            "`save_pretrained`."
        )
    if kind not in PEFT_CONFIGS:
        raise InputError(f'{folder}: this PEFT has no "{kind}" adapter. Upgrade PEFT.')
    for field in fields(PEFT_CONFIGS[kind]):
        if field.name in settings:
            _check_scalar(file, field.name, settings[field.name], str(field.type))
    start = settings.get("init_lora_weights")
    if start in _STARTS_THAT_CANNOT_BE_REPEATED:
        raise InputError(
            f'{file}: `init_lora_weights` is "{start}", which changed the base model before '
            "training. That change was not saved, so the adapter would compute something else now. "
            "In the training script, save the merged model, or make the adapter a plain LoRA with "
            "`save_pretrained(..., path_initial_model_for_weight_conversion=...)`."
        )
    unknown = [key for key in settings if key not in known_settings(kind)]
    in_use = [
        key for key in unknown if settings[key] and not key.startswith(_TRAINING_ONLY_PREFIXES)
    ]
    if in_use:
        raise InputError(
            f"{file}: sets {format_names(in_use)}, which this PEFT does not know, so the adapter "
            "might not compute what it was trained to. Run `pip install -U peft`. If that is only "
            "a note of your trainer's, remove it from the file."
        )
    return settings, unknown


def _check_scalar(file: Path, key: str, value: Any, annotation: str) -> None:
    """Raise `InputError` if a boolean or numeric setting holds a string, list or dict.

    PEFT would read the string "false" as true. `r` and `lora_alpha` must not be null either.
    `annotation` is the setting's type annotation in PEFT's config class.
    """
    scalar = _SCALAR_ANNOTATION.fullmatch(annotation)
    is_needed = key in ("r", "lora_alpha")
    if scalar and (isinstance(value, str | list | dict) or (is_needed and value is None)):
        expected = "true or false" if scalar[1] == "bool" else "a number"
        raise wrong_type_error(file, key, value, expected)
