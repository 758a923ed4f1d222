"""The keys and values that a batch has written so far, for attending one new token a row."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

_SPARE = 32  # positions to add when the tensors are full


class KeyValues:
    """Each attention layer's keys and values, as (rows, key heads, positions, head size).

    They are written in place, and never repeated for the query heads that share them.

    Args:
        slots: (rows, width). Where each prompt's tokens are in the packed row.
        lengths: The length of each prompt.
    """

    def __init__(self, slots: Tensor, lengths: list[int]) -> None:
        self._slots, self._lengths = slots, lengths
        self._layers: dict[nn.Module, list[Tensor]] = {}
        self._masks: dict[int | None, Tensor] = {}
        self.positions = torch.empty(0)
        """Where each row's newest token goes."""

    def keep_prompts(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        """Keep a layer's (1, heads, n, head size) keys and values of the packed prompts."""
        slots = self._slots.to(key.device)
        self._layers[layer] = [_widened(each[0][:, slots].transpose(0, 1)) for each in (key, value)]

    def advance(self, going: list[int]) -> list[int]:
        """Drop every row but those in `going`, and make room for one more token in each.

        Args:
            going: The indices of the rows that go on.
        Returns:
            Those indices in their new order. The last rows fill the gaps, so few are copied.
        """
        kept, last = set(going), iter(reversed(going))
        order = [place if place in kept else next(last) for place in range(len(going))]
        self.positions = torch.tensor([self._lengths[r] for r in order], device=self._slots.device)
        self._lengths = [self._lengths[row] + 1 for row in order]
        self._masks.clear()
        moves = [(place, row) for place, row in enumerate(order) if place != row]
        for pair in self._layers.values():
            for index, states in enumerate(pair):
                for place, row in moves:
                    states[place] = states[row]
                is_full = max(self._lengths) > states.shape[2]
                pair[index] = _widened(states[: len(order)]) if is_full else states[: len(order)]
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
        """Attend from each row's new token: (1, heads, rows, size) to (1, rows, heads, size)."""
        keys, values = self._layers[layer]
        rows, width = len(keys), max(self._lengths)
        every, positions = torch.arange(rows, device=key.device), self.positions.to(key.device)
        keys[every, :, positions], values[every, :, positions] = (
            each[0].transpose(0, 1) for each in (key, value)
        )
        if window not in self._masks:
            back = positions[:, None] - torch.arange(width, device=key.device)
            self._masks[window] = ((back >= 0) & (back < (window or width)))[:, None, None]
        # The query heads that share a key head stand in for several queries of it.
        grouped = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1))
        mask = self._masks[window].to(key.device)
        output = scaled_dot_product_attention(
            grouped, keys[:, :, :width], values[:, :, :width], mask, scale=scale
        )
        return output.flatten(1, 2)[None]


def _widened(states: Tensor) -> Tensor:
    return pad(states, (0, 0, 0, _SPARE)).contiguous()
