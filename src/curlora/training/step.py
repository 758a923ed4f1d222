"""One training step as a strategy sees it: its rows, and the hooks that it may override."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import torch
from torch import Tensor

from curlora.model.learner import Learner
from curlora.tasks.base import Row, Task, longest_length

Extra = TypeVar("Extra")


@dataclass(frozen=True)
class Batch:
    """The rows of one training step, or a micro-batch of them for one rank or to fit in memory.

    Args:
        task: The task that the rows belong to.
        step: The step's number within the stage, from 0.
        whole: All the step's rows. The `rows` property gives the rows of this part.
        part: The index of this part, from 0.
        parts: How many parts the step is split into.
        hidden: The hidden states that `task.read` returned for `rows`, with their autograd graph.
    """

    task: Task
    step: int
    whole: Sequence[Row]
    part: int = 0
    parts: int = 1
    hidden: Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def rows(self) -> Sequence[Row]:
        """The rows in this part of the step's batch."""
        return self.whole[self.part :: self.parts]

    @property
    def share(self) -> float:
        """The fraction of the step's rows that are in this part."""
        return len(self.rows) / len(self.whole)

    @property
    def width(self) -> int:
        """The length in tokens of the longest row in the whole step, and not just in this part."""
        return longest_length(self.whole)

    def split(self, parts: int) -> list["Batch"]:
        """Return this part split further into at most `parts` micro-batches, none of them empty."""
        total = self.parts * min(parts, len(self.rows))
        return [replace(self, part=n, parts=total) for n in range(self.part, total, self.parts)]

    def mean_over(
        self, extras: Sequence[Extra], losses: Callable[[Sequence[Extra]], Tensor]
    ) -> Tensor:
        """Return this part's loss on a strategy's extra rows, which are split like the batch.

        Args:
            extras: The strategy's rows for the whole step.
            losses: Gives a tensor with one loss for each of the rows that it is passed.
        Returns:
            A scalar whose weighted mean over the parts is the mean loss of all `extras`.
        """
        part_extras = extras[self.part :: self.parts]
        return (
            losses(part_extras).sum() / (len(extras) * self.share)
            if part_extras
            else torch.zeros(())
        )


class StepHooks:
    """What a strategy may do at each training step. By default, nothing."""

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        """Compute terms to add to the task's mean loss.

        Args:
            learner: The model, in training mode.
            batch: The step's `rows` and their `hidden` states. If memory runs out, or several
                processes share the batch, this is called for each part, and the terms are averaged.
        Returns:
            Scalar tensors, by the names that they are logged under.
        """
        return {}

    def before_update(self, learner: Learner, batch: Batch) -> None:
        """Read or change the gradients, before they are clipped and the optimizer uses them.

        Args:
            learner: The model, in training mode. Each weight's `grad` is that of the whole step,
                over all parts and processes, and is not scaled.
            batch: The whole step's rows, without their hidden states.
        """

    def after_update(self, learner: Learner, batch: Batch) -> None:
        """Read or change the weights, just after the optimizer has moved them.

        Args:
            learner: The model. Its weights still have the `grad` that the optimizer used.
            batch: The whole step's rows, without their hidden states.
        """

    @property
    def has_update_hooks(self) -> bool:
        """Whether `before_update` or `after_update` is overridden."""
        own = (type(self).before_update, type(self).after_update)
        return own != (StepHooks.before_update, StepHooks.after_update)
