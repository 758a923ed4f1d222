"""Measure an adapter's updates, and warn of mistakes that would silently give a worse model."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from curlora.adapter.config import CURLoRAConfig
from curlora.adapter.layer import CURLoRALinear, at_least_float32, layers_with_adapter

_TOLERATED_MERGE_ERROR = 0.01  # relative to the norm of the update
_TOLERATED_BASE_DISTANCE = 2**-8  # the largest relative change from loading in bfloat16
_MODELS_WITH_A_TASK_HEAD = ("Classification", "ForQuestionAnswering", "ForMultipleChoice")
_HEAD_NAMES_THAT_PEFT_ADDS = {"classifier", "pre_classifier", "score", "qa_outputs"}


@dataclass(frozen=True)
class UpdateSize:
    """The size of one layer's update. |M| is the Frobenius norm of M.

    Args:
        layer: The layer's name in the base model.
        weight_norm: |W|, the norm of the frozen weight.
        update_norm: |alpha C U R|.
        bound: alpha |C| |U| |R|, the paper's upper bound on `update_norm`.
        relative_update: `update_norm` / |W|.
        relative_bound: `bound` / |W|.
    """

    layer: str
    weight_norm: float
    update_norm: float
    bound: float
    relative_update: float
    relative_bound: float


def update_sizes(peft_model: nn.Module, adapter_name: str = "default") -> list[UpdateSize]:
    """Measure the update alpha C U R of each adapted layer against its frozen weight W.

    Args:
        peft_model: A model with CURLoRA layers. Merged updates do not count as part of W.
        adapter_name: The adapter to measure.
    Returns:
        One `UpdateSize` per adapted layer, in the model's order.
    """
    rows = []
    for layer in layers_with_adapter(peft_model, adapter_name):
        C, U, R = (at_least_float32(factor) for factor in layer.factors(adapter_name))
        weight = at_least_float32(layer.frozen_weight()).norm().item()
        update = layer.dense_update(adapter_name).norm().item()
        bound = layer.alpha[adapter_name] * (C.norm() * U.norm() * R.norm()).item()
        rows.append(UpdateSize(layer.name, weight, update, bound, update / weight, bound / weight))
    return rows


def warn_if_merge_lost_precision(layers: Sequence[CURLoRALinear]) -> None:
    """Warn if the last merge's rounding error, over all layers, exceeds 1% of the update."""
    update = math.hypot(*(layer.merge_rounding.update for layer in layers))
    error = math.hypot(*(layer.merge_rounding.error for layer in layers))
    if update == 0 or error <= _TOLERATED_MERGE_ERROR * update:
        return
    worst = max(layers, key=lambda layer: layer.merge_rounding.error)
    backend = worst.quantization_backend
    storage = backend.backend_name if backend else str(worst.weight.dtype).removeprefix("torch.")
    warnings.warn(
        f"Merging into {storage} weights added a rounding error of {error / update:.1%} of the "
        "update's size, so the merged model differs from the trained one. Keep the adapter "
        "unmerged (`export_lora` writes it as plain LoRA), or load the base model unquantised in "
        "float32 and merge there.",
        stacklevel=2,
    )


def warn_if_base_differs(model: nn.Module, saved: Mapping[str, Tensor], adapter: str) -> None:
    """Warn if a saved C, which copies columns of the original base weight, is not in this one."""
    distances = {}
    for path, layer in model.named_modules():
        C = saved.get(f"{path}.curlora_C.{adapter}")
        if isinstance(layer, CURLoRALinear) and C is not None:
            weight = layer.frozen_weight()
            if not weight.is_meta:
                distances[layer.name] = _distance_to_nearest_columns(C, weight)
    differing = [name for name in distances if distances[name] > _TOLERATED_BASE_DISTANCE]
    if not differing:
        return
    worst = max(differing, key=distances.__getitem__)
    gap = "has another shape" if math.isinf(distances[worst]) else f"by {distances[worst]:.1%}"
    warnings.warn(
        f"The adapter {adapter!r} was trained on a different base model, or one quantised "
        f"differently: {len(differing)} of {len(distances)} weights differ ({worst} {gap}). "
        "Load the model and revision that it was trained on, or check its quality on this one.",
        stacklevel=2,
    )


def warn_if_names_match_nothing(model: nn.Module, config: CURLoRAConfig) -> None:
    """Warn of module names that match nothing. PEFT ignores them if another name matches."""
    paths = [f".{path}" for path, _ in model.named_modules(remove_duplicate=False)]
    names_by_setting = {
        "target_modules": () if isinstance(config.target_modules, str) else config.target_modules,
        "modules_to_save": set(config.modules_to_save or ()) - _HEAD_NAMES_THAT_PEFT_ADDS,
    }
    for setting, names in names_by_setting.items():
        unused = sorted(n for n in names or () if not any(p.endswith(f".{n}") for p in paths))
        if unused:
            warnings.warn(
                f"`{setting}` names {unused}, which {type(model).__name__} does not have. "
                "Check the names against `print(model)`.",
                stacklevel=2,
            )


def warn_if_head_is_not_saved(model: nn.Module) -> None:
    """Warn if the model has a task head that is not in `modules_to_save`."""
    backbone = getattr(model, "base_model", model)
    if backbone is model or not type(model).__name__.endswith(_MODELS_WITH_A_TASK_HEAD):
        return
    heads = [
        name
        for name, child in model.named_children()
        if child is not backbone and _has_unsaved_parameters(child)
    ]
    if heads:
        warnings.warn(
            f"The head of {type(model).__name__} will be neither trained nor saved, so unless it "
            f"came with the base model it is random at every load. Set `modules_to_save={heads}`.",
            stacklevel=2,
        )


def _has_unsaved_parameters(module: nn.Module) -> bool:
    if isinstance(module, ModulesToSaveWrapper):
        return False
    has_own = any(True for _ in module.parameters(recurse=False))
    return has_own or any(_has_unsaved_parameters(child) for child in module.children())


def _distance_to_nearest_columns(C: Tensor, weight: Tensor) -> float:
    """Return |C - N| / |C|, where N holds the column of `weight` nearest to each column of C."""
    if C.shape[0] != weight.shape[0]:
        return math.inf
    saved, current = C.T.to(weight.device, torch.float32), weight.T.float()
    # The faster mode computes a^2 - 2ab + b^2, which is too imprecise for C's small columns.
    distances = torch.cdist(saved, current, compute_mode="donot_use_mm_for_euclid_dist")
    return float(distances.amin(dim=1).norm() / saved.norm())
