"""Multiply by frozen weights with oneDNN, on the CPUs where that beats torch's default.

Torch multiplies float32 matrices with Intel's MKL, which runs at half the speed on AMD's CPUs with
AVX-512. oneDNN, which also comes with torch, chooses its instructions by what the CPU has.
For bfloat16, torch calls oneDNN too, but has it keep a kernel for every length of batch.
"""

from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from curlora.model.hardware import has_fast_bfloat16

_FEWEST_WEIGHTS = 1 << 16  # in a smaller layer, the call costs more than it saves
_MOST_ROWS = 512


@cache
def prefers_onednn(dtype: torch.dtype) -> bool:
    """Return whether products in `dtype` are best made here, on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        # The second is false if ONEDNN_MAX_CPU_ISA forbids those instructions.
        return has_fast_bfloat16() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    has = torch.cpu.get_capabilities()
    is_amd = has.get("sse4a")  # which no other maker has
    return bool(dtype == torch.float32 and is_amd and has.get("avx512_f"))


def use_fast_products(network: PreTrainedModel) -> None:
    """Have the large linear layers of a network on the CPU multiply with `linear`."""
    if not prefers_onednn(network.dtype):
        return
    for layer in network.modules():
        is_plain = type(layer) in (nn.Linear, Conv1D) and "forward" not in vars(layer)
        if is_plain and layer.get_parameter("weight").numel() >= _FEWEST_WEIGHTS:
            layer.forward = MethodType(_forward, layer)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return what torch's `linear` does, up to the order of additions, in the faster way."""
    is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
    is_suited = (
        prefers_onednn(weight.dtype)
        and x.is_cpu
        and x.dtype == weight.dtype
        and x.numel() > 0
        and weight.numel() >= _FEWEST_WEIGHTS
        and not (is_trained and torch.is_grad_enabled())
        and not torch.is_autocast_enabled("cpu")
    )
    if not is_suited:
        return functional.linear(x, weight, bias)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return _onednn_linear(x, weight, bias)
    output: Tensor = _FrozenLinear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
    return output


def _forward(layer: Any, x: Tensor) -> Tensor:
    return linear(x, layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)


class _FrozenLinear(torch.autograd.Function):
    """A linear layer whose input alone needs a gradient, with both products made by oneDNN."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return the layer's output."""
        context.save_for_backward(weight)
        # Autograd forbids changing a view from here in place, which some models and adapters do.
        return _onednn_linear(x, weight, bias).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        """Return the input's gradient."""
        [weight] = context.saved_tensors
        return _onednn_linear(gradients[0], weight.T, None), None, None


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply in blocks of rows that have only a few dozen sizes.

    oneDNN compiles a kernel for each size, and keeps about half a megabyte for it.
    """
    rows = x.reshape(-1, x.shape[-1])
    products = []
    for block in rows.split(_MOST_ROWS):
        count = len(block)
        spare = -count % (32 if count > 128 else 8)
        padded = functional.pad(block, (0, 0, 0, spare)) if spare and count > 8 else block
        product = torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")
        products.append(product[:count])
    output: Tensor = torch.cat(products) if len(products) > 1 else products[0]
    return output.view(*x.shape[:-1], len(weight))
