"""The interface that every task format implements."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.config import TrainingConfig
from curlora.config.training import INPUT_SETTINGS
from curlora.data.examples import AbsentSplit, Example, Split, TaskData, batched
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.model.backbone import Backbone
from curlora.model.learner import Learner
from curlora.model.tensors import require_finite
from curlora.progress import Advance, ignore
from curlora.runtime import runtime
from curlora.store.measurements import Predictions

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(slots=True, eq=False)
class Row:
    """An example, encoded as tokens."""

    tokens: list[int]
    label: int = -1
    """The index of the row's class in the task's classes, or -1 if it has none."""
    answer: int = 0
    """How many of the last tokens the model is to produce."""
    base_features: Tensor | None = None
    """The base model's hidden state for this row, cached by the controls."""


EncodingCache = dict[str, list[Row]]
"""Shared by an experiment's runs, so that each split is tokenized once."""


class Task(ABC):
    """Base class for a task format, which encodes rows, computes losses and predicts answers.

    A task holds a tokenizer but no model, so it can score any learner.

    Args:
        data: The task's settings and examples.
        training: The task's training settings under one method.
        tokenizer: The tokenizer of the models that the task will be used with.
        cache: Encoded splits to share with other tasks that have the same tokenizer.
    """

    def __init__(
        self,
        data: TaskData,
        training: TrainingConfig,
        tokenizer: ModelTokenizer,
        cache: EncodingCache | None = None,
    ) -> None:
        self.name = data.name
        self.classes = data.classes
        self.data = data
        self.training = training
        self.tokenizer = tokenizer
        self._cache = {} if cache is None else cache

    @classmethod
    @abstractmethod
    def identity(cls, data: TaskData) -> dict[str, Any]:
        """Return the task's settings that training depends on. They are hashed into stage keys."""

    @classmethod
    def scoring_identity(cls, data: TaskData) -> dict[str, Any]:
        """Return the settings that scoring depends on. They are hashed into evaluation keys."""
        return cls.identity(data)

    @cached_property
    def rows(self) -> list[Row]:
        """The training examples, encoded."""
        if isinstance(self.data.train, AbsentSplit):
            raise InputError(f"{self.name}: its training file is gone, and this run needs it.")
        if self.data.unamended and not self.data.train:
            raise InputError(f"{self.name}: `amend` removed all its rows, so it cannot be trained.")
        return self.encoded(self.data.train)

    def encoded(self, split: Split) -> list[Row]:
        """Return a split's examples as rows of tokens, encoding them only if not yet cached."""
        key = digest(self.name, split.digest, self.training.model_dump(include=set(INPUT_SETTINGS)))
        if key not in self._cache:
            self._cache[key] = self.encode(split.examples)
        return self._cache[key]

    def validate(self, model: Backbone) -> list[str]:
        """Check the task before a run on `model`, and return notices for the user.

        Raises:
            InputError: A row or a setting would fail later.
        """
        for split in (self.data.train, self.data.dev, self.data.eval):
            if split and split.examples:
                self.encoded(split)
        return []

    @abstractmethod
    def encode(self, examples: Sequence[Example]) -> list[Row]:
        """Turn examples into rows of tokens: one for each, or several for a long text."""

    def begin_training(self, learner: Learner) -> None:  # noqa: B027
        """Create any weights that the task owns, such as its head, and make them trainable."""

    def rows_to_precompute(self, learner: Learner) -> int:
        """Return how many rows `precompute` still has to pass through the learner's model."""
        return 0

    def precompute(self, learner: Learner, advance: Advance) -> None:  # noqa: B027
        """Compute and cache results that every epoch would repeat. By default, do nothing.

        Args:
            learner: The learner that is about to train.
            advance: Called with the number of rows that each batch finished.
        """

    @abstractmethod
    def read(self, learner: Learner, rows: Sequence[Row], width: int | None = None) -> Tensor:
        """Run the model on rows, and return the hidden states that their loss is taken on.

        Args:
            learner: The model to run.
            rows: Encoded rows of this task.
            width: The length to pad to under `readout: last_position`. By default the longest.
        Returns:
            Shape (rows, hidden size) with a head, and (answer tokens, hidden size) without.
        """

    @abstractmethod
    def logits(self, learner: Learner, hidden: Tensor) -> Tensor:
        """Return logits over the classes or the vocabulary, for the hidden states from `read`."""

    @abstractmethod
    def losses(self, learner: Learner, rows: Sequence[Row], hidden: Tensor) -> Tensor:
        """Return each row's loss.

        Args:
            learner: The model that gave `hidden`.
            rows: Encoded rows of this task.
            hidden: What `read` returned for them.
        Returns:
            Tensor of shape (rows,).
        """

    @abstractmethod
    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        """Answer and score every example of a split.

        Args:
            learner: The model that answers.
            split: The examples.
            advance: Called with the number of rows that each batch finished.
        """

    def map_batches(
        self,
        work: Callable[[Sequence[_Item]], Iterable[_Result]],
        items: Sequence[_Item],
        advance: Advance = ignore,
    ) -> list[_Result]:
        """Split items into evaluation batches, run `work` on each, and concatenate the results.

        Under torchrun the batches are divided among the ranks, and every rank gets all results.

        Args:
            work: Takes one batch, and returns the batch's results.
            items: The rows or examples to process.
            advance: Called with the number of items that each batch finished.
        """
        size = self.training.eval_batch_size
        processes = runtime()
        if self.training.readout == "last_token":  # otherwise, a row's batch decides its padding
            items_per_rank = math.ceil(len(items) / processes.world_size)
            size = min(size, max(1, items_per_rank))
        batches = batched(items, size)
        results = processes.share(lambda batch: list(work(batch)), batches, advance)
        return list(chain.from_iterable(results))


def longest_length(rows: Sequence[Row]) -> int:
    """Return the length in tokens of the longest row."""
    return max(len(row.tokens) for row in rows)


def score_answers(examples: Sequence[Example], answers: list[str]) -> Predictions:
    """Return `Predictions` that score each answer 1 if it equals the example's label, else 0."""
    gold = [example.label for example in examples]
    return Predictions(
        examples=[example.id for example in examples],
        predictions=answers,
        gold=gold,
        scores=np.array([a == b for a, b in zip(answers, gold, strict=True)], dtype=float),
        groups=None if examples[0].group is None else [str(e.group) for e in examples],
    )


def score_logits(examples: Sequence[Example], logits: Tensor, classes: list[str]) -> Predictions:
    """Predict each example's most likely class, and score it against the example's label.

    Args:
        examples: The examples, with their labels.
        logits: Shape (rows, classes).
        classes: The class of each column of `logits`.
    Returns:
        The predictions, with scores of 0 or 1 and the class probabilities.
    """
    logits = require_finite(logits.cpu(), "the logits of the evaluation rows")
    answers = score_answers(examples, [classes[index] for index in logits.argmax(1).tolist()])
    return replace(answers, classes=classes, probabilities=logits.softmax(1).numpy())
