"""`distill`: keep the model's outputs for earlier tasks close to those before this stage."""

from functools import partial

import torch
from torch import Tensor

from curlora.config.strategies import DistillSettings
from curlora.data.examples import spread
from curlora.experiment.methods.strategies.base import BuiltIn
from curlora.model.learner import Learner
from curlora.tasks.base import Row, Task
from curlora.tasks.head import HeadTask
from curlora.training.divergence import kl_divergence
from curlora.training.step import Batch
from curlora.training.teacher_targets import TeacherTargets, distillation_losses, record_teacher


class Distill(BuiltIn[DistillSettings]):
    """Learning without Forgetting (Li and Hoiem, 2016), at temperature T.

    Adds weight x T^2 x the sum over earlier tasks of KL(before || now). While heads are trained,
    each earlier head is asked about the new rows. A task that answers in words has no output of
    its own to ask, so there the earlier tasks' prompts are asked again, without their labels. All
    that is recorded before the stage, so no second model runs.
    """

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        """Record the teacher's outputs, which are those of the model before this stage trains.

        They are the earlier heads' logits on the new rows or, where a task is answered in words,
        teacher targets on a sample of each earlier task's training rows.
        """
        classes_by_head: dict[str, set[str]] = {}
        self._teacher_targets: dict[Task, list[TeacherTargets]] = {}
        for task in earlier:
            if all(isinstance(each, HeadTask) for each in (task, *tasks)):
                classes_by_head.setdefault(task.data.task.head_name, set()).update(task.classes)
            else:
                task.rows  # noqa: B018 - raises if the task's file is gone
                rows = spread(task.data.train.examples, self.settings.rows)
                self._teacher_targets[task] = record_teacher(
                    learner, task, rows, temperature=self.settings.temperature
                )
        self._teacher_logits: dict[str, dict[Row, Tensor]] = {name: {} for name in classes_by_head}
        if not classes_by_head:
            return
        for task in tasks:
            assert isinstance(task, HeadTask)
            features = task.features(learner, task.rows)
            for name, classes in classes_by_head.items():
                logits = learner.heads[name](features).detach()[:, : len(classes)]
                self._teacher_logits[name].update(zip(task.rows, logits, strict=True))

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        """Return the weighted KL divergence from the recorded teacher, or {} in the first stage."""
        terms = []
        for name, recorded in self._teacher_logits.items():
            teacher_logits = torch.stack([recorded[row] for row in batch.rows])
            logits = learner.heads[name](batch.hidden)[:, : teacher_logits.shape[1]]
            terms.append(
                kl_divergence(
                    teacher_logits / self.settings.temperature, logits / self.settings.temperature
                ).mean()
            )
        for task, targets in self._teacher_targets.items():
            random = learner.random(batch.task.name, "distill", task.name, batch.step)
            count = -(-len(batch.whole) // len(self._teacher_targets))
            drawn = [targets[n] for n in torch.randperm(len(targets), generator=random)[:count]]
            losses = partial(
                distillation_losses, learner, task, temperature=self.settings.temperature
            )
            terms.append(batch.mean_over(drawn, losses).to(learner.model.device))
        if not terms:
            return {}
        scale = self.settings.weight * self.settings.temperature**2
        return {"distill": scale * torch.stack(terms).sum()}
