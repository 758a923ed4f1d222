"""A batch as one row with no padding. Only attention takes its rows apart again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from curlora.data.tokenization import common_start

# Only what the tests prove equal to the model's own forward, beyond any sliding window too.
PACKED_FAMILIES = frozenset(
    {
        "gpt2",
        "gpt_neox",
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "gemma",
        "gemma3_text",
        "phi",
        "phi3",
    }
)
_CALLS_ARE_CHEAP = ("cpu",)  # so that each row can have its own call of attention
_IMPLEMENTATION = "curlora_packed"


@dataclass(frozen=True)
class Packing:
    """Where the n tokens of a packed row belong in a batch padded on the right."""

    slots: Tensor
    """(rows, width): the token in each slot. Padding repeats a token that nothing attends to."""
    real: Tensor
    """(n,): each token's slot, in the flattened batch."""
    lengths: list[int] | None
    """Of the rows, unless they share tokens."""
    bounds: Tensor
    """Then also (rows + 1,): where each row starts, and n."""
    wanted: Tensor | None
    """The tokens whose final state is read, if not most of them."""

    def to(self, device: torch.device, non_blocking: bool = False) -> "Packing":
        """Accelerate calls this for each block of a model that spans several GPUs."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved: dict[str, Any] = {
            n: t.to(device, non_blocking=non_blocking) for n, t in tensors.items()
        }
        return replace(self, **moved)


class RowBounds(NamedTuple):
    bounds: Tensor
    """(rows + 1,): where each row starts, and n."""
    width: int
    """No row is longer."""


def pack(
    sequences: Sequence[list[int]], last: Sequence[int], device: torch.device, share: bool
) -> tuple[dict[str, Any], Tensor]:
    """The model's arguments, and the indices of the `last` tokens of each sequence.

    With `share`, a start that a sequence has in common with the one before it is computed once,
    as a prompt is for all its label words. Training does not share: each row has its own dropout.
    """
    lengths = np.array([len(tokens) for tokens in sequences])
    shared = [0, *(common_start(*pair) if share else 0 for pair in pairwise(sequences))]
    positions = np.arange(lengths.max())
    is_real = positions < lengths[:, None]
    is_own = is_real & (positions >= np.array(shared)[:, None])
    slots = np.zeros(is_own.shape, dtype=np.int64)
    slots[is_own] = np.arange(is_own.sum())
    for row, count in enumerate(shared):
        slots[row, :count] = slots[row - 1, :count]
    wanted = slots[is_real & (positions >= (lengths - last)[:, None])]
    distinct = np.unique(wanted)

    def tensor(values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long).to(device, non_blocking=True)

    own_tokens = [t for row, count in zip(sequences, shared, strict=True) for t in row[count:]]
    few = 2 * len(distinct) < len(own_tokens)
    arguments = {
        "input_ids": tensor([own_tokens]),
        "position_ids": tensor(np.nonzero(is_own)[1])[None],
        # Transformers passes on a mask with four dimensions instead of building an n x n one.
        "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),
        "packing": Packing(
            slots=tensor(slots),
            real=tensor(np.flatnonzero(is_own)),
            lengths=None if any(shared) else lengths.tolist(),
            bounds=tensor([0, *np.cumsum(lengths)]).int(),
            wanted=tensor(distinct) if few else None,
        ),
    }
    return arguments, tensor(wanted)


def enable_packing(network: PreTrainedModel) -> bool:
    """Let `network` take packed rows, if it is of a family that can. Other calls are unchanged."""
    config = network.config
    is_remote = not type(network).__module__.startswith("transformers.")
    if config.model_type not in PACKED_FAMILIES or is_remote:
        return False
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
    config._attn_implementation = _IMPLEMENTATION
    body: Any = network.base_model
    _WantedTokensOnly((body.h if config.model_type == "gpt2" else body.layers)[-1])
    return True


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packing: Packing | RowBounds | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, n, size) and returns (1, n, heads, size), as Transformers expects."""
    if packing is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale, window, dropout = map(options.get, ("scaling", "sliding_window", "dropout"))
    if isinstance(packing, RowBounds):
        return varlen_attention(query, key, value, packing, scale, window), None
    rows, width = packing.slots.shape

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask = _window_mask(query.shape[2], window, query.device)
        is_grouped = query.shape[1] != key.shape[1]
        output = scaled_dot_product_attention(
            query,
            key,
            value,
            mask,
            dropout or 0.0,
            mask is None,
            scale=scale,
            enable_gqa=is_grouped,
        )
        return output.transpose(1, 2)

    if rows == 1:
        return attend(query, key, value), None
    by_token = [states[0].transpose(0, 1) for states in (query, key, value)]
    if packing.lengths and query.device.type in _CALLS_ARE_CHEAP:
        each_row = zip(*(states.split(packing.lengths) for states in by_token), strict=True)
        return torch.cat(
            [attend(*(s.transpose(0, 1)[None] for s in row)) for row in each_row], 1
        ), None
    if packing.lengths and not dropout and can_use_varlen(query, key):
        layout = RowBounds(packing.bounds, width)
        return varlen_attention(query, key, value, layout, scale, window), None
    # Padding comes after every real token, so the causal mask hides it.
    output = attend(*(states[packing.slots].transpose(1, 2) for states in by_token))
    return output.flatten(0, 1).index_select(0, packing.real)[None], None


