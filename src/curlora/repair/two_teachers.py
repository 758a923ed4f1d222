"""Train a fine-tune towards two teachers: itself on its tasks, and its base everywhere else."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from curlora.config import TrainingConfig
from curlora.data.examples import Example, Split, TaskData
from curlora.model.learner import Learner
from curlora.progress import Advance, ignore
from curlora.store.measurements import Predictions
from curlora.tasks.base import Row, Task
from curlora.training.step import Batch, StepHooks
from curlora.training.teacher_targets import TeacherTargets, distillation_losses, divergences
from curlora.training.trainer import GradientDescent


class DistillationTask(Task):
    """Wraps a task so that its rows are teacher targets, and its loss is KL(teacher || student).

    Args:
        task: The task that the targets were recorded with. It still encodes and predicts.
        targets: The teacher's recorded predictions, which become the training rows.
        training: The settings to train with.
    """

    def __init__(
        self, task: Task, targets: Sequence[TeacherTargets], training: TrainingConfig
    ) -> None:
        super().__init__(task.data, training, task.tokenizer)
        self.task = task
        self.rows = list(targets)

    @classmethod
    def identity(cls, data: TaskData) -> dict[str, Any]:
        """Return the settings that training depends on, as the task's own format defines them."""
        return dict(data.task.spec.load().identity(data))

    def encode(self, examples: Sequence[Example]) -> list[Row]:
        """Tokenize examples as the wrapped task does."""
        return self.task.encode(examples)

    def read(self, learner: Learner, rows: Sequence[Row], width: int | None = None) -> Tensor:
        """Return the wrapped task's hidden states for `rows`, computing a shared prefix once."""
        with learner.model.sharing_prefixes():
            return self.task.read(learner, rows, width)

    def logits(self, learner: Learner, hidden: Tensor) -> Tensor:
        """Return the wrapped task's logits for the hidden states from `read`."""
        return self.task.logits(learner, hidden)

    def losses(self, learner: Learner, rows: Sequence[Row], hidden: Tensor) -> Tensor:
        """Return half of each row's mean KL divergence from its teacher, and half its largest.

        One token often decides whether an answer is right, and the mean alone would dilute it.
        """
        targets: Any = rows
        by_row = divergences(learner, self.task, targets, hidden)
        return torch.stack([(kl.mean() + kl.max()) / 2 for kl in by_row])

    def predict(self, learner: Learner, split: Split, advance: Advance = ignore) -> Predictions:
        """Answer and score a split as the wrapped task does."""
        return self.task.predict(learner, split, advance)


class TwoTeachers(GradientDescent, StepHooks):
    """A trainer that distils from the tasks' teachers and from the base model at once.

    Each step has a batch of one task's teacher targets, and an equal share of the general ones.

    Args:
        learner: The model to train.
        tasks: The tasks, with their teacher targets.
        general: The task that holds the general prompts.
        targets: The base model's teacher targets on the general prompts. Each is used once.
    """

    # The gradients shrink a hundredfold within a few dozen steps, so AdamW must forget quickly.
    betas = (0.7, 0.9)

    def __init__(
        self,
        learner: Learner,
        tasks: Sequence[DistillationTask],
        general: Task,
        targets: Sequence[TeacherTargets],
    ) -> None:
        super().__init__(learner, tasks, self)
        self._general = general
        self._targets = targets

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        """Return the distillation loss on this step's share of the general prompts."""
        rows = len(self._targets) // self.steps
        step_targets = self._targets[batch.step * rows :][:rows]
        losses = partial(distillation_losses, learner, self._general)
        return {"general": batch.mean_over(step_targets, losses)}
