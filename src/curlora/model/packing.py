"""Run a batch as one packed row of n tokens, so that no work is spent on padding.

Only attention mixes tokens, so only attention needs to split the row into its sequences again.
"""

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

from curlora.data.tokenization import common_prefix_length
from curlora.model.key_values import KeyValues

# The families whose packed outputs are tested against their own forward, sliding windows included.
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
_PER_SEQUENCE_DEVICES = ("cpu",)  # devices on which one attention call per sequence is fast enough
_ATTENTION_NAME = "curlora_packed"


@dataclass(frozen=True)
class Packing:
    """Maps the n tokens of a packed row to a right-padded batch of shape (rows, width).

    Args:
        slots: (rows, width). The index in the packed row of the token at each batch position.
            Padding positions repeat a token, and no real token attends to them.
        real: (n,). The index of each packed token in the flattened batch.
        lengths: The length of each sequence, or None if sequences share a prefix.
        spans: For each sequence, how many of its tokens are shared, and how many it has.
        bounds: (rows + 1,). Each sequence's offset, then n. Valid only if `lengths` is set.
        wanted: The indices of the tokens whose final hidden state is read, or None if at least
            half of them are.
    """

    slots: Tensor
    real: Tensor
    lengths: list[int] | None
    spans: list[tuple[int, int]]
    bounds: Tensor
    wanted: Tensor | None

    def to(self, device: torch.device, non_blocking: bool = False) -> "Packing":
        """Move the tensors. Accelerate calls this for each block of a model on several GPUs."""
        tensors: dict[str, Any] = {k: v for k, v in vars(self).items() if isinstance(v, Tensor)}
        moved = {k: v.to(device, non_blocking=non_blocking) for k, v in tensors.items()}
        return replace(self, **moved)


class VarlenLayout(NamedTuple):
    """The layout of a packed row, in the form that variable-length attention takes."""

    bounds: Tensor  # (rows + 1,): each sequence's offset, then n
    width: int  # at least the length of the longest sequence


def pack(
    sequences: Sequence[list[int]], last: Sequence[int], device: torch.device, share: bool
) -> tuple[dict[str, Any], Tensor]:
    """Pack a batch into one row, for a network that `enable_packing` has prepared.

    Args:
        sequences: Unpadded token ids.
        last: For each sequence, the number of trailing tokens whose hidden states will be read.
        device: Where to put the tensors.
        share: Whether to compute only once a prefix that a sequence shares with the previous one,
            such as the prompt before each label word. Training must not share, because each
            sequence needs its own dropout.
    Returns:
        The network's keyword arguments, and the packed indices (sum(last),) of the tokens to read.
    """
    lengths = np.array([len(tokens) for tokens in sequences])
    prefixes = [0, *(common_prefix_length(*pair) if share else 0 for pair in pairwise(sequences))]
    positions = np.arange(lengths.max())
    is_real = positions < lengths[:, None]
    is_packed = is_real & (positions >= np.array(prefixes)[:, None])
    slots = np.zeros(is_packed.shape, dtype=np.int64)
    slots[is_packed] = np.arange(is_packed.sum())
    for row, count in enumerate(prefixes):
        slots[row, :count] = slots[row - 1, :count]
    wanted = slots[is_real & (positions >= (lengths - last)[:, None])]
    unique_wanted = np.unique(wanted)

    is_cuda = device.type == "cuda"  # on Apple's GPUs, a non-blocking copy may read freed memory

    def tensor(values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long).to(device, non_blocking=is_cuda)

    packed_tokens = [t for row, skip in zip(sequences, prefixes, strict=True) for t in row[skip:]]
    is_sparse = 2 * len(unique_wanted) < len(packed_tokens)
    arguments = {
        **packed_arguments(tensor(packed_tokens), tensor(np.nonzero(is_packed)[1])),
        "packing": Packing(
            slots=tensor(slots),
            real=tensor(np.flatnonzero(is_packed)),
            lengths=None if any(prefixes) else lengths.tolist(),
            spans=list(zip(prefixes, lengths.tolist(), strict=True)),
            bounds=tensor([0, *np.cumsum(lengths)]).int(),
            wanted=tensor(unique_wanted) if is_sparse else None,
        ),
    }
    return arguments, tensor(wanted)


def packed_arguments(tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    """Return the network's arguments for one packed row, from two tensors of shape (n,)."""
    # Transformers passes a 4D mask through as it is, so this dummy avoids an (n, n) mask.
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=tokens.device)
    return {"input_ids": tokens[None], "position_ids": positions[None], "attention_mask": mask}


def enable_packing(network: PreTrainedModel) -> bool:
    """Make a network accept the arguments from `pack`. Calls without them are unaffected.

    Args:
        network: Changed in place: its attention is replaced, and its last block gets hooks.
    Returns:
        False, with nothing changed, if it runs remote code or is not in `PACKED_FAMILIES`.
    """
    if packs := use_packed_attention(network):
        body: Any = network.base_model
        _SkipUnreadTokens((body.h if network.config.model_type == "gpt2" else body.layers)[-1])
    return packs


