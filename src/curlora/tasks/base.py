"""What the loop needs from a task, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from curlora.config import TrainingConfig
from curlora.config.training import INPUT_SETTINGS
from curlora.data.examples import AbsentSplit, Example, Split, TaskData
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.model.language_model import LanguageModel
from curlora.model.learner import Learner
from curlora.model.tensors import require_finite
from curlora.progress import Advance, ignore
from curlora.store.types import Predictions


@dataclass(slots=True, eq=False)
class Row:
    """An example as the model trains on it."""

    tokens: list[int]
    label: int = -1
    """The index of its class among the task's, if it has one."""
    answer: int = 0
    """How many of the last tokens the model is to produce."""
    base_features: Tensor | None = None
    """The untouched model's read-out, once a control has computed it."""


EncodingCache = dict[str, list[Row]]
"""Shared by an experiment's runs, so that each split is tokenized once."""


class Task(ABC):
    def __init__(
        self, data: TaskData, training: TrainingConfig, model: LanguageModel, cache: EncodingCache
    ) -> None:
        self.name, self.classes = data.name, data.classes
        self.data, self.training, self.model, self._cache = data, training, model, cache

    @classmethod
    @abstractmethod
    def identity(cls, data: TaskData) -> dict[str, Any]:
        """The task's own settings on which training depends."""

    @classmethod
    def scoring_identity(cls, data: TaskData) -> dict[str, Any]:
        """The task's own settings on which scoring depends."""
        return cls.identity(data)

    @cached_property
    def rows(self) -> list[Row]:
        """The training rows."""
        if isinstance(self.data.train, AbsentSplit):
            raise InputError(f"{self.name}: its training file is gone, and this run needs it.")
        return self.encoded(self.data.train)

    def encoded(self, split: Split) -> list[Row]:
        key = digest(self.name, split.digest, self.training.model_dump(include=set(INPUT_SETTINGS)))
        if key not in self._cache:
            self._cache[key] = self.encode(split.examples)
        return self._cache[key]

    def validate(self) -> None:
        """Meet now any row that cannot be encoded, and not after an hour's training."""
        for split in (self.data.train, self.data.dev, self.data.eval):
            if split and split.examples:
                self.encoded(split)

    @abstractmethod
    def encode(self, examples: Sequence[Example]) -> list[Row]: ...

    def begin_training(self, learner: Learner) -> None:  # noqa: B027
        """Make whatever weights the task owns, and let them train."""

    def rows_to_precompute(self, learner: Learner) -> int:
        """How many rows `precompute` has yet to pass through the model."""
        return 0

    def precompute(self, learner: Learner, advance: Advance) -> None:  # noqa: B027
        """Do once the work that every epoch would repeat."""

    @abstractmethod
    def read(self, learner: Learner, rows: Sequence[Row], width: int | None = None) -> Tensor:
        """The hidden states that the loss is taken on. `width` is the whole padded batch's."""

    @abstractmethod
    def logits(self, learner: Learner, hidden: Tensor) -> Tensor:
        """The outputs for each of the states that `read` gave."""

    @abstractmethod
    def losses(self, learner: Learner, rows: Sequence[Row], hidden: Tensor) -> Tensor:
        """One loss for each row, from what `read` gave."""

    @abstractmethod
    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions: ...

    def eval_batches(self, count: int) -> list[slice]:
        size = self.training.eval_batch_size
        return [slice(start, start + size) for start in range(0, count, size)]


def widest(rows: Sequence[Row]) -> int:
    return max(len(row.tokens) for row in rows)


def chosen(examples: Sequence[Example], answers: list[str]) -> Predictions:
    gold = [example.label for example in examples]
    return Predictions(
        examples=[example.id for example in examples],
        predictions=answers,
        gold=gold,
        scores=np.array([a == b for a, b in zip(answers, gold, strict=True)], dtype=float),
        groups=None if examples[0].group is None else [str(e.group) for e in examples],
    )


def classified(examples: Sequence[Example], logits: Tensor, classes: list[str]) -> Predictions:
    logits = require_finite(logits.cpu(), "the logits of the evaluation rows")
    answers = chosen(examples, [classes[index] for index in logits.argmax(1).tolist()])
    return replace(answers, classes=classes, probabilities=logits.softmax(1).numpy())
