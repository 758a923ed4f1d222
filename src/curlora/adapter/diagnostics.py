"""How far an adapter has moved each layer."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from curlora.adapter.config import CURLoRAConfig
from curlora.adapter.layer import CURLoRALinear, at_least_float32, layers_of


@dataclass(frozen=True)
class UpdateSize:
    """One layer's Frobenius norms."""

    layer: str
    weight_norm: float  # |W|
    update_norm: float  # |alpha C U R|
    bound: float  # alpha |C| |U| |R|, the paper's limit on `update_norm`
    relative_update: float  # update_norm / |W|
    relative_bound: float  # bound / |W|


def update_sizes(peft_model: nn.Module, adapter_name: str = "default") -> list[UpdateSize]:
    """A row for each adapted layer. W is the frozen weight, even while the adapter is merged."""
    rows = []
    for layer in layers_of(peft_model, adapter_name):
        C, U, R = (at_least_float32(factor) for factor in layer.factors(adapter_name))
        weight = at_least_float32(layer.frozen_weight()).norm().item()
        update = layer.dense_update(adapter_name).norm().item()
        bound = layer.alpha[adapter_name] * (C.norm() * U.norm() * R.norm()).item()
        rows.append(UpdateSize(layer.name, weight, update, bound, update / weight, bound / weight))
    return rows


_TOLERATED_MERGE_ERROR = 0.01  # as a share of the update
_TOLERATED_BASE_DISTANCE = 2**-8  # the most that loading a model in bfloat16 changes a weight
_MODELS_WITH_A_TASK_HEAD = ("Classification", "ForQuestionAnswering", "ForMultipleChoice")
_HEAD_NAMES_THAT_PEFT_ADDS = {"classifier", "pre_classifier", "score", "qa_outputs"}


def warn_if_merge_lost_precision(layers: Sequence[CURLoRALinear]) -> None:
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


def warn_if_base_differs(model: nn.Module, incoming: Mapping[str, Tensor], adapter: str) -> None:
    """C was copied from the weights that the adapter trained on, so it identifies them."""
    distances = {}
    for path, layer in model.named_modules():
        C = incoming.get(f"{path}.curlora_C.{adapter}")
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
    """PEFT passes over a misspelt name as long as another in its list matches."""
    paths = [f".{path}" for path, _ in model.named_modules(remove_duplicate=False)]
    lists = {
        "target_modules": () if isinstance(config.target_modules, str) else config.target_modules,
        "modules_to_save": set(config.modules_to_save or ()) - _HEAD_NAMES_THAT_PEFT_ADDS,
    }
    for setting, names in lists.items():
        unused = sorted(n for n in names or () if not any(p.endswith(f".{n}") for p in paths))
        if unused:
            warnings.warn(
                f"`{setting}` names {unused}, which {type(model).__name__} does not have. "
                "Check the names against `print(model)`.",
                stacklevel=2,
            )


def warn_if_head_is_not_saved(model: nn.Module) -> None:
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
    has_its_own = any(True for _ in module.parameters(recurse=False))
    return has_its_own or any(_has_unsaved_parameters(child) for child in module.children())


def _distance_to_nearest_columns(C: Tensor, weight: Tensor) -> float:
    """|C - the columns of the weight that are most like it| / |C|."""
    if C.shape[0] != weight.shape[0]:
        return math.inf
    saved, present = C.T.to(weight.device, torch.float32), weight.T.float()
    # The faster mode expands the square, which is too coarse for the small columns that C favours.
    distances = torch.cdist(saved, present, compute_mode="donot_use_mm_for_euclid_dist")
    return float(distances.amin(dim=1).norm() / saved.norm())
