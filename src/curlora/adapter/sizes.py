"""How far an adapter has moved each layer."""

from dataclasses import dataclass

from torch import nn

from curlora.adapter.layer import at_least_float32, layers_of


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
