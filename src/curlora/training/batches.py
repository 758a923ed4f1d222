"""Decide which rows each training step sees, and at what learning rate."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from curlora.config import TrainingConfig
from curlora.model.learner import Learner
from curlora.tasks.base import Row, Task, widest

Extra = TypeVar("Extra")


@dataclass(frozen=True)
class Batch:
    """One step's rows, or a part of them when they do not fit in memory at once.

    Args:
        task: The task that the rows belong to.
        step: The step's number within the stage, from 0.
        whole: All the step's rows. `rows` are those of this part.
        part: Which part this is, from 0.
        parts: How many parts the step is split into.
        hidden: What `task.read` returned for `rows`, with its gradient graph.
    """

    task: Task
    step: int
    whole: Sequence[Row]
    part: int = 0
    parts: int = 1
    hidden: Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def rows(self) -> Sequence[Row]:
        return self.whole[self.part :: self.parts]

    @property
    def share(self) -> float:
        return len(self.rows) / len(self.whole)

    @property
    def width(self) -> int:
        return widest(self.whole)

    def split(self, parts: int) -> list["Batch"]:
        parts = min(parts, len(self.whole))
        return [replace(self, part=part, parts=parts) for part in range(parts)]

    def mean_over(
        self, extras: Sequence[Extra], losses: Callable[[Sequence[Extra]], Tensor]
    ) -> Tensor:
        """Average a loss over a strategy's own rows, splitting them as the batch is split.

        Args:
            extras: The strategy's rows for the whole step.
            losses: Gives a tensor with one loss for each of the rows that it is passed.
        Returns:
            A scalar whose weighted mean over the parts is the mean loss of all `extras`.
        """
        mine = extras[self.part :: self.parts]
        return losses(mine).sum() / (len(extras) * self.share) if mine else torch.zeros(())


def stage_batches(learner: Learner, tasks: Sequence[Task]) -> list[Batch]:
    """List every batch of a stage. Each task has its own epochs; several are interleaved."""
    tasks = [task for task in tasks if task.data.task.spec.has_head or learner.changes_model]
    if not tasks:
        return []
    streams = [_batches_of(learner, task) for task in tasks]
    steps = torch.tensor([task.training.steps(len(task.rows)) for task in tasks])
    turns = torch.arange(len(tasks)).repeat_interleave(steps)
    turns = turns[torch.randperm(len(turns), generator=learner.random("interleaving"))]
    return [Batch(tasks[t], step, next(streams[t])) for step, t in enumerate(turns.tolist())]


def _batches_of(learner: Learner, task: Task) -> Iterator[list[Row]]:
    rows, training = task.rows, task.training
    for epoch in range(training.epochs):
        if training.shuffle:
            order = torch.randperm(len(rows), generator=learner.random(task.name, "order", epoch))
            rows = [task.rows[index] for index in order.tolist()]
        for start in range(0, len(rows), training.batch_size):
            yield rows[start : start + training.batch_size]


def rate_factor(training: TrainingConfig, step: int, steps: int) -> float:
    """Return the share of the full learning rate at `step`, counted from 0."""
    if training.schedule == "constant":
        return 1.0
    warmup = training.warmup(steps)
    if step < warmup:
        return step / warmup
    done = min(1.0, (step - warmup) / max(1, (training.schedule_steps or steps) - warmup))
    return (1 + math.cos(math.pi * done)) / 2 if training.schedule == "cosine" else 1 - done
