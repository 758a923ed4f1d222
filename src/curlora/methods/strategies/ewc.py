"""Elastic weight consolidation (Kirkpatrick et al., 2017)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from curlora.engine.batches import Batch
from curlora.engine.formats import Task
from curlora.engine.learner import Learner
from curlora.engine.tensors import Tensors, below, copied, under
from curlora.methods.strategies.base import Strategy


@dataclass
class Ewc(Strategy):
    """Adds weight / 2 x the sum over earlier tasks k and weights i of F_ki (w_i - w_ki)^2.

    F is the mean of the squared gradients of single rows' losses: the empirical diagonal Fisher.
    A sum of parabolas is one parabola, so the state does not grow with the tasks.
    """

    weight: float
    rows: int

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        weights, centres = learner.trainable(), below("centre", self.state)
        self._held = [
            (name, fisher.to(weights[name].device), centres[name].to(weights[name].device))
            for name, fisher in sorted(below("fisher", self.state).items())
            if name in weights
        ]

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        if not self._held:
            return {}
        weights, device = learner.trainable(), learner.model.device
        # A shared head may have grown outputs, which no earlier task has a claim on.
        terms = [
            (fisher * (weights[name][: len(fisher)] - centre).square()).sum().to(device)
            + self.state[f"floor/{name}"]
            for name, fisher, centre in self._held
        ]
        return {"ewc": self.weight / 2 * torch.stack(terms).sum()}

    def after_stage(self, learner: Learner, tasks: list[Task]) -> None:
        for task in tasks:
            weights = copied(dict(learner.trainable()))
            for name, fisher in self._fisher(learner, task).items():
                self._add_parabola(name, fisher, weights[name])

    def _fisher(self, learner: Learner, task: Task) -> Tensors:
        order = torch.randperm(len(task.rows), generator=learner.random(task.name, "fisher"))
        rows = [task.rows[index] for index in order[: self.rows]]
        weights = learner.trainable()
        fisher: Tensors = {}
        with learner.model.training(dropout=False):
            for row in rows:
                loss = task.losses(learner, [row], task.read(learner, [row])).sum()
                if loss.requires_grad:
                    loss.backward()
                for name, weight in weights.items():
                    if weight.grad is not None:
                        fisher[name] = fisher.get(name, 0) + weight.grad.square() / len(rows)
                        weight.grad = None
        return copied(fisher)

    def _add_parabola(self, name: str, fisher: Tensor, centre: Tensor) -> None:
        old_fisher, old_centre = torch.zeros_like(fisher), torch.zeros_like(centre)
        if (old := self.state.get(f"fisher/{name}")) is not None:
            old_fisher[: len(old)], old_centre[: len(old)] = old, self.state[f"centre/{name}"]
        total = old_fisher + fisher
        share = torch.where(total > 0, fisher / total, 1)
        floor = (old_fisher * share * (centre - old_centre).square()).sum()
        self.state.update(
            under("fisher", {name: total})
            | under("centre", {name: torch.lerp(old_centre, centre, share)})
            | under("floor", {name: self.state.get(f"floor/{name}", 0) + floor})
        )
