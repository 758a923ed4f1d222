"""Several strategies as one. With none, it is `sequential`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor

from curlora.engine.batches import Batch
from curlora.engine.formats import Task
from curlora.engine.learner import Learner
from curlora.engine.tensors import Tensors, below, under
from curlora.errors import InputError
from curlora.methods.strategies.base import Strategy

_LOGGED_ALREADY = ("task", "loss", "learning_rate")


class Combined(Strategy):
    def __init__(self, parts: dict[str, Strategy]) -> None:
        self.parts = parts

    def saved_state(self) -> Tensors:
        states = (under(name, part.state) for name, part in self.parts.items())
        return {key: value for state in states for key, value in state.items()}

    def load_state(self, state: Tensors) -> None:
        for name, part in self.parts.items():
            part.state.clear()
            part.state.update(below(name, state))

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
