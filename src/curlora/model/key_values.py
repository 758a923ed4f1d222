"""The key-value cache for generating one token per row after a packed pass over the prompts."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

_SPARE_POSITIONS = 32  # positions to add when the tensors are full


class KVCache:
    """A key-value cache. Each layer's tensors have shape (rows, key heads, positions, head size).

    The tensors are updated in place, and never repeated for the query heads that share a key head.

    Args:
        slots: (rows, width). The index in the packed row of each prompt's tokens.
        lengths: The length of each prompt.
        most_new: The most tokens that will be added to a row.
        shared: The length of a prefix that all the prompts have. It is stored once, and not by row.
    """

    def __init__(self, slots: Tensor, lengths: list[int], most_new: int, shared: int) -> None:
        self._spare = min(most_new, _SPARE_POSITIONS)
        self._shared = shared
        self._slots = slots
        self._lengths = [length - shared for length in lengths]
        self.size = shared + len(lengths) * (max(self._lengths) + self._spare)
        """The positions that each layer has room for, over all rows."""
        self._layers: dict[nn.Module, list[Tensor]] = {}
        self._prefixes: dict[nn.Module, list[Tensor]] = {}
        self._masks: dict[int | None, Tensor] = {}
        self.positions = torch.empty(0)
        """The position of each row's newest token."""

    def keep_prompts(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        """Unpack one layer's keys and values for the prompts, and store them in the cache.

        Args:
            layer: The attention module.
            key: The packed prompts' keys, of shape (1, key heads, n, head size).
            value: The packed prompts' values, of the same shape.
        """
        slots = self._slots.to(key.device)
        prefix, own = slots[0, : self._shared], slots[:, self._shared :]
        self._prefixes[layer] = [each[0][:, prefix] for each in (key, value)]
        self._layers[layer] = [
            self._with_spare_positions(each[0][:, own].transpose(0, 1)) for each in (key, value)
        ]

    def advance(self, going: list[int]) -> list[int]:
        """Drop finished rows from the cache, and make room for one more token in each other row.

        Args:
            going: The indices of the rows that are still generating, in ascending order.
        Returns:
            The same indices in the cache's new order. The last rows are moved into the gaps, so
            that few rows are copied.
        """
        kept = set(going)
        rows_from_end = iter(reversed(going))
        order = [place if place in kept else next(rows_from_end) for place in range(len(going))]
        positions = [self._shared + self._lengths[row] for row in order]
        self.positions = torch.tensor(positions, device=self._slots.device)
        self._lengths = [self._lengths[row] + 1 for row in order]
        self._masks.clear()
        is_full = max(self._lengths) > next(iter(self._layers.values()))[0].shape[2]
        if is_full:
            self.size = self._shared + len(order) * (max(self._lengths) + self._spare)
        moves = [(place, row) for place, row in enumerate(order) if place != row]
        for pair in self._layers.values():
            for index, states in enumerate(pair):
                for place, row in moves:
                    states[place] = states[row]
                left = states[: len(order)]
                pair[index] = self._with_spare_positions(left) if is_full else left
        return order

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        """Cache each row's new key and value, and compute attention for the row's new token.

        Args:
            layer: The attention module.
            query: The new tokens' queries, of shape (1, heads, rows, head size).
            key: The new tokens' keys, of shape (1, key heads, rows, head size).
            value: The new tokens' values, shaped like `key`.
            scale: Multiplies the attention scores. None means 1 / sqrt(head size).
            window: The size of the sliding window, or None for full attention.
        Returns:
            Tensor of shape (1, rows, heads, head size).
        """
        keys, values = self._layers[layer]
        width = max(self._lengths)
        rows = torch.arange(len(keys), device=key.device)
        positions = self.positions.to(key.device)
        places = positions - self._shared
        keys[rows, :, places] = key[0].transpose(0, 1)
        values[rows, :, places] = value[0].transpose(0, 1)
        if window not in self._masks:
            total = self._shared + width
            distance = positions[:, None] - torch.arange(total, device=key.device)
            self._masks[window] = ((distance >= 0) & (distance < (window or total)))[:, None, None]
        # The query heads that share a key head are treated as several queries to that head.
        grouped = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1))
        mask = self._masks[window].to(key.device)
        own = [keys[:, :, :width], values[:, :, :width]]
        if self._shared:
            output = _attend_after_prefix(grouped, self._prefixes[layer], own, mask, scale)
        else:
            output = scaled_dot_product_attention(grouped, own[0], own[1], mask, scale=scale)
        return output.flatten(1, 2)[None]

    def _with_spare_positions(self, states: Tensor) -> Tensor:
        """Return a copy of cached keys or values, with zeroed room for more positions."""
        return pad(states, (0, 0, 0, self._spare)).contiguous()


def _attend_after_prefix(
    query: Tensor, prefix: list[Tensor], own: list[Tensor], mask: Tensor, scale: float | None
) -> Tensor:
    """Compute attention over a prefix that all rows share, followed by each row's own positions.

    The prefix is read once for all the rows. Scores are in float32, as in torch's own kernels,
    since some models' scores are too large for half precision.

    Args:
        query: (rows, key heads, queries to a head, head size).
        prefix: The shared keys and values, each (key heads, shared positions, head size).
        own: The rows' own keys and values, each (rows, key heads, own positions, head size).
        mask: (rows, 1, 1, all positions). True where a row may attend.
        scale: Multiplies the attention scores. None means 1 / sqrt(head size).
    """
    scaled = query.float() * (query.shape[-1] ** -0.5 if scale is None else scale)
    on_prefix = torch.einsum("rhqd,hpd->rhqp", scaled, prefix[0].float())
    scores = torch.cat([on_prefix, scaled @ own[0].float().mT], -1)
    weights = scores.masked_fill_(~mask, -torch.inf).softmax(-1).to(query.dtype)
    shared = prefix[0].shape[1]
    from_prefix = torch.einsum("rhqp,hpd->rhqd", weights[..., :shared], prefix[1])
    return from_prefix + weights[..., shared:] @ own[1]


class JoinedCaches:
    """Several caches whose rows take a step together, in the order of the caches."""

    def __init__(self, caches: list[KVCache]) -> None:
        self._caches = caches
        self._counts = [len(cache.positions) for cache in caches]
        self.positions = torch.cat([cache.positions for cache in caches])
        """The position of each row's newest token."""

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        """Call `KVCache.attend` on each cache's own rows, and join the outputs."""
        parts = (states.split(self._counts, 2) for states in (query, key, value))
        outputs = [
            cache.attend(layer, own_query, own_key, own_value, scale, window)
            for cache, own_query, own_key, own_value in zip(self._caches, *parts, strict=True)
        ]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
