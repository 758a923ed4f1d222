"""What one run trains: an adapter on the model, and the heads."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from curlora.config import TrainingConfig
from curlora.hashing import stream_seed
from curlora.model.language_model import LanguageModel
from curlora.model.tensors import Tensors


class Adapter:
    """The part of the model that trains. In this base class there is none: the frozen control."""

    changes_model: ClassVar[bool] = False
    alters_base_weights: ClassVar[bool] = False
    """Whether the model is of no use to another run afterwards."""
    can_be_disabled = True
    supports_cuda_graphs: ClassVar[bool] = False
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


class Head(nn.Module):
    def __init__(self, classes: Sequence[str], weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.classes = list(classes)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    @classmethod
    def new(cls, classes: Sequence[str], width: int, training: TrainingConfig, seed: int) -> "Head":
        weight, bias = torch.zeros(len(classes), width), torch.zeros(len(classes))
        if training.head_init == "uniform":
            # The draws that `torch.nn.Linear` makes after `torch.manual_seed`.
            random = torch.Generator().manual_seed(
                seed if training.head_seed is None else training.head_seed
            )
            for values in (weight, bias):
                values.uniform_(-1 / math.sqrt(width), 1 / math.sqrt(width), generator=random)
        return cls(classes, weight, bias if training.head_bias else None)

    def extended(self, other: "Head") -> "Head":
        """This head, with `other`'s outputs for the classes that it lacks."""
        added = [index for index, name in enumerate(other.classes) if name not in self.classes]

        def bias(head: Head) -> Tensor:
            return torch.zeros_like(head.weight[:, 0]) if head.bias is None else head.bias.data

        has_bias = self.bias is not None or other.bias is not None
        return Head(
            self.classes + [other.classes[index] for index in added],
            torch.cat([self.weight.data, other.weight.data[added]]),
            torch.cat([bias(self), bias(other)[added]]) if has_bias else None,
        )

    def forward(self, hidden: Tensor) -> Tensor:
        return linear(hidden.to(self.weight), self.weight, self.bias)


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
