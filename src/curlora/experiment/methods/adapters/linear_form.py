"""Find the matrix that a user's update multiplies by, and write that as a LoRA.

A stage that holds the LoRA can be merged, exported and diffed without running the user's code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from curlora.model.tensors import Tensors

_PROBE_ROWS = 32
_PROBE_SCALES = (0.03, 1, 100)  # a smooth curve looks straight over a small range
_OWN_ERROR = 1e-4  # the rounding that is allowed, as a share of the update's output
_LAYER_ERROR = 1e-5  # and of the frozen layer's, which an update may add and subtract again
_FACTOR_ERROR = 1e-5
_SKETCH_RANKS = (32, 128, 512)


class Factors(NamedTuple):
    """An update as `b @ a`, with the shapes (outputs, rank) and (rank, inputs), and a bias."""

    b: Tensor
    a: Tensor
    bias: Tensor


@dataclass(frozen=True)
class LinearForm:
    """An update that adds `matrix @ x + bias`. The matrix has the shape (outputs, inputs)."""

    matrix: Tensor
    bias: Tensor

    def factorised(self) -> Factors:
        """Return factors whose product is the matrix, to float32's rounding.

        They have the matrix's own rank if that is low, and otherwise one is an identity matrix.
        """
        matrix = self.matrix
        outputs, inputs = matrix.shape
        allowed = _FACTOR_ERROR * matrix.norm()
        random = torch.Generator().manual_seed(0)
        # A randomised SVD, since a whole one takes seconds for each layer.
        for rank in _SKETCH_RANKS:
            sketch = matrix @ torch.randn(inputs, rank, generator=random).to(matrix.device)
            basis = torch.linalg.qr(sketch).Q
            within = basis.T @ matrix
            if (matrix - basis @ within).norm() <= allowed:
                u, values, v = torch.linalg.svd(within, full_matrices=False)
                kept = max(1, int((values > allowed / rank**0.5).sum()))
                return Factors(basis @ u[:, :kept] * values[:kept], v[:kept], self.bias)
        if inputs <= outputs:
            return Factors(matrix, torch.eye(inputs), self.bias)
        return Factors(torch.eye(outputs), matrix, self.bias)


def linear_form(
    update: Callable[[Tensor], Tensor], weight: Tensor, seen: Sequence[Tensor] = ()
) -> LinearForm | None:
    """Return the linear function that `update` is, or None if some inputs show that it is none.

    Args:
        update: Maps inputs of shape (1, rows, inputs) to outputs.
        weight: The frozen matrix beside it, of shape (outputs, inputs).
        seen: Real inputs to try beside random ones, on which a gate might never open.
    """
    inputs, device = weight.shape[1], weight.device
    bias = update(torch.zeros(1, 1, inputs, device=device))[0, 0].float()
    matrix = (update(torch.eye(inputs, device=device)[None])[0].float() - bias).T
    random = torch.Generator().manual_seed(0)
    noise = torch.randn(1, _PROBE_ROWS, inputs, generator=random).to(device)
    for x in (*(scale * noise for scale in _PROBE_SCALES), *seen):
        actual = update(x)
        allowed = _OWN_ERROR * actual.norm() + _LAYER_ERROR * linear(x, weight).norm()
        if not (actual - linear(x, matrix, bias)).norm() <= allowed:  # also if it is not finite
            return None
    return LinearForm(matrix, bias)


def lora_of(factors: dict[str, Factors], is_conv: bool) -> tuple[dict[str, Any], Tensors]:
    """Return the PEFT config and the weights of the LoRA that has these factors.

    Args:
        factors: By the layer's path. They are padded with zeros to one rank, as servers need.
        is_conv: Whether the layers are GPT-2's `Conv1D`.
    """
    rank = max(len(each.a) for each in factors.values())
    has_bias = any(each.bias.any() for each in factors.values())
    state = {}
    for path, each in factors.items():
        spare = rank - len(each.a)
        prefix = f"default/base_model.model.{path}"
        state[f"{prefix}.lora_A.weight"] = pad(each.a, (0, 0, 0, spare)).contiguous()
        state[f"{prefix}.lora_B.weight"] = pad(each.b, (0, spare)).contiguous()
        if has_bias:
            state[f"{prefix}.lora_B.bias"] = each.bias
    config = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": list(factors),
        "fan_in_fan_out": is_conv,
        "lora_bias": has_bias,
    }
    return config, state