def use_packed_attention(network: PreTrainedModel) -> bool:
    """Do the part of `enable_packing` that setting `_attn_implementation` again undoes."""
    config = network.config
    is_remote = not type(network).__module__.startswith("transformers.")
    if config.model_type not in PACKED_FAMILIES or is_remote:
        return False
    AttentionInterface.register(_ATTENTION_NAME, _packed_attention)
    AttentionMaskInterface.register(_ATTENTION_NAME, sdpa_mask)
    config._attn_implementation = _ATTENTION_NAME
    return True


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packing: Packing | VarlenLayout | None = None,
    key_values: KeyValues | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend causally within each sequence: (1, heads, n, head_dim) to (1, n, heads, head_dim)."""
    scale, window, dropout = map(options.get, ("scaling", "sliding_window", "dropout"))
    if packing is None and key_values:
        return key_values.attend(module, query, key, value, scale, window), None
    if packing is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if key_values:
        key_values.keep_prompts(module, key, value)
    if isinstance(packing, VarlenLayout):
        return varlen_attention(query, key, value, packing, scale, window), None
    rows, width = packing.slots.shape

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mask = _causal_mask(query.shape[2], key.shape[2], window, query.device)
        gqa = query.shape[1] != key.shape[1]
        output = scaled_dot_product_attention(
            query, key, value, mask, dropout or 0.0, mask is None, scale=scale, enable_gqa=gqa
        )
        return output.transpose(1, 2)

    if rows == 1:
        return attend(query, key, value), None
    by_token = [states[0].transpose(0, 1) for states in (query, key, value)]
    if packing.lengths and query.device.type in _PER_SEQUENCE_DEVICES:
        each_row = zip(*(states.split(packing.lengths) for states in by_token), strict=True)
        outputs = [attend(*(states.transpose(0, 1)[None] for states in row)) for row in each_row]
        return torch.cat(outputs, 1), None
    if query.device.type in _PER_SEQUENCE_DEVICES:
        own = by_token[0].split([length - shared for shared, length in packing.spans])
        outputs = []
        for queries, slots, (_, length) in zip(own, packing.slots, packing.spans, strict=True):
            if len(queries):
                row = (
                    queries,
                    *(states.index_select(0, slots[:length]) for states in by_token[1:]),
                )
                outputs.append(attend(*(states.transpose(0, 1)[None] for states in row)))
        return torch.cat(outputs, 1), None
    if packing.lengths and not dropout and can_use_varlen(query, key):
        layout = VarlenLayout(packing.bounds, width)
        return varlen_attention(query, key, value, layout, scale, window), None
    # Otherwise unpack to a padded batch. The padding is on the right, so the causal mask hides it.
    output = attend(*(states[packing.slots].transpose(1, 2) for states in by_token))
    return output.flatten(0, 1).index_select(0, packing.real)[None], None


def _causal_mask(
    queries: int, keys: int, window: int | None, device: torch.device
) -> Tensor | None:
    """Return the mask for the last `queries` of `keys` tokens; None if `is_causal` gives it."""
    if queries == keys and (window is None or keys <= window):
        return None
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    return mask.triu(keys - queries + 1 - window) if window else mask


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rows: VarlenLayout,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """Run torch's variable-length kernel: (1, heads, n, head_dim) to (1, n, heads, head_dim)."""
    bounds, width = rows
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    span = (-1 if window is None else window - 1, 0)
    options: Any = {"scale": scale, "window_size": span}
    options |= {"enable_gqa": True} if torch.__version__ >= "2.12" else {}
    output: Any = varlen_attn(q, k, v, bounds, bounds, width, width, **options)
    result: Tensor = output[None]
    return result


def can_use_varlen(query: Tensor, key: Tensor) -> bool:
    """Check that the variable-length kernel works for these (1, heads, n, head_dim) tensors."""
    return query.is_cuda and varlen_matches_sdpa(
        query.device, query.dtype, *query.shape[1::2], key.shape[1]
    )


def supports_varlen(network: PreTrainedModel) -> bool:
    """Check that the variable-length kernel works for a network's attention.

    Args:
        network: Supplies the device, the dtype, and the number and size of the heads.
    Returns:
        True if the network is on CUDA and the kernel passes `varlen_matches_sdpa` there.
    """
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
    """Test on a small input that the variable-length kernel runs and matches ordinary attention."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, count, 12, size) for count in (heads, key_heads, key_heads)]
    states = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    bounds = torch.tensor([0, 5, 12], dtype=torch.int32, device=device)
    for window in (None, 3):
        mask = torch.block_diag(torch.ones(5, 5), torch.ones(7, 7)).tril().triu(1 - (window or 12))
        query, key, value = states
        expected = scaled_dot_product_attention(
            query, key, value, mask.bool().to(device), enable_gqa=True
        )
        try:
            actual = varlen_attention(query, key, value, VarlenLayout(bounds, 7), None, window)
        except (RuntimeError, ValueError, TypeError, NotImplementedError):
            return False
        if not torch.allclose(actual, expected.transpose(1, 2), atol=0.05):
            return False
    return True


class _SkipUnreadTokens:
    """Hooks that run the last block's token-wise layers only on the tokens in `Packing.wanted`."""

    _TOKENWISE_LAYERS = (
        "mlp",
        "attn.c_proj",
        "self_attn.o_proj",
        "self_attn.dense",
        "attention.dense",
    )

    def __init__(self, block: nn.Module) -> None:
        self.packing: Packing | None = None
        for name, layer in block.named_modules():
            if name in ("attn", "self_attn", "attention"):
                # Hook inside the block, so that gradient checkpointing recomputes the same tokens.
                layer.register_forward_pre_hook(self._store_packing, with_kwargs=True)
            if name in self._TOKENWISE_LAYERS:
                layer.register_forward_pre_hook(self._gather)
                layer.register_forward_hook(self._scatter)

    def _store_packing(self, _: nn.Module, __: Any, arguments: dict[str, Any]) -> None:
        packing = arguments.get("packing")
        self.packing = packing if isinstance(packing, Packing) else None

    def _gather(self, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        if self.packing is None or self.packing.wanted is None:
            return inputs
        return (inputs[0].index_select(1, self.packing.wanted),)

    def _scatter(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        if self.packing is None or self.packing.wanted is None:
            return output
        all_tokens = output.new_zeros(1, len(self.packing.real), output.shape[-1])
        return all_tokens.index_copy(1, self.packing.wanted, output)
