"""Elastic weight consolidation (Kirkpatrick et al., 2017)."""

from functools import partial

import torch
from torch import Tensor

from curlora.config.strategies import EwcSettings
from curlora.experiment.methods.strategies.base import BuiltIn
from curlora.model.learner import Learner
from curlora.model.tensors import Tensors, add_prefix, copied, strip_prefix
from curlora.tasks.base import Task
from curlora.training.loss_scale import LossScale
from curlora.training.step import Batch

_EXACT_ANSWERS = 5


class Ewc(BuiltIn[EwcSettings]):
    """Adds weight / 2 x the sum over earlier tasks k and weights i of F_ki (w_i - w_ki)^2.

    F is the diagonal Fisher information: the squared gradient of a single row's log-likelihood,
    averaged over rows and over the model's own answers. (With the gold answers alone, it all but
    vanishes once the training rows are fitted.)

    A sum of parabolas is one parabola, so the state does not grow with the tasks.
    """

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        """Move the stored Fisher values and penalty centres to the trainable weights' devices."""
        weights = learner.trainable()
        centres = strip_prefix("centre", self.state)
        self._penalties = [
            (name, fisher.to(weights[name].device), centres[name].to(weights[name].device))
            for name, fisher in sorted(strip_prefix("fisher", self.state).items())
            if name in weights
        ]

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        """Return the EWC penalty on the trainable weights, or {} if no earlier task binds them."""
        if not self._penalties:
            return {}
        weights = learner.trainable()
        device = learner.model.device
        # A shared head may have grown outputs, which no earlier task constrains.
        terms = [
            (fisher * (weights[name][: len(fisher)] - centre).square()).sum().to(device)
            + self.state[f"floor/{name}"]
            for name, fisher, centre in self._penalties
        ]
        return {"ewc": self.settings.weight / 2 * torch.stack(terms).sum()}

    def after_stage(self, learner: Learner, tasks: list[Task]) -> None:
        """Estimate each task's Fisher information, and add a penalty around the new weights."""
        for task in tasks:
            weights = copied(dict(learner.trainable()))
            for name, fisher in self._fisher(learner, task).items():
                self._add_penalty(name, fisher, weights[name])

    def _fisher(self, learner: Learner, task: Task) -> Tensors:
        """Return each trainable weight's diagonal Fisher information, on a sample of task rows."""
        random = learner.random(task.name, "fisher")
        order = torch.randperm(len(task.rows), generator=random)
        rows = [task.rows[index] for index in order[: self.settings.rows]]
        weights = learner.trainable()
        scale = LossScale(learner)
        fisher: Tensors = {}
        with learner.model.training(dropout=False):
            for row in rows:
                logits = task.logits(learner, task.read(learner, [row]))
                if not logits.requires_grad:
                    continue
                for direction in _fisher_directions(logits, random):
                    scale.backward(partial(_backward, logits, direction), weights.values())
                    for name, weight in weights.items():
                        if weight.grad is not None:
                            fisher[name] = fisher.get(name, 0) + weight.grad.square() / len(rows)
                            weight.grad = None
        return copied(fisher)

    def _add_penalty(self, name: str, fisher: Tensor, centre: Tensor) -> None:
        """Add the penalty fisher x (w - centre)^2 to the stored penalty of the weight `name`.

        The sum is stored as one quadratic: its curvature, its centre, and its minimum ("floor").
        """
        old_fisher, old_centre = torch.zeros_like(fisher), torch.zeros_like(centre)
        old = self.state.get(f"fisher/{name}")
        if old is not None:
            old_fisher[: len(old)] = old
            old_centre[: len(old)] = self.state[f"centre/{name}"]
        total = old_fisher + fisher
        share = torch.where(total > 0, fisher / total, 1)
        floor = (old_fisher * share * (centre - old_centre).square()).sum()
        self.state.update(
            add_prefix("fisher", {name: total})
            | add_prefix("centre", {name: torch.lerp(old_centre, centre, share)})
            | add_prefix("floor", {name: self.state.get(f"floor/{name}", 0) + floor})
        )


def _backward(logits: Tensor, direction: Tensor, scale: float) -> None:
    """Backpropagate `direction` x `scale` from the logits, keeping the graph for another pass."""
    logits.backward(direction * scale, retain_graph=True)


def _fisher_directions(logits: Tensor, random: torch.Generator) -> Tensor:
    """Return the logit gradients to backpropagate to estimate one row's Fisher information.

    The squares of the resulting weight gradients sum to that row's Fisher. Answer c contributes
    sqrt(p_c) (e_c - p). With many possible answers, one sum of them all with random signs has the
    same expectation.
    """
    p = logits.detach().softmax(-1)
    if p.numel() <= _EXACT_ANSWERS:
        signs = torch.eye(p.numel()).view(-1, *p.shape)
    else:
        signs = torch.randint(2, (1, *p.shape), generator=random) * 2.0 - 1
    weighted = signs.to(p.device) * p.sqrt()
    return weighted - p * weighted.sum(-1, keepdim=True)
