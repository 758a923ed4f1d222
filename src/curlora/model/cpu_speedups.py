"""GPT-2's GELU, which it spells out in eight operations, in as few passes as each device allows."""

import ctypes
import math
import platform
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu
from transformers.activations import NewGELUActivation

# x (1 + tanh u) / 2 is x sigmoid(2u), and 2u = x (LINEAR + CUBIC x^2).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def fuse_activations(network: nn.Module) -> None:
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, NewGELUActivation):
                setattr(parent, name, _TanhGelu())


class _TanhGelu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and x.dtype == torch.float32):
            return gelu(x, approximate="tanh")
        output: Tensor = _BySigmoid.apply(x)  # type: ignore[no-untyped-call]
        return output


class _BySigmoid(torch.autograd.Function):
    """On a CPU, torch's sigmoid is so much faster than its tanh that more passes still win."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        linear = x.new_tensor(_LINEAR)
        gate = torch.addcmul(linear, x, x, value=_CUBIC).mul_(x).sigmoid_()
        if context.needs_input_grad[0]:
            slope = torch.addcmul(linear, x, x, value=3 * _CUBIC).mul_(x)
            torch.ops.aten.sigmoid_backward.grad_input(slope, gate, grad_input=slope)
            context.save_for_backward(slope.add_(gate))
        return gate.mul_(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        return gradients[0] * context.saved_tensors[0]


_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, which then zeroes them again page by page.

    That costs a CPU about a tenth of a training step. The setting holds for the whole process.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    # Older versions refuse more than 32 MB.
    if any(libc.mallopt(_MMAP_THRESHOLD, megabytes << 20) for megabytes in (128, 32)):
        libc.mallopt(_TRIM_THRESHOLD, 1 << 30)
