"""Attention straight on a packed row, by the FlashAttention kernel that torch has for CUDA."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import PreTrainedModel


class Rows(NamedTuple):
    bounds: Tensor
    """(rows + 1,): where each row starts, and n."""
    width: int
    """No row is longer."""


def attend(
    query: Tensor, key: Tensor, value: Tensor, rows: Rows, scale: float | None, window: int | None
) -> Tensor:
    """From (1, heads, n, size) to (1, n, heads, size)."""
    bounds, width = rows
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    reach = (-1 if window is None else window - 1, 0)
    output: Any = varlen_attn(
        q, k, v, bounds, bounds, width, width, scale=scale, window_size=reach, enable_gqa=True
    )
    result: Tensor = output[None]
    return result


def is_usable(query: Tensor, key: Tensor) -> bool:
    return query.is_cuda and agrees(query.device, query.dtype, *query.shape[1::2], key.shape[1])


def takes(network: PreTrainedModel) -> bool:
    config = network.config
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    is_cuda = network.device.type == "cuda"
    return is_cuda and agrees(network.device, network.dtype, heads, size, key_heads)


@cache
def agrees(device: torch.device, dtype: torch.dtype, heads: int, size: int, key_heads: int) -> bool:
    """Whether the kernel takes this shape here, and gives what ordinary attention gives."""
    random = torch.Generator().manual_seed(0)
    shapes = [(1, count, 12, size) for count in (heads, key_heads, key_heads)]
    states = [torch.randn(shape, generator=random).to(device, dtype) for shape in shapes]
    bounds = torch.tensor([0, 5, 12], dtype=torch.int32, device=device)
    for window in (None, 3):
        mask = torch.block_diag(torch.ones(5, 5), torch.ones(7, 7)).tril().triu(1 - (window or 12))
        query, key, value = states
        expected = scaled_dot_product_attention(
            query, key, value, mask.bool().to(device), enable_gqa=True
        )
        try:
            actual = attend(query, key, value, Rows(bounds, 7), None, window)
        except (RuntimeError, ValueError, NotImplementedError):
            return False
        if not torch.allclose(actual, expected.transpose(1, 2), atol=0.05):
            return False
    return True
