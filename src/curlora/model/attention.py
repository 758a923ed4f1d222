"""Attention for packed batches. It is the only layer that must keep packed sequences apart."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from curlora.model.key_values import JoinedCaches, KVCache
from curlora.model.packing import Packing, VarlenLayout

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
_ATTENTION_NAME = "curlora_packed"


def enable_packing(network: PreTrainedModel) -> bool:
    """Make a network accept the arguments from `pack`. Calls without them are unaffected.

    Args:
        network: Changed in place: its attention is replaced, and its last block gets hooks.
    Returns:
        False, with nothing changed, if it runs remote code or is not in `PACKED_FAMILIES`.
    """
    if not use_packed_attention(network):
        return False
    body: Any = network.base_model
    blocks = body.h if network.config.model_type == "gpt2" else body.layers
    _SkipUnreadTokens(blocks[-1])
    return True


def use_packed_attention(network: PreTrainedModel) -> bool:
    """Switch a network's attention to `packed_attention`, and return whether that was possible.

    Unlike `enable_packing`, this adds no hooks, so restoring `_attn_implementation` undoes it. A
    network that runs remote code, or is not in `PACKED_FAMILIES`, is left unchanged.
    """
    config = network.config
    is_remote = not type(network).__module__.startswith("transformers.")
    if config.model_type not in PACKED_FAMILIES or is_remote:
        return False
    AttentionInterface.register(_ATTENTION_NAME, packed_attention)
    AttentionMaskInterface.register(_ATTENTION_NAME, sdpa_mask)
    config._attn_implementation = _ATTENTION_NAME
    return True


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packing: Packing | VarlenLayout | None = None,
    key_values: KVCache | JoinedCaches | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Compute causal attention separately within each sequence of a packed row.

    Transformers calls this as an attention implementation. Without `packing` or `key_values`, it is
    ordinary scaled dot-product attention.

    Args:
        module: The attention layer.
        query: Shape (1, heads, n, head_dim).
        key: Shape (1, key heads, n, head_dim).
        value: Shaped like `key`.
        attention_mask: Used only for a batch that is not packed.
        packing: Where each sequence lies in the packed row.
        key_values: The cache for generation. With `packing`, the prompts' keys and values are
            stored in the cache. Without `packing`, each row's new token attends to the cache.
        **options: Transformers' options, such as `scaling`, `sliding_window` and `dropout`.
    Returns:
        The output, of shape (1, n, heads, head_dim), and None in place of the attention weights.
    """
    scale, window, dropout = map(options.get, ("scaling", "sliding_window", "dropout"))
    if packing is None and key_values:
        return key_values.attend(module, query, key, value, scale, window), None
    if packing is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if isinstance(key_values, KVCache):
        key_values.keep_prompts(module, key, value)
    if isinstance(packing, VarlenLayout):
        return varlen_attention(query, key, value, packing, scale, window), None
    rows, width = packing.slots.shape

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Run attention, causal unless `mask` is given, and put the token axis before heads."""
        gqa = query.shape[1] != key.shape[1]
        output = scaled_dot_product_attention(
            query, key, value, mask, dropout or 0.0, mask is None, scale=scale, enable_gqa=gqa
        )
        return output.transpose(1, 2)

    groups = packing.groups
    if groups:
        queries = _split(query, groups.query_counts)
        keys, values = (_split(each, groups.key_counts, groups.keys) for each in (key, value))
        outputs = list(map(attend, queries, keys, values, groups.masks(window)))
        output = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
        return output, None
    mask = None
    if window is not None and width > window:
        mask = torch.ones(width, width, dtype=torch.bool, device=query.device)
        mask = mask.tril().triu(1 - window)
    if rows == 1:
        return attend(query, key, value, mask), None
    if not (packing.shares or dropout) and can_use_varlen(query, key):
        layout = VarlenLayout(packing.bounds, width)
        return varlen_attention(query, key, value, layout, scale, window), None
    # Otherwise unpack to a padded batch. The padding is on the right, so the causal mask hides it.
    query, key, value = (
        states[0].transpose(0, 1)[packing.slots].transpose(1, 2) for states in (query, key, value)
    )
    return attend(query, key, value, mask).flatten(0, 1).index_select(0, packing.real)[None], None


def _split(states: Tensor, counts: list[int], chosen: Tensor | None = None) -> list[Tensor]:
    """Split (1, heads, n, head_dim) states along the token axis into groups of `counts` tokens.

    If `chosen` is given, the tokens at those indices are gathered first.
    """
    by_token = states.transpose(1, 2)  # as they lie in memory, so that gradients are joined fast
    if chosen is not None:
        by_token = by_token.index_select(1, chosen)
    return [group.transpose(1, 2) for group in by_token.split(counts, 1)]


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    rows: VarlenLayout,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """Compute causal attention over a packed row with torch's variable-length kernel.

    Args:
        query: Shape (1, heads, n, head_dim).
        key: Shape (1, key heads, n, head_dim).
        value: Shaped like `key`.
        rows: Where each sequence starts and ends in the packed row.
        scale: Multiplies the attention scores. None means 1 / sqrt(head_dim).
        window: The size of the sliding window, or None for full attention.
    Returns:
        Tensor of shape (1, n, heads, head_dim).
    """
    bounds, width = rows
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    span = (-1 if window is None else window - 1, 0)
    options: Any = {"scale": scale, "window_size": span}
    options |= {"enable_gqa": True} if torch.__version__ >= "2.12" else {}
    output: Any = varlen_attn(q, k, v, bounds, bounds, width, width, **options)
    result: Tensor = output[None]
    return result


def can_use_varlen(query: Tensor, key: Tensor) -> bool:
    """Return whether the variable-length kernel works for this query and key, which needs CUDA.

    Args:
        query: Shape (1, heads, n, head_dim).
        key: Shape (1, key heads, n, head_dim).
    """
    return query.is_cuda and varlen_matches_sdpa(
        query.device, query.dtype, *query.shape[1::2], key.shape[1]
    )


def supports_varlen(network: PreTrainedModel) -> bool:
    """Return whether the variable-length kernel works for a network's attention.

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
    """Return whether the variable-length kernel runs and matches ordinary attention.

    The test uses a small random input, with and without a sliding window. The result is cached.

    Args:
        device: Where to run the test.
        dtype: The dtype of the queries, keys and values.
        heads: The number of query heads.
        size: The size of each head.
        key_heads: The number of key and value heads.
    """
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
        """Remember the current batch's `Packing`, from the attention layer's keyword arguments."""
        packing = arguments.get("packing")
        self.packing = packing if isinstance(packing, Packing) else None

    def _gather(self, _: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
        """Reduce a layer's input to the tokens whose final hidden states will be read."""
        if self.packing is None or self.packing.wanted is None:
            return inputs
        return (inputs[0].index_select(1, self.packing.wanted),)

    def _scatter(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        """Expand a layer's output back to all packed tokens, with zeros for the skipped tokens."""
        if self.packing is None or self.packing.wanted is None:
            return output
        all_tokens = output.new_zeros(1, len(self.packing.real), output.shape[-1])
        return all_tokens.index_copy(1, self.packing.wanted, output)
