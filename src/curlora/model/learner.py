"""What one run trains: an adapter on the model, and the classification heads."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from curlora.errors import InputError
from curlora.hashing import stream_seed
from curlora.model.backbone import Backbone
from curlora.model.head import Head
from curlora.model.language_model import LanguageModel
from curlora.model.tensors import Tensors


class UpdateSummary(NamedTuple):
    """What a stage stores about its trained adapter, beside the adapter's own tensors.

    Args:
        size: As `Adapter.update_size` returns it.
        lora: The PEFT config and the weights of an equal LoRA, for an adapter that could not
            otherwise be loaded without the user's code.
    """

    size: float | None
    lora: tuple[dict[str, Any], Tensors] | None = None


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
    saved_under: ClassVar[str] = "adapter"
    """The prefix of its `state` in a file of weights."""

    def __init__(self, model: Backbone, options: dict[str, Any], seed: int) -> None:
        self.model = model
        self.options = options
        self.seed = seed

    def parameters(self) -> dict[str, nn.Parameter]:
        """Return the network's parameters that currently require gradients, by name."""
        named = self.model.network.named_parameters()
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def try_out(self) -> list[str]:
        """Test a new adapter, which is then thrown away, and return notices. By default none."""
        return []

    def after_step(self) -> None:
        """Hook that the trainer calls after each optimizer step. By default it does nothing."""

    def peft_config(self) -> dict[str, Any] | None:
        """Return the settings from which PEFT rebuilds this adapter, or None if not a PEFT one."""
        return None

    def state(self) -> Tensors:
        """Return the adapter's tensors for a checkpoint, trainable or not. They are not copies."""
        return {}

    def load(self, state: Tensors) -> None:
        """Restore the adapter's tensors from a checkpoint that `state` returned."""

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Disable the adapter inside the context, so the model gives base outputs."""
        yield

    def update_size(self) -> float | None:
        """Return the update's relative norm, |delta W| / |W| over the adapted layers, or None.

        None means that this adapter has no such measure.
        """
        return None

    def summarise(self, rows: Iterable[list[int]]) -> UpdateSummary:
        """Return what is stored about the trained adapter. `rows` are some that it trained on."""
        return UpdateSummary(self.update_size())

    def remove(self) -> None:
        """Detach the adapter, leaving the base model."""


@dataclass
class Learner:
    """A model with its adapter and heads: what is trained, scored, and given to strategies.

    Args:
        model: The model that the adapter is attached to.
        adapter: The part of the model that trains.
        seed: The run's seed.
        heads: The classification heads, by name.
        changes_model: False for a control, which trains only heads. Each row's features are then
            computed only once.
        may_store_text: False if no row's text or tokens may reach the run folder.
        title: The learner's name in progress lines.
    """

    model: Backbone
    adapter: Adapter
    seed: int = 0
    heads: dict[str, Head] = field(default_factory=dict)
    changes_model: bool = True
    may_store_text: bool = True
    title: str = "model"

    @classmethod
    def of(cls, model: Backbone) -> "Learner":
        """Return a learner for evaluating `model` unchanged, with no added adapter and no heads."""
        return cls(model, Adapter(model, {}, seed=0))

    @property
    def language_model(self) -> LanguageModel:
        """The model as a `LanguageModel`. Raises `InputError` if the model is an encoder."""
        if not isinstance(self.model, LanguageModel):
            raise InputError("This needs a model that writes text, and an encoder does not.")
        return self.model

    def trainable(self) -> dict[str, nn.Parameter]:
        """Return the adapter's and the heads' parameters that require gradients, by name."""
        return self.adapter.parameters() | self.trainable_heads()

    def trainable_heads(self) -> dict[str, nn.Parameter]:
        """Return the heads' parameters that require gradients, named like `head.NAME.weight`."""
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
