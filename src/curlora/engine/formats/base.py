"""What the loop needs from a task, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tokenizers import Tokenizer
from torch import Tensor

from curlora.data.examples import Example, Split, TaskData
from curlora.engine.learner import Learner
from curlora.experiment import Training
from curlora.experiment.training import INPUT_SETTINGS
from curlora.identity import digest
from curlora.progress import Advance, ignore
from curlora.records.types import Predictions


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
    needs_training: ClassVar[bool] = False
    """Whether the task can only be scored once something was trained for it."""

    def __init__(
        self, data: TaskData, training: Training, encoder: Tokenizer, cache: EncodingCache
    ) -> None:
        self.name, self.classes = data.name, data.classes
        self.data, self.training, self.encoder, self._cache = data, training, encoder, cache

    @cached_property
    def rows(self) -> list[Row]:
        """The training rows."""
        return self.encoded(self.data.train)

    def encoded(self, split: Split) -> list[Row]:
        key = digest(self.name, split.digest, self.training.model_dump(include=set(INPUT_SETTINGS)))
        if key not in self._cache:
            self._cache[key] = self.encode(split.examples)
        return self._cache[key]

    def validate(self) -> None:
        """Meet now any row that cannot be encoded, and not after an hour's training."""
        self.encoded(self.data.train)
        self.encoded(self.data.eval)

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
    def logits(self, learner: Learner, rows: Sequence[Row], width: int | None = None) -> Tensor:
        """The outputs that the loss is taken on. `width` is that of the whole, padded batch."""

    @abstractmethod
    def losses(self, learner: Learner, rows: Sequence[Row], width: int | None = None) -> Tensor:
        """One loss for each row."""

    @abstractmethod
    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions: ...

    def eval_batches(self, count: int) -> list[slice]:
        size = self.training.eval_batch_size
        return [slice(start, start + size) for start in range(0, count, size)]


def widest(rows: Sequence[Row]) -> int:
    return max(len(row.tokens) for row in rows)
