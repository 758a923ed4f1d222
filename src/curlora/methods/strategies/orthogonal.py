"""O-LoRA (Wang et al., 2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from curlora.engine.batches import Batch
from curlora.engine.formats import Task
from curlora.engine.learner import Learner
from curlora.methods.adapters.peft_adapter import PeftAdapter
from curlora.methods.strategies.base import Strategy


@dataclass
class Orthogonal(Strategy):
    """A new LoRA for each task, summed with the earlier ones, which are frozen.

    Adds weight x the sum over layers of the absolute entries of A_old A_new^T. The paper squares
    them; its authors' code, which this follows, does not.
    """

    weight: float

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        self._pairs = []
        if earlier:
            assert isinstance(learner.adapter, PeftAdapter)
            learner.adapter.grow()
            for layer in learner.adapter.layers.values():
                *old, new = (projection.weight for projection in layer.lora_A.values())
                self._pairs.append((torch.cat(old), new))

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        overlaps = [(old @ new.T).abs().sum().to(learner.model.device) for old, new in self._pairs]
        return {"orthogonal": self.weight * torch.stack(overlaps).sum()} if overlaps else {}
