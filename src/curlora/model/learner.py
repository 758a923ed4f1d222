"""What one run trains: an adapter on the model, and the classification heads."""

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
    """The part of the model that trains. A subclass attaches itself in its constructor.

    Args:
        model: The frozen model.
        options: The method's values for the `settings` of the adapter's spec.
        seed: The run's seed, from which any random initialisation derives.
    """

    alters_base_weights = False
    """Whether the model must be loaded again before another run uses it."""
    can_be_disabled = True
    """Whether `disabled()` gives exactly the base model."""
    supports_cuda_graphs: ClassVar[bool] = False
    """Whether its layers always run the same kernels, with no randomness."""

    def __init__(self, model: LanguageModel, options: dict[str, Any], seed: int) -> None:
        self.model, self.options, self.seed = model, options, seed

    def parameters(self) -> dict[str, nn.Parameter]:
        """Return the weights that train now, by name."""
        named = self.model.network.named_parameters()
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def after_step(self) -> None:
        """Called after each optimizer step."""

    def peft_config(self) -> dict[str, Any] | None:
        """Return the settings from which PEFT rebuilds this adapter, if it is one of PEFT's."""
        return None

    def state(self) -> Tensors:
        """Return all that must be saved, trainable or not. The tensors are not copies."""
        return {}

    def load(self, state: Tensors) -> None:
        """Restore what `state` returned."""

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Disable the adapter inside the context, so the model gives base outputs."""
        yield

    def update_size(self) -> float | None:
        """Return |delta W| / |W| over the adapted layers, or None if it is undefined."""
        return None

    def remove(self) -> None:
        """Detach the adapter, leaving the base model."""


class Head(nn.Module):
    """A linear classifier on a hidden state, with an output for each named class.

    Args:
        classes: The class of each output.
        weight: Shape (classes, width).
        bias: Shape (classes,), or None.
    """

    def __init__(self, classes: Sequence[str], weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.classes = list(classes)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    @classmethod
    def new(cls, classes: Sequence[str], width: int, training: TrainingConfig, seed: int) -> "Head":
        """Make an untrained head, initialised as the training settings say."""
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
        """Return this head with `other`'s outputs appended for the classes that it lacks."""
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
        """Map states of shape (rows, width) to logits of shape (rows, classes)."""
        return linear(hidden.to(self.weight), self.weight, self.bias)


@dataclass
class Learner:
    """A model with its adapter and heads: what is trained, scored, and given to strategies.

    Args:
        model: The model that the adapter is attached to.
        adapter: The part of the model that trains.
        seed: The run's seed.
        heads: The classification heads, by name.
        changes_model: False for a control. Its rows' features are then computed only once.
        may_store_text: False if no row's text or tokens may reach the run folder.
        title: What progress lines call it.
    """

    model: LanguageModel
    adapter: Adapter
    seed: int = 0
    heads: dict[str, Head] = field(default_factory=dict)
    changes_model: bool = True
    may_store_text: bool = True
    title: str = "model"

    @classmethod
    def of(cls, model: LanguageModel) -> "Learner":
        """Wrap a model to be evaluated as it is, with no adapter of ours and no heads."""
        return cls(model, Adapter(model, {}, seed=0))

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the weights that train now, heads included, by name."""
        return self.adapter.parameters() | self.trainable_heads()

    def trainable_heads(self) -> dict[str, nn.Parameter]:
        return {
            f"head.{name}.{part}": weight
            for name, head in self.heads.items()
            for part, weight in head.named_parameters()
            if weight.requires_grad
        }

    def random(self, *purpose: str | int) -> torch.Generator:
        """Return a random generator that gives the same draws when a run is resumed.

        Args:
            *purpose: Names the stream, as in `random("replay", batch.step)`. The draws depend on
                this and on the run's seed alone.
        """
        return torch.Generator().manual_seed(stream_seed(self.seed, *purpose))
