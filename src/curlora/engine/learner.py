"""What one run trains: an adapter on the model, and the heads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from curlora.engine.heads import Head
from curlora.engine.language_model import LanguageModel
from curlora.engine.tensors import Tensors
from curlora.identity import stream_seed


class Adapter:
    """The part of the model that trains. In this base class there is none: the frozen control."""

    changes_model: ClassVar[bool] = False
    alters_base_weights: ClassVar[bool] = False
    """Whether the model is of no use to another run afterwards."""
    can_be_disabled = True
    can_be_recorded: ClassVar[bool] = False
    """Whether its layers always run the same kernels, with no randomness, as a CUDA graph needs."""

    def __init__(self, model: LanguageModel, options: dict[str, Any], seed: int) -> None:
        self.model, self.options, self.seed = model, options, seed

    def parameters(self) -> dict[str, nn.Parameter]:
        """What trains now, by name."""
        named = self.model.network.named_parameters()
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def after_step(self) -> None:
        """Called once the optimizer has changed `parameters()`."""

    def peft_config(self) -> dict[str, Any] | None:
        """The settings from which PEFT builds this adapter again, if it is one of PEFT's."""
        return None

    def state(self) -> Tensors:
        """All that the adapter stores, trainable or not. The tensors are live, not copies."""
        return {}

    def load(self, state: Tensors) -> None:
        pass

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """The base model, for a while."""
        yield

    def update_size(self) -> float | None:
        """|delta W| / |W| over the adapted layers, where that can be said."""
        return None

    def remove(self) -> None:
        """Leave the model as it was found."""


@dataclass
class Learner:
    model: LanguageModel
    adapter: Adapter
    seed: int
    heads: dict[str, Head] = field(default_factory=dict)
    may_store_text: bool = True
    """False if no row's text or tokens may reach the run folder."""

    def trainable(self) -> dict[str, nn.Parameter]:
        """All that trains now, heads included, by name."""
        return self.adapter.parameters() | self.trainable_heads()

    def trainable_heads(self) -> dict[str, nn.Parameter]:
        return {
            f"head.{name}.{part}": weight
            for name, head in self.heads.items()
            for part, weight in head.named_parameters()
            if weight.requires_grad
        }

    def random(self, *purpose: str | int) -> torch.Generator:
        """A random stream that depends on the run's seed and on `purpose` alone."""
        return torch.Generator().manual_seed(stream_seed(self.seed, *purpose))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """For library code that draws from torch's global state, which is put back afterwards."""
    on_cpu = device.type == "cpu"
    devices = [] if on_cpu else range(torch.get_device_module(device).device_count())
    with torch.random.fork_rng(devices, device_type=device.type):
        (torch.default_generator if on_cpu else torch).manual_seed(seed)
        yield
