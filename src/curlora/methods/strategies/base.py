"""The hooks through which every strategy, built in or a user's own, joins the loop."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from torch import Tensor

from curlora.config.strategies import Plain, StrategySettings
from curlora.errors import InputError
from curlora.model.learner import Learner
from curlora.model.tensors import Tensors, add_prefix, strip_prefix
from curlora.tasks.base import Task
from curlora.training.batches import Batch

_Settings = TypeVar("_Settings", bound=StrategySettings)
_LOGGED_ALREADY = ("task", "loss", "learning_rate")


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


@dataclass
class BuiltIn(Strategy, Generic[_Settings]):
    """A strategy that ships in the package.

    Args:
        settings: Its block of the experiment file, validated.
        text: The general text that the settings name, if any.
    """

    settings: _Settings
    text: str | None = None


class Joint(BuiltIn[Plain]):
    """Train all tasks at once: the usual upper bound for continual learning."""

    def stages(self, tasks: Sequence[str]) -> list[list[str]]:
        return [list(tasks)]


class Combined(Strategy):
    def __init__(self, parts: dict[str, Strategy]) -> None:
        self.parts = parts

    def saved_state(self) -> Tensors:
        states = (add_prefix(name, part.state) for name, part in self.parts.items())
        return {key: value for state in states for key, value in state.items()}

    def load_state(self, state: Tensors) -> None:
        for name, part in self.parts.items():
            part.state.clear()
            part.state.update(strip_prefix(name, state))

    def stages(self, tasks: Sequence[str]) -> list[list[str]]:
        plain = super().stages(tasks)
        own = [stages for part in self.parts.values() if (stages := part.stages(tasks)) != plain]
        stages = own[0] if own else plain
        is_partition = all(stages) and sorted(n for stage in stages for n in stage) == sorted(tasks)
        if len(own) > 1 or not is_partition:
            raise InputError(
                f"strategy {', '.join(self.parts)}: the stages must hold each task once, and only "
                "one strategy can decide them."
            )
        return stages

    def begin(self, learner: Learner) -> None:
        for part in self.parts.values():
            part.begin(learner)

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        for part in self.parts.values():
            part.before_stage(learner, tasks, earlier)

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        terms: dict[str, Tensor] = {}
        for strategy, part in self.parts.items():
            for name, term in part.losses(learner, batch).items():
                is_taken = name in terms or name in _LOGGED_ALREADY
                terms[f"{strategy}.{name}" if is_taken else name] = term
        return terms

    def after_stage(self, learner: Learner, tasks: list[Task]) -> None:
        for part in self.parts.values():
            part.after_stage(learner, tasks)

    @contextmanager
    def scoring(self, learner: Learner, task: Task | None) -> Iterator[None]:
        with ExitStack() as stack:
            for part in self.parts.values():
                stack.enter_context(part.scoring(learner, task))
            yield

    def stored_parameters(self, learner: Learner) -> int:
        counts = (part.stored_parameters(learner) for part in self.parts.values())
        return max(counts, default=super().stored_parameters(learner))
