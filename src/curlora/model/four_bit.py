"""Multiply by 4-bit weights on a CPU, a block of the matrix at a time.

bitsandbytes dequantises a whole matrix for each product. Those large, short-lived buffers fragment
the heap, until a quantised model takes many times the memory of one that is not.
"""

from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from curlora.model.products import linear

_BLOCK_ROWS = 1024


def use_blockwise_products(network: nn.Module) -> None:
    """Have each of a network's 4-bit layers dequantise only a block of its rows at a time."""
    for layer in network.modules():
        if type(layer).__name__ == "Linear4bit" and "forward" not in vars(layer):
            layer.forward = MethodType(_forward, layer)


def _forward(layer: Any, x: Tensor) -> Tensor:
    """Apply a 4-bit layer in its compute dtype, and return the output in the input's dtype."""
    computed = x.to(layer.compute_dtype or x.dtype)
    output: Tensor = _BlockwiseLinear.apply(computed, layer)  # type: ignore[no-untyped-call]
    if layer.bias is not None:
        output = output + layer.bias.to(output.dtype)
    return output.to(x.dtype)


class _BlockwiseLinear(torch.autograd.Function):
    """The product with a 4-bit matrix, which is dequantised again for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: Any) -> Tensor:
        """Return the product, without the layer's bias."""
        context.layer = layer
        return torch.cat([linear(x, block) for block in _blocks(layer, x.dtype)], -1)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        """Return the input's gradient."""
        [gradient] = gradients
        blocks = _blocks(context.layer, gradient.dtype)
        pairs = zip(gradient.split(_BLOCK_ROWS, -1), blocks, strict=True)
        total: Any = sum(linear(part.contiguous(), block.T).float() for part, block in pairs)
        return total.to(gradient.dtype), None


def _blocks(layer: Any, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield a 4-bit layer's matrix in `dtype`, as blocks of shape (some outputs, inputs)."""
    from bitsandbytes.functional import QuantState, dequantize_4bit, dequantize_blockwise

    state = layer.weight.quant_state
    outputs, inputs = state.shape
    scales = state.absmax
    if state.nested:  # the scales are themselves quantised
        scales = dequantize_blockwise(scales, state.state2) + state.offset
    weights = _BLOCK_ROWS * inputs
    packed = layer.weight.data.view(torch.uint8).view(-1, 1).split(weights // 2)  # two to a byte
    for number, own_scales in enumerate(scales.split(weights // state.blocksize)):
        shape = torch.Size([min(_BLOCK_ROWS, outputs - number * _BLOCK_ROWS), inputs])
        part = QuantState(own_scales, shape, state.code, state.blocksize, state.quant_type, dtype)  # type: ignore[no-untyped-call]
        yield dequantize_4bit(packed[number], part)
