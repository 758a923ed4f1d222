"""The hooks through which every strategy, built in or a user's own, joins the loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from torch import Tensor

from curlora.engine.batches import Batch
from curlora.engine.formats import Task
from curlora.engine.learner import Learner
from curlora.engine.tensors import Tensors


class Strategy:
    """Override what you need. As it stands, this is `sequential`: each task in turn, and no more.

    Whatever has to outlive a stage belongs in `self.state`, which is saved with the weights and
    restored when a run resumes.
    """

    @cached_property
    def state(self) -> Tensors:
        return {}

    def stages(self, tasks: Sequence[str]) -> list[list[str]]:
        """The tasks that each stage trains."""
        return [[task] for task in tasks]

    def begin(self, learner: Learner) -> None:
        """Called with the untrained adapter, whenever a run starts or resumes."""

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        """Called with the weights that the last stage left, and again if the stage is resumed."""

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        """Terms to add to the task's mean loss on `batch.rows`. Each is logged by its name."""
        return {}

    def after_stage(self, learner: Learner, tasks: list[Task]) -> None:
        """Called once the stage is trained, before it is saved and scored."""

    @contextmanager
    def scoring(self, learner: Learner, task: Task | None) -> Iterator[None]:
        """Put in place the weights that score `task`, or perplexity if that is None."""
        yield

    def stored_parameters(self, learner: Learner) -> int:
        """How many numbers, besides the base model and the heads, serve all the tasks so far."""
        return sum(tensor.numel() for tensor in learner.adapter.state().values())
