"""Choose the columns and rows of a frozen weight that become C and R."""

import hashlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from curlora.adapter.config import CURLoRAConfig


def sample_factors(weight: Tensor, config: CURLoRAConfig, layer_name: str) -> tuple[Tensor, Tensor]:
    """Return C (outputs x r) and R (r x inputs), copied from `weight` (outputs x inputs)."""
    outputs, inputs = weight.shape
    if config.r > min(outputs, inputs):
        raise ValueError(
            f"{layer_name}: rank {config.r} is above the width of its {outputs} x {inputs} weight. "
            f"Set the rank to {min(outputs, inputs)} or less, or do not target this layer."
        )
    if weight.is_meta:  # only shapes exist
        return weight[:, : config.r], weight[: config.r]

    # In float64 on the CPU, so that a device's order of summation does not change the draw.
    squares = weight.cpu().to(torch.float64, copy=True).square_().numpy()
    columns = _draw(squares.sum(axis=0), config, layer_name, "columns")
    rows = _draw(squares.sum(axis=1), config, layer_name, "rows")
    return weight[:, columns], weight[rows]


def probabilities(squared_norms: NDArray[np.float64], config: CURLoRAConfig) -> NDArray[np.float64]:
    """Each column's (or row's) chance in one draw. An all-zero one cannot learn, and has none."""
    usable = squared_norms > 0
    shares = squared_norms[usable] / squared_norms.sum() + config.smoothing
    odds = np.zeros_like(squared_norms)
    odds[usable] = shares ** {"inverted": -1, "uniform": 0, "norm": 1}[config.sampling]
    odds /= odds.sum()
    return odds


def _draw(
    squared_norms: NDArray[np.float64], config: CURLoRAConfig, layer_name: str, kind: str
) -> list[int]:
    if not np.isfinite(squared_norms).all():
        raise ValueError(
            f"{layer_name}: the weight holds NaN or infinity. Check the base model's files, and "
            "that the dtype it was loaded in can hold its values."
        )
    usable = np.count_nonzero(squared_norms)
    if usable < (1 if config.replacement else config.r):
        raise ValueError(
            f"{layer_name}: rank {config.r} needs more {kind} than the {usable} that are not all "
            "zero. Lower the rank, or name the layer in `exclude_modules`."
        )
    # A stream for each layer, so that its draw does not depend on which others are targeted.
    stream = hashlib.sha256(f"{config.seed}/{layer_name}/{kind}".encode()).digest()
    drawn = np.random.default_rng(int.from_bytes(stream)).choice(
        len(squared_norms),
        size=config.r,
        replace=config.replacement,
        p=probabilities(squared_norms, config),
    )
    return [int(index) for index in drawn]
