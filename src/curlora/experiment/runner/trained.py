"""The source of weights for `curlora run`: train each stage, with checkpoints, and store it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from curlora.checkpoints.snapshots import Snapshot
from curlora.config import Run
from curlora.data.examples import spread
from curlora.errors import InputError, LostProcessError
from curlora.experiment.methods.strategies.base import Combined
from curlora.experiment.runner.protocol import WeightSource
from curlora.experiment.runner.resources import RunResources
from curlora.hashing import stream_seed
from curlora.model.learner import Learner
from curlora.model.tensors import DivergedError, add_prefix, copied, seeded, strip_prefix
from curlora.progress import Progress
from curlora.runtime import in_first_process, runtime
from curlora.store import files, ownership
from curlora.store.files import write_record
from curlora.store.run_records import BARE, StageInfo
from curlora.store.writer import RunWriter
from curlora.tasks.base import Task
from curlora.training.loop import train_with_checkpoints
from curlora.training.trainer import Trainer

_SAMPLED_ROWS = 16  # of each task, on which a user's adapter must prove linear


class Trained(WeightSource):
    """Weights that this run trains, one stage after another, on the shared base model.

    Args:
        resources: The base model and the data.
        run: The method and seed.
        tasks: The experiment's tasks under that method, by name.
        writer: The run's folder.
        checkpoint_seconds: How often training is saved within a stage.
    """

    def __init__(
        self,
        resources: RunResources,
        run: Run,
        tasks: dict[str, Task],
        writer: RunWriter,
        checkpoint_seconds: float,
    ) -> None:
        super().__init__()
        self._resources = resources
        self._run = run
        self._tasks = tasks
        self._writer = writer
        self._checkpoint_seconds = checkpoint_seconds
        self._strategy = resources.strategy(run.method)
        self._loaded_stage = 0

    def train(self, stage: int) -> None:
        """Train the tasks of `stage`, starting from the previous stage, and store the weights."""
        planned = [[self._tasks[n] for n in each.plan.tasks] for each in self._writer.stages]
        training = StageTraining(
            self._learner_after(stage - 1),
            self._strategy,
            self._writer,
            stage,
            self._checkpoint_seconds,
        )
        earlier = [task for tasks in planned[:stage] for task in tasks]
        training.run(self._run.method.spec.load_trainer(), planned[stage], earlier)
        self._loaded_stage = stage

    @contextmanager
    def load(self, stage: int, task: str | None) -> Iterator[Learner]:
        """Yield the model after `stage`, with the weights that the strategy picks for `task`."""
        if stage in (BARE, 0):
            yield self._keep_open(stage, partial(self._untrained, stage))
            return
        learner = self._learner_after(stage)
        with self._strategy.scoring(learner, self._tasks[task] if task else None):
            yield learner

    @contextmanager
    def _untrained(self, stage: int) -> Iterator[Learner]:
        """Yield the model before training: with any `start_from` at stage 0, but not at `BARE`."""
        # Without a new adapter: runs share these scores, and some adapters round the weights.
        start = None if stage == BARE else self._resources.starting_point(self._run.method)
        with self._resources.restored(start.snapshot if start else Snapshot.empty()) as learner:
            learner.title = self._writer.info.title
            yield learner

    @contextmanager
    def _begin(self, stage: int) -> Iterator[Learner]:
        """Attach the run's adapter, start its strategies, and yield the `Learner` to train.

        The number of trainable parameters is saved in the run's record. `stage` is the stage whose
        weights will be loaded next.
        """
        writer, info = self._writer, self._writer.info
        # Stored weights replace the adapter's start, and the first task's file may be gone by then.
        needs_start = stage == 0 or info.traits.is_isolated
        first = [self._tasks[name] for name in info.stages[0].tasks] if needs_start else []
        with self._resources.learner(self._run.method, self._run.seed, first) as learner:
            learner.title = info.title
            learner.may_store_text = writer.store_text
            weights = learner.adapter.parameters().values()
            info.trainable_parameters = sum(weight.numel() for weight in weights)
            runtime().once(partial(writer.folder.write_run_info, info))
            self._strategy.begin(learner)
            self._loaded_stage = 0
            yield learner

    def _learner_after(self, stage: int) -> Learner:
        """Return the learner with the weights of `stage`, read from disk unless already loaded."""
        learner = self._keep_open("trained", partial(self._begin, stage))
        if self._loaded_stage != stage:
            weights = self._read_weights(stage)
            weights.restore(learner)
            self._strategy.load_state(weights.strategy_state)
            self._loaded_stage = stage
        return learner

    @in_first_process
    def _read_weights(self, stage: int) -> Snapshot:
        """Read a stage's stored weights. Raise `InputError` if they were not kept."""
        file = self._writer.stages[stage].weights_file
        if not file.exists():
            raise InputError(
                f"{file} is needed and was not kept. Delete {file.parent.parent} to train this run "
                "again."
            )
        return Snapshot.read(file)


def begin_stage(
    learner: Learner, strategy: Combined, tasks: list[Task], earlier: list[Task], progress: Progress
) -> None:
    """Make a stage's `tasks` ready to train, and call the strategies' `before_stage`."""
    for head in learner.heads.values():
        head.requires_grad_(False)
    for task in tasks:
        task.begin_training(learner)
        count = task.rows_to_precompute(learner)
        if count:
            with progress.activity(f"{learner.title}: read {task.name}", count) as advance:
                task.precompute(learner, advance)
    with seeded(stream_seed(learner.seed, tasks[0].name, "before"), learner.model.device):
        strategy.before_stage(learner, tasks, earlier)


