"""What one run trains: an adapter on the model, and the classification heads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from curlora.errors import InputError
from curlora.hashing import stream_seed
from curlora.model.backbone import Backbone
from curlora.model.head import Head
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

    def __init__(self, model: Backbone, options: dict[str, Any], seed: int) -> None:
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

    model: Backbone
    adapter: Adapter
    seed: int = 0
    heads: dict[str, Head] = field(default_factory=dict)
    changes_model: bool = True
    may_store_text: bool = True
    title: str = "model"

    @classmethod
    def of(cls, model: Backbone) -> "Learner":
        """Wrap a model to be evaluated as it is, with no adapter of ours and no heads."""
        return cls(model, Adapter(model, {}, seed=0))

    @property
    def language_model(self) -> LanguageModel:
        """The model, for work that needs one that reads left to right."""
        if not isinstance(self.model, LanguageModel):
            raise InputError("This needs a model that writes text, and an encoder does not.")
        return self.model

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
