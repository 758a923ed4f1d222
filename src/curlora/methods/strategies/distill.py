"""Learning without Forgetting (Li and Hoiem, 2016)."""

import torch
from torch import Tensor

from curlora.config.strategies import DistillSettings
from curlora.evaluation.drift import kl_divergence
from curlora.methods.strategies.base import BuiltIn
from curlora.model.learner import Learner
from curlora.tasks.base import Row, Task
from curlora.tasks.head import HeadTask
from curlora.training.batches import Batch


class Distill(BuiltIn[DistillSettings]):
    """Adds weight x T^2 x the sum over earlier heads of KL(before || now), at temperature T.

    Each head's logits for the new rows are stored before the stage, so no second model runs.
    """

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        known: dict[str, set[str]] = {}
        for task in earlier:
            known.setdefault(task.data.task.head_name, set()).update(task.classes)
        self._before: dict[str, dict[Row, Tensor]] = {name: {} for name in known}
        for task in tasks if known else ():
            assert isinstance(task, HeadTask)
            features = task.features(learner, task.rows)
            for name, classes in known.items():
                logits = learner.heads[name](features).detach()[:, : len(classes)]
                self._before[name].update(zip(task.rows, logits, strict=True))

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        terms = []
        for name, noted in self._before.items():
            before = torch.stack([noted[row] for row in batch.rows])
            now = learner.heads[name](batch.hidden)[:, : before.shape[1]]
            terms.append(
                kl_divergence(
                    before / self.settings.temperature, now / self.settings.temperature
                ).mean()
            )
        if not terms:
            return {}
        return {
            "distill": self.settings.weight
            * self.settings.temperature**2
            * torch.stack(terms).sum()
        }
