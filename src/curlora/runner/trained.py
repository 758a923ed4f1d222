"""Train one stage to its end, from its checkpoint if it has one, and store the result."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from curlora.errors import InputError
from curlora.hashing import stream_seed
from curlora.methods.strategies.base import Combined
from curlora.model.learner import Learner, seeded
from curlora.model.tensors import DivergedError, add_prefix, copied, strip_prefix
from curlora.progress import Progress
from curlora.runner.snapshots import Snapshot
from curlora.store import files
from curlora.store.folder import StageFolder, write_json
from curlora.store.types import StageInfo
from curlora.tasks.base import Task
from curlora.training.trainer import Trainer


@dataclass
class StageTraining:
    learner: Learner
    strategy: Combined
    stage: StageFolder
    progress: Progress
    title: str
    checkpoint_seconds: float
    earlier_steps: int

    def __post_init__(self) -> None:
        self._started = time.perf_counter()

    def run(self, kind: type[Trainer], tasks: list[Task], earlier: list[Task]) -> None:
        learner, strategy, device = self.learner, self.strategy, self.learner.model.device
        for head in learner.heads.values():
            head.requires_grad_(False)
        for task in tasks:
            task.begin_training(learner)
            if count := task.rows_to_precompute(learner):
                with self.progress.activity(f"{self.title}: read {task.name}", count) as advance:
                    task.precompute(learner, advance)
        with seeded(stream_seed(learner.seed, tasks[0].name, "before"), device):
            strategy.before_stage(learner, tasks, earlier)

        checkpoint = self._checkpoint()
        if checkpoint:
            checkpoint.restore(learner, strategy)
        trainer = kind(learner, tasks, strategy.losses)
        if checkpoint:
            trainer.load(strip_prefix("trainer", checkpoint.tensors))
            trainer.log, trainer.tokens = checkpoint.notes["log"], checkpoint.notes["tokens"]
            self._started -= checkpoint.notes["seconds"]
        try:
            self._take_steps(trainer)
        except DivergedError:
            self._write_steps(trainer)
            raise

        with seeded(stream_seed(learner.seed, tasks[0].name, "after"), device):
            strategy.after_stage(learner, tasks)
        self._store(trainer)

    def _take_steps(self, trainer: Trainer) -> None:
        title = f"{self.title}: train {' + '.join(self.stage.plan.tasks)}"
        saved, told = time.monotonic(), len(trainer.log)
        with self.progress.activity(title, trainer.steps, len(trainer.log)) as advance:
            while len(trainer.log) < trainer.steps:
                with deferred_interrupts() as interrupts:
                    trainer.step()
                    advance(1)
                    if interrupts or time.monotonic() - saved >= self.checkpoint_seconds:
                        self._write_checkpoint(trainer)
                        saved = time.monotonic()
                    told = self._tell_losses(trainer, told)
        trainer.check()
        self._tell_losses(trainer, told)

    def _tell_losses(self, trainer: Trainer, told: int) -> int:
        for step, entry in enumerate(trainer.log[told : trainer.checked], start=told + 1):
            values = {f"train/{name}": value for name, value in entry.items() if name != "task"}
            self.progress.measured(self.earlier_steps + step, values)
        return trainer.checked

    def _checkpoint(self) -> Snapshot | None:
        if not self.stage.checkpoint_file.exists():
            return None
        try:
            checkpoint = Snapshot.read(self.stage.checkpoint_file)
        except InputError:
            self.progress.say(
                f"{self.stage.checkpoint_file} is damaged, so this task starts again. "
                "Earlier tasks are kept."
            )
            return None
        return checkpoint if checkpoint.notes["key"] == self.stage.plan.key else None

    def _write_checkpoint(self, trainer: Trainer) -> None:
        trainer.check()
        weights = Snapshot.take(self.learner, self.strategy, self.stage.plan.key)
        Snapshot(
            weights.tensors | copied(add_prefix("trainer", trainer.state())),
            weights.notes
            | {"log": trainer.log, "tokens": trainer.tokens, "seconds": self._seconds},
        ).write(self.stage.checkpoint_file)

    def _write_steps(self, trainer: Trainer) -> None:
        names = dict.fromkeys(name for entry in trainer.log for name in entry)
        columns = {name: [entry.get(name) for entry in trainer.log] for name in names}
        files.write_columns(self.stage.steps_file, columns, self.stage.plan.key)

    def _store(self, trainer: Trainer) -> None:
        info = StageInfo(
            key=self.stage.plan.key,
            train_seconds=self._seconds,
            train_tokens=trainer.tokens,
            adapter_parameters=self.strategy.stored_parameters(self.learner),
            update_size=self.learner.adapter.update_size(),
        )
        self._write_steps(trainer)
        Snapshot.take(self.learner, self.strategy, info.key).write(self.stage.weights_file)
        write_json(self.stage.info_file, info)
        self.stage.checkpoint_file.unlink(missing_ok=True)

    @property
    def _seconds(self) -> float:
        return time.perf_counter() - self._started


@contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """Yields the signals received so far, and raises them on leaving. A second does not wait."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def defer(number: int, _: FrameType | None) -> None:
        received.append(number)
        signal.signal(number, previous[number])

    numbers = (signal.SIGINT, signal.SIGTERM)
    handled = [n for n in numbers if signal.getsignal(n) not in (signal.SIG_IGN, None)]
    previous = {int(number): signal.signal(number, defer) for number in handled}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    for number in received:
        signal.raise_signal(number)
