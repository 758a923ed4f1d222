"""Sample the columns and rows of a frozen weight that become C and R."""

import hashlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from curlora.adapter.config import CURLoRAConfig


def sample_factors(weight: Tensor, config: CURLoRAConfig, layer_name: str) -> tuple[Tensor, Tensor]:
    """Sample C (out_features, r) and R (r, in_features) from W (out_features, in_features)."""
    outputs, inputs = weight.shape
    if config.r > min(outputs, inputs):
        raise ValueError(
            f"{layer_name}: rank {config.r} is above the width of its {outputs} x {inputs} weight. "
            f"Set the rank to {min(outputs, inputs)} or less, or do not target this layer."
        )
    if weight.is_meta:  # a meta tensor has no values, so only the shapes matter
        return weight[:, : config.r], weight[: config.r]

    # Sum in float64 on the CPU, so that a device's summation order cannot change the sample.
    squares = weight.cpu().to(torch.float64, copy=True).square_().numpy()
    columns = _sample_indices(squares.sum(axis=0), config, layer_name, "columns")
    rows = _sample_indices(squares.sum(axis=1), config, layer_name, "rows")
    return weight[:, columns], weight[rows]


def _sample_indices(
    squared_norms: NDArray[np.float64], config: CURLoRAConfig, layer_name: str, axis: str
) -> list[int]:
    """Sample r indices along `axis`, "columns" or "rows". That string is part of the seed."""
    if not np.isfinite(squared_norms).all():
        raise ValueError(
            f"{layer_name}: the weight holds NaN or infinity. Check the base model's files, and "
            "that the dtype it was loaded in can hold its values."
        )
    usable = np.count_nonzero(squared_norms)
    if usable < (1 if config.replacement else config.r):
        raise ValueError(
            f"{layer_name}: rank {config.r} needs more {axis} than the {usable} that are not all "
            "zero. Lower the rank, or name the layer in `exclude_modules`."
        )
    # Seed each layer separately, so that its sample does not depend on the other targets.
    digest = hashlib.sha256(f"{config.seed}/{layer_name}/{axis}".encode()).digest()
    generator = np.random.default_rng(int.from_bytes(digest))
    p = probabilities(squared_norms, config)
    indices = generator.choice(len(p), size=config.r, replace=config.replacement, p=p)
    return [int(index) for index in indices]


def probabilities(squared_norms: NDArray[np.float64], config: CURLoRAConfig) -> NDArray[np.float64]:
    """Return each column's (or row's) probability. All-zero ones cannot learn, so they get 0."""
    usable = squared_norms > 0
    shares = squared_norms[usable] / squared_norms.sum() + config.smoothing
    weights = np.zeros_like(squared_norms)
    weights[usable] = shares ** {"inverted": -1, "uniform": 0, "norm": 1}[config.sampling]
    weights /= weights.sum()
    return weights
