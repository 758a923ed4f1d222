"""Switch a model's own dropout off, without `.eval()`, which also stops gradient checkpointing."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_PROBABILITY = re.compile("dropout|pdrop|layerdrop|jitter")


class Dropout:
    """The dropout that a network has now. An adapter that is added later keeps its own."""

    def __init__(self, network: nn.Module) -> None:
        # Some models keep a probability as a plain attribute, or read it from their configuration.
        self._places = [
            (holder, name, value)
            for holder in (*network.modules(), network.config)
            for name, value in vars(holder).items()
            if isinstance(value, float)
            and value > 0
            and (_PROBABILITY.search(name) or (name == "p" and isinstance(holder, nn.Dropout)))
        ]

    @contextmanager
    def off(self) -> Iterator[None]:
        for holder, name, _ in self._places:
            setattr(holder, name, 0.0)
        try:
            yield
        finally:
            for holder, name, value in self._places:
                setattr(holder, name, value)
