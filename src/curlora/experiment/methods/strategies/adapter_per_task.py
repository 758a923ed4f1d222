"""The strategies that give each task its own adapter: `isolated` and `orthogonal`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from curlora.checkpoints.peft_adapter import PeftAdapter
from curlora.config import file_name
from curlora.config.strategies import OrthogonalSettings, Plain
from curlora.experiment.methods.strategies.base import BuiltIn
from curlora.model.learner import Learner
from curlora.model.tensors import add_prefix, copied, strip_prefix
from curlora.tasks.base import Task
from curlora.training.step import Batch


class Isolated(BuiltIn[Plain]):
    """Trains a new adapter for each task, so nothing is forgotten but storage keeps growing."""

    def begin(self, learner: Learner) -> None:
        """Keep a copy of the untrained adapter, from which every task starts."""
        self._untrained = copied(learner.adapter.state())

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        """Reset the adapter to its untrained weights."""
        learner.adapter.load(self._untrained)

    def after_stage(self, learner: Learner, tasks: list[Task]) -> None:
        """Save a copy of the trained adapter under the name of each of the stage's tasks."""
        for task in tasks:
            self.state.update(add_prefix(file_name(task.name), copied(learner.adapter.state())))

    @contextmanager
    def scoring(self, learner: Learner, task: Task | None) -> Iterator[None]:
        """Load the adapter trained on `task` inside the context, or else the untrained adapter."""
        latest = copied(learner.adapter.state())
        task_adapter = strip_prefix(file_name(task.name), self.state) if task else None
        learner.adapter.load(task_adapter or self._untrained)
        try:
            yield
        finally:
            learner.adapter.load(latest)

    def stored_parameters(self, learner: Learner) -> int:
        """Return the total number of parameters in all the tasks' saved adapters."""
        return sum(tensor.numel() for tensor in self.state.values())


class Orthogonal(BuiltIn[OrthogonalSettings]):
    """O-LoRA (Wang et al., 2023): a new LoRA for each task, summed with the frozen earlier ones.

    Adds weight x the sum over layers of the absolute entries of A_old A_new^T. The paper squares
    them; its authors' code, which this follows, does not.
    """

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        """After the first stage, add a new LoRA, and pair each layer's old and new A matrices."""
        self._pairs = []
        if earlier:
            assert isinstance(learner.adapter, PeftAdapter)
            learner.adapter.add_adapter()
            for layer in learner.adapter.layers.values():
                *old, new = (projection.weight for projection in layer.lora_A.values())
                self._pairs.append((torch.cat(old), new))

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        """Return the penalty on the overlap of old and new A matrices, or {} in stage 1."""
        overlaps = [(old @ new.T).abs().sum().to(learner.model.device) for old, new in self._pairs]
        if not overlaps:
            return {}
        return {"orthogonal": self.settings.weight * torch.stack(overlaps).sum()}
