"""Hand each training step samples of its own from the base model, for `anchor` and `protect`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

SAMPLED_AT_ONCE = 32


@dataclass
class FreshSamples:
    """Has the samples of several steps written at once, for speed.

    Args:
        write: Given the number of the first sample and a count, returns that many. It must seed
            itself by that number, so that a resumed run gets the same ones.
        size: How many a step gets.
    """

    write: Callable[[int, int], list[Any]]
    size: int
    _block: tuple[int, list[Any]] = field(default=(-1, []), init=False)

    def of(self, step: int) -> list[Any]:
        steps = max(1, SAMPLED_AT_ONCE // self.size)
        if (first := step // steps * steps * self.size) != self._block[0]:
            self._block = first, self.write(first, steps * self.size)
        return self._block[1][step % steps * self.size :][: self.size]