def _window_mask(width: int, window: int | None, device: torch.device) -> Tensor | None:
    if window is None or width <= window:
        return None
    return torch.ones(width, width, dtype=torch.bool, device=device).tril().triu(1 - window)


class _WantedTokensOnly:
    """Skips the last block's token-wise layers for the tokens that nothing reads afterwards."""

    _LAYERS = ("mlp", "attn.c_proj", "self_attn.o_proj", "self_attn.dense", "attention.dense")

    def __init__(self, block: nn.Module) -> None:
        self.packing: Packing | None = None
        for name, layer in block.named_modules():
            if name in ("attn", "self_attn", "attention"):
                # Read within the block, so that gradient checkpointing replays the same rows.
                layer.register_forward_pre_hook(self._remember, with_kwargs=True)
            if name in self._LAYERS:
                layer.register_forward_pre_hook(self._select)
                layer.register_forward_hook(self._put_back)

    def _remember(self, _: nn.Module, __: Any, arguments: dict[str, Any]) -> None:
        packing = arguments.get("packing")
        self.packing = packing if isinstance(packing, Packing) else None

    def _select(self, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        if self.packing is None or self.packing.wanted is None:
            return inputs
        return (inputs[0].index_select(1, self.packing.wanted),)

    def _put_back(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        if self.packing is None or self.packing.wanted is None:
            return output
        whole = output.new_zeros(1, len(self.packing.real), output.shape[-1])
        return whole.index_copy(1, self.packing.wanted, output)


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rows: RowBounds,
    scale: float | None,
    window: int | None,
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


def can_use_varlen(query: Tensor, key: Tensor) -> bool:
    return query.is_cuda and varlen_matches_sdpa(
        query.device, query.dtype, *query.shape[1::2], key.shape[1]
    )


def supports_varlen(network: PreTrainedModel) -> bool:
    config = network.config
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    is_cuda = network.device.type == "cuda"
    return is_cuda and varlen_matches_sdpa(network.device, network.dtype, heads, size, key_heads)


@cache
def varlen_matches_sdpa(
    device: torch.device, dtype: torch.dtype, heads: int, size: int, key_heads: int
) -> bool:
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
            actual = varlen_attention(query, key, value, RowBounds(bounds, 7), None, window)
        except (RuntimeError, ValueError, NotImplementedError):
            return False
        if not torch.allclose(actual, expected.transpose(1, 2), atol=0.05):
            return False
    return True
