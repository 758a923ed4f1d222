"""One adapter for each task: nothing is forgotten, and storage grows with the tasks."""

from collections.abc import Iterator
from contextlib import contextmanager

from curlora.engine.formats import Task
from curlora.engine.learner import Learner
from curlora.engine.tensors import below, copied, under
from curlora.experiment import file_name
from curlora.methods.strategies.base import Strategy


class Isolated(Strategy):
    def begin(self, learner: Learner) -> None:
        self._untrained = copied(learner.adapter.state())

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        learner.adapter.load(self._untrained)

    def after_stage(self, learner: Learner, tasks: list[Task]) -> None:
        for task in tasks:
            self.state.update(under(file_name(task.name), copied(learner.adapter.state())))

    @contextmanager
    def scoring(self, learner: Learner, task: Task | None) -> Iterator[None]:
        """A task's own adapter; for anything else, the model as it was before training."""
        latest = copied(learner.adapter.state())
        own = below(file_name(task.name), self.state) if task else None
        learner.adapter.load(own or self._untrained)
        try:
            yield
        finally:
            learner.adapter.load(latest)

    def stored_parameters(self, learner: Learner) -> int:
        return sum(tensor.numel() for tensor in self.state.values())
