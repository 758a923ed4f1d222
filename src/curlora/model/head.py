"""A linear classification head, which can gain classes."""

import math
from collections.abc import Collection, Sequence
from copy import copy
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from curlora.config import TrainingConfig
from curlora.errors import InputError
from curlora.model.tensors import Tensors

NEVER = -1e4
"""The logit of a class for which a fitted head had no rows."""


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
        """Create an untrained head, initialised with zeros or uniform random values.

        Args:
            classes: The class of each output.
            width: The size of the model's hidden state.
            training: Supplies `head_init`, `head_bias` and `head_seed`.
            seed: Seeds the random values, unless `training.head_seed` is set.
        """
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
        """Return a new head with this head's outputs, plus `other`'s outputs for new classes."""
        added = [index for index, name in enumerate(other.classes) if name not in self.classes]

        def bias_or_zeros(head: Head) -> Tensor:
            return torch.zeros_like(head.weight[:, 0]) if head.bias is None else head.bias.data

        has_bias = self.bias is not None or other.bias is not None
        return Head(
            self.classes + [other.classes[index] for index in added],
            torch.cat([self.weight.data, other.weight.data[added]]),
            torch.cat([bias_or_zeros(self), bias_or_zeros(other)[added]]) if has_bias else None,
        )

    def without(self, retired: Collection[str], temperature: float = 1.0) -> Self:
        """Return a head to predict with, which lacks some classes' outputs. It cannot be trained.

        Args:
            retired: The classes to leave out.
            temperature: What the logits are divided by.
        """
        kept = [index for index, name in enumerate(self.classes) if name not in retired]
        if len(kept) == len(self.classes) and temperature == 1:
            return self
        if not kept:
            raise InputError("All the classes of that stage are retired. Choose a later --stage.")
        head = copy(self)
        head.classes = [self.classes[index] for index in kept]
        head._parameters = {
            name: nn.Parameter(values.data[kept] / temperature, requires_grad=False)
            for name, values in self.named_parameters()
        }
        return head

    def state(self) -> Tensors:
        """Return the tensors to save in a checkpoint of the head, by name."""
        return self.state_dict()

    def forward(self, hidden: Tensor) -> Tensor:
        """Map hidden states of shape (rows, width) to logits of shape (rows, classes)."""
        return linear(hidden.to(self.weight), self.weight, self.bias)
