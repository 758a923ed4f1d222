"""A-GEM (Chaudhry et al., 2019): never step in a direction that raises the loss on old rows.

curlora run demo --set 'methods=[lora, {adapter: lora, strategy: examples/a_gem.py:AGem}]'
"""

from dataclasses import dataclass

import torch

import curlora


@dataclass
class AGem(curlora.Strategy):
    size: int = 100  # rows that are remembered of each earlier task
    batch_size: int = 8  # of which each step draws this many

    def before_stage(self, learner, tasks, earlier):
        self.memory = {t: draw(t.rows, self.size, learner.random(t.name, "kept")) for t in earlier}

    def before_update(self, learner, batch):
        if not self.memory:
            return
        losses = []
        for task, kept in self.memory.items():
            rows = draw(kept, self.batch_size, learner.random(task.name, "drawn", batch.step))
            losses.append(task.losses(learner, rows, task.read(learner, rows)))
        old = self.gradients_of(learner, torch.cat(losses).mean())
        pairs = [(w.grad, old[name]) for name, w in learner.adapter.parameters().items()]
        agreement = sum((new * old).sum() for new, old in pairs)
        if agreement < 0:  # take away the part of the gradient that opposes the old one
            length = sum(old.square().sum() for _, old in pairs)
            for new, old in pairs:
                new -= agreement / length * old


def draw(rows, count, random):
    return [rows[index] for index in torch.randperm(len(rows), generator=random)[:count]]
