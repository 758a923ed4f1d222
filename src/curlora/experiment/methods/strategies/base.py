"""The hooks through which every strategy, built in or a user's own, joins the loop."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import Tensor

from curlora.config.strategies import Plain, StrategySettings
from curlora.errors import InputError
from curlora.model.learner import Learner
from curlora.model.tensors import Tensors, add_prefix, strip_prefix
from curlora.tasks.base import Task
from curlora.training.loss_scale import LossScale
from curlora.training.step import Batch, StepHooks

_Settings = TypeVar("_Settings", bound=StrategySettings)
_LOGGED_ALREADY = ("task", "loss", "learning_rate")


class Strategy(StepHooks):
    """Base class of a continual-learning strategy. Override the hooks that you need.

    Unchanged, it is `sequential`: each task is trained in turn. Keep whatever must outlive a stage
    in `self.state`. The hooks of each step are `losses`, `before_update` and `after_update`.
    """

    @cached_property
    def state(self) -> Tensors:
        """Tensors by name, saved with the weights and restored, on the CPU, when a run resumes."""
        return {}

    def stages(self, tasks: Sequence[str]) -> list[list[str]]:
        """Decide which tasks each stage trains. By default, one task in each.

        Args:
            tasks: The tasks' names, in the run's order.
        Returns:
            The names for each stage. Every task must appear exactly once.
        """
        return [[task] for task in tasks]

    def begin(self, learner: Learner) -> None:
        """Hook for setup, called whenever a run starts or resumes. By default it does nothing.

        Args:
            learner: The model, with its adapter as it is before any training.
        """

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        """Called before a stage trains, and again if the stage is resumed.

        Args:
            learner: The model, with the weights that the last stage left.
            tasks: The tasks that this stage trains.
            earlier: The tasks that earlier stages trained, in order.
        """

    def after_stage(self, learner: Learner, tasks: list[Task]) -> None:
        """Called once a stage is trained, before it is saved and scored.

        Args:
            learner: The model, with the stage's final weights.
            tasks: The tasks that the stage trained.
        """

    @contextmanager
    def scoring(self, learner: Learner, task: Task | None) -> Iterator[None]:
        """Load the weights that score `task` inside the context. By default the latest stay.

        Args:
            learner: The model, with the latest weights. Restore them on leaving.
            task: The task about to be scored, or None for perplexity.
        """
        yield

    def stored_parameters(self, learner: Learner) -> int:
        """Return how many parameters must be stored to serve all the tasks trained so far.

        The base model and the heads are not counted. By default this is the adapter's size.

        Args:
            learner: The model, after the latest stage.
        """
        return sum(tensor.numel() for tensor in learner.adapter.state().values())

    def gradients_of(self, learner: Learner, loss: Tensor) -> Tensors:
        """Return the gradient of a further loss, and leave each weight's `grad` as it is.

        Unlike `torch.autograd.grad`, this is right in half precision too.

        Args:
            learner: The model that computed the loss.
            loss: A scalar.
        Returns:
            A gradient for each of `learner.trainable()`, with zeros where the loss has none.
        """
        weights = learner.trainable()
        kept = {name: weight.grad for name, weight in weights.items()}
        for weight in weights.values():
            weight.grad = None
        if loss.requires_grad:
            LossScale(learner).backward(
                lambda scale: (loss.float() * scale).backward(retain_graph=True), weights.values()
            )
        gradients = {}
        for name, weight in weights.items():
            gradients[name] = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.grad = kept[name]
        return gradients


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
        """Return a single stage that trains all the tasks."""
        return [list(tasks)]


class Combined(Strategy):
    """Calls the hooks of several strategies, by name, in turn. With none, it is `sequential`."""

    def __init__(self, parts: dict[str, Strategy]) -> None:
        self.parts = parts

    @property
    def has_own_scoring(self) -> bool:
        """Whether a user's strategy chooses the weights that score each task."""
        users = (part for part in self.parts.values() if not isinstance(part, BuiltIn))
        return any(type(part).scoring is not Strategy.scoring for part in users)

    def saved_state(self) -> Tensors:
        """Return all the strategies' state tensors, each prefixed with its strategy's name."""
        states = (add_prefix(name, part.state) for name, part in self.parts.items())
        return {key: value for state in states for key, value in state.items()}

    def load_state(self, state: Tensors) -> None:
        """Replace each strategy's state with its tensors from a `saved_state` result."""
        for name, part in self.parts.items():
            part.state.clear()
            part.state.update(strip_prefix(name, state))

    def stages(self, tasks: Sequence[str]) -> list[list[str]]:
        """Return the tasks of each stage: one each, unless a strategy groups them otherwise.

        Raises `InputError` if several strategies regroup them, or a task does not appear exactly
        once.
        """
        sequential = super().stages(tasks)
        proposals = [part.stages(tasks) for part in self.parts.values()]
        custom = [proposal for proposal in proposals if proposal != sequential]
        stages = custom[0] if custom else sequential
        is_partition = all(stages) and sorted(n for stage in stages for n in stage) == sorted(tasks)
        if len(custom) > 1 or not is_partition:
            raise InputError(
                f"strategy {', '.join(self.parts)}: the stages must hold each task once, and only "
                "one strategy can decide them."
            )
        return stages

    def begin(self, learner: Learner) -> None:
        """Call each strategy's `begin` hook."""
        for part in self.parts.values():
            part.begin(learner)

    def before_stage(self, learner: Learner, tasks: list[Task], earlier: list[Task]) -> None:
        """Call each strategy's `before_stage` hook."""
        for part in self.parts.values():
            part.before_stage(learner, tasks, earlier)

    def losses(self, learner: Learner, batch: Batch) -> dict[str, Tensor]:
        """Return all the strategies' loss terms. A name in use gets its strategy's as a prefix."""
        terms: dict[str, Tensor] = {}
        for strategy, part in self.parts.items():
            for name, term in _checked_terms(strategy, part.losses(learner, batch)).items():
                is_taken = name in terms or name in _LOGGED_ALREADY
                terms[f"{strategy}.{name}" if is_taken else name] = term
        return terms

    @property
    def has_update_hooks(self) -> bool:
        """Whether any of the strategies has a `before_update` or an `after_update` hook."""
        return any(part.has_update_hooks for part in self.parts.values())

    def before_update(self, learner: Learner, batch: Batch) -> None:
        """Call each strategy's `before_update` hook."""
        for part in self.parts.values():
            part.before_update(learner, batch)

    def after_update(self, learner: Learner, batch: Batch) -> None:
        """Call each strategy's `after_update` hook."""
        for part in self.parts.values():
            part.after_update(learner, batch)

    def after_stage(self, learner: Learner, tasks: list[Task]) -> None:
        """Call each strategy's `after_stage` hook."""
        for part in self.parts.values():
            part.after_stage(learner, tasks)

    @contextmanager
    def scoring(self, learner: Learner, task: Task | None) -> Iterator[None]:
        """Enter every strategy's `scoring` context, so the weights that score `task` are loaded."""
        with ExitStack() as stack:
            for part in self.parts.values():
                stack.enter_context(part.scoring(learner, task))
            yield

    def stored_parameters(self, learner: Learner) -> int:
        """Return the largest parameter count of any strategy, or else the adapter's size."""
        counts = (part.stored_parameters(learner) for part in self.parts.values())
        return max(counts, default=super().stored_parameters(learner))


def _checked_terms(strategy: str, terms: object) -> dict[str, Tensor]:
    """Return what a strategy's `losses` returned, or raise `InputError` if it has another form."""
    if isinstance(terms, dict) and all(
        isinstance(term, Tensor) and term.numel() == 1 for term in terms.values()
    ):
        return terms
    raise InputError(
        f"{strategy}.losses must return a dict of scalar tensors, such as "
        '`{"penalty": distances.sum()}`, or an empty one.'
    )