@dataclass
class StageTraining:
    """Trains one stage to its end, resuming from any checkpoint, and stores the result.

    Args:
        learner: The model, with the weights that the previous stage left.
        strategy: The method's strategies.
        writer: The run's folder.
        number: The stage's number, from 1.
        checkpoint_seconds: How often a checkpoint is saved during training.
    """

    learner: Learner
    strategy: Combined
    writer: RunWriter
    number: int
    checkpoint_seconds: float

    def __post_init__(self) -> None:
        self.stage = self.writer.stages[self.number]
        self.progress = self.writer.progress
        self._earlier_steps = self.writer.steps_until(self.number - 1)
        self._started = time.perf_counter()
        self._processes = runtime().world_size

    def run(self, trainer_class: type[Trainer], tasks: list[Task], earlier: list[Task]) -> None:
        """Train the stage, resuming from any checkpoint, and store its weights and loss log.

        Args:
            trainer_class: The method's trainer.
            tasks: The tasks that this stage trains.
            earlier: The tasks that earlier stages trained, in order.
        """
        learner, strategy = self.learner, self.strategy
        begin_stage(learner, strategy, tasks, earlier, self.progress)

        checkpoint = self._read_checkpoint()
        if checkpoint:
            checkpoint.restore(learner)
            strategy.load_state(checkpoint.strategy_state)
        trainer = trainer_class(learner, tasks, strategy)
        if checkpoint:
            trainer.load(strip_prefix("trainer", checkpoint.tensors))
            trainer.log = checkpoint.notes["log"]
            trainer.tokens = checkpoint.notes["tokens"]
            self._started -= checkpoint.notes["seconds"]
            self._processes = max(self._processes, checkpoint.notes.get("processes", 1))
        try:
            self._take_steps(trainer)
        except DivergedError:
            self._write_steps(trainer)
            raise

        with seeded(stream_seed(learner.seed, tasks[0].name, "after"), learner.model.device):
            strategy.after_stage(learner, tasks)
        self._store(trainer)

    def _take_steps(self, trainer: Trainer) -> None:
        """Run the remaining training steps, with a progress bar, loss logging and checkpoints."""
        title = f"{self.learner.title}: train {' + '.join(self.stage.plan.tasks)}"
        reported = len(trainer.log)

        @contextmanager
        def around_step() -> Iterator[None]:
            """Wrap one step: log its losses, or save a checkpoint if a process is lost."""
            nonlocal reported
            with self._checkpointing_on_lost_process(trainer):
                yield
                reported = self._report_losses(trainer, reported)

        save = partial(self._write_checkpoint, trainer)
        with self.progress.activity(title, trainer.steps, len(trainer.log)) as advance:
            train_with_checkpoints(trainer, advance, save, self.checkpoint_seconds, around_step)
        self._report_losses(trainer, reported)

    @contextmanager
    def _checkpointing_on_lost_process(self, trainer: Trainer) -> Iterator[None]:
        """Save a checkpoint, and re-raise, if another process is lost inside the context.

        Every process has the state of the last complete step, so any survivor can save it.
        """
        try:
            yield
        except LostProcessError:
            if self.stage.path.parent.is_dir():  # on another machine it may not be
                with suppress(DivergedError):
                    trainer.check()
                    self._write_checkpoint(trainer)
            raise

    def _report_losses(self, trainer: Trainer, reported: int) -> int:
        """Send the losses of checked steps to the trackers, and return how many steps are sent.

        The first `reported` steps were sent by earlier calls, and are skipped.
        """
        for step, entry in enumerate(trainer.log[reported : trainer.checked], start=reported + 1):
            values = {f"train/{name}": value for name, value in entry.items() if name != "task"}
            self.progress.measured(self._earlier_steps + step, values)
        return trainer.checked

    @in_first_process
    def _read_checkpoint(self) -> Snapshot | None:
        """Return this stage's checkpoint, or None if it is absent, damaged or has another key."""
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
        """Save the weights, strategy state, trainer state and log, so that the stage can resume."""
        weights = Snapshot.take(self.learner, self.strategy.saved_state(), self.stage.plan.key)
        Snapshot(
            weights.tensors | copied(add_prefix("trainer", trainer.state())),
            weights.notes
            | {"log": trainer.log, "tokens": trainer.tokens}
            | {"seconds": self._seconds, "processes": self._processes},
        ).write(self.stage.checkpoint_file)

    @in_first_process
    def _write_steps(self, trainer: Trainer) -> None:
        """Write the trainer's log of losses and learning rates to the stage's steps file."""
        names = dict.fromkeys(name for entry in trainer.log for name in entry)
        columns = {name: [entry.get(name) for entry in trainer.log] for name in names}
        files.write_columns(self.stage.steps_file, columns, self.stage.plan.key)

    @in_first_process
    def _store(self, trainer: Trainer) -> None:
        """Save the finished stage's log, weights and summary record, and delete its checkpoint."""
        weights = Snapshot.take(self.learner, self.strategy.saved_state(), self.stage.plan.key)
        # A generator, so that the rows are not encoded for an adapter that has no use for them.
        rows = (row.tokens for task in trainer.tasks for row in spread(task.rows, _SAMPLED_ROWS))
        update = self.learner.adapter.summarise(rows)
        if update.lora:
            weights = weights.with_lora(*update.lora)
        info = StageInfo(
            key=self.stage.plan.key,
            train_seconds=self._seconds,
            train_tokens=trainer.tokens,
            adapter_parameters=self.strategy.stored_parameters(self.learner),
            update_size=update.size,
            processes=self._processes,
            needs_code=weights.needs_code,
        )
        self._write_steps(trainer)
        weights.write(self.stage.weights_file)
        write_record(self.stage.info_file, info)
        ownership.delete(self.writer.folder, [self.stage.checkpoint_file])

    @property
    def _seconds(self) -> float:
        """The seconds spent training this stage, including those before a resume."""
        return time.perf_counter() - self._started
