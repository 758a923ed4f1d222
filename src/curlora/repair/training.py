"""Train a fine-tune by distillation, and estimate how far from repaired a model is."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from curlora.chat.open_prompts import fits, open_prompt_settings
from curlora.checkpoints.finding import BASE_TITLE, Checkpoint
from curlora.checkpoints.snapshots import Snapshot
from curlora.data.examples import Example, batched
from curlora.errors import InputError
from curlora.model.backbone import Dropout
from curlora.model.learner import Learner
from curlora.model.tensors import add_prefix, copied, retry_on_oom, seeded, strip_prefix
from curlora.progress import Progress
from curlora.repair.kept_tasks import KeptTask
from curlora.repair.likeness import interleave_similar
from curlora.repair.refit import refit
from curlora.repair.scaled import UPDATE, Scaled
from curlora.repair.two_teachers import DistillationTask, TwoTeachers
from curlora.tasks.base import Task
from curlora.tasks.prompted import PromptedTask
from curlora.training.crossed import KINDS, Turn
from curlora.training.crossed_targets import CrossedTargets
from curlora.training.loop import train_with_checkpoints
from curlora.training.teacher_targets import (
    TeacherTargets,
    as_tensors,
    divergences,
    from_tensors,
    record_teacher,
)

START_SCALE = 0.7
RATES = (0.12, 0.06, 0.03)
"""Each round's learning rate, as a share of the root mean square of the update's factors."""
STEPS = 32
TASK_ROWS = 6  # in each step; the last is asked in a later turn
GENERAL_ROWS = len(KINDS)  # in each step
_TRIAL = -1  # the round whose rows are never trained on
_TRIAL_STEPS = 5
_CHECKPOINT_SECONDS = 30


class Trial(NamedTuple):
    """A model's mean KL divergence from its teachers, on rows that no round trains on.

    Args:
        damage: From the base model, on the kind of request where it is largest.
        task_loss: From the task's teacher, on the task where it is largest.
    """

    damage: float
    task_loss: float


@dataclass
class Repairer:
    """Trains a fine-tune, for all the rounds of one repair. It never sees a held-out row.

    Teacher targets and training checkpoints are saved in `work`, so a repair can be resumed.

    Args:
        models: Opens the base model and its fine-tunes.
        kept_tasks: The tasks that the fine-tune must keep.
        prompts: General prompts, shuffled.
        system: The system prompt that the model is used under, if any.
        is_chat: Whether the general prompts are put in the chat template.
        work: A folder that belongs to this repair alone.
        progress: Shows progress and notices.
    """

    models: Scaled
    kept_tasks: Sequence[KeptTask]
    prompts: Sequence[Example]
    system: str | None
    is_chat: bool
    work: Path
    progress: Progress

    def __post_init__(self) -> None:
        self._tasks = [self.models.task(kept.data, kept.training) for kept in self.kept_tasks]
        # Each task after the first adds half as many steps again.
        count = len(self.kept_tasks)
        self._steps_each = STEPS * (1 + count) // max(1, 2 * count)
        self.steps = self._steps_each * count

    def trial(self, model: Checkpoint) -> Trial:
        """Estimate a model's damage, and what it has lost of its tasks."""
        general = self._general_targets(_TRIAL)
        by_task = [self._task_targets(index, _TRIAL) for index in range(len(self._tasks))]
        with self.models.open(model) as learner, learner.model.eval_mode():
            by_kind = defaultdict(list)
            on_general = _mean_divergences(learner, self._trial_crossed.task, general)
            for number, kl in zip(self._numbers(_TRIAL, GENERAL_ROWS), on_general, strict=True):
                by_kind[self._trial_crossed.prompts.kind(number)].append(kl)
            on_tasks = map(partial(_mean_divergences, learner), self._tasks, by_task)
            return Trial(max(map(fmean, by_kind.values())), max(map(fmean, on_tasks)))

    @contextmanager
    def distill(self, start: Checkpoint, round_index: int) -> Iterator[Learner]:
        """Train a model for one round of distillation, and yield it.

        The targets come from each task's teacher on that task's prompts, and from the base model on
        crossed prompts. Before the first round, the update is scaled down and refitted.

        Args:
            start: The fine-tune, or the result of the round before.
            round_index: The round, from 0. Each round takes the next slice of the prompts.
        """
        general = self._general_targets(round_index)
        by_task = [self._task_targets(index, round_index) for index in range(len(self._tasks))]
        scale = 1 if round_index else START_SCALE
        with self.models.open(start, scale, trains=True) as learner:
            for head in learner.heads.values():
                head.requires_grad_()
            overrides = {
                "epochs": 1,
                "batch_size": TASK_ROWS,
                "shuffle": False,
                "dropout": False,
                "schedule": "linear",
                "warmup_steps": 2,
                "schedule_steps": None,
                # In proportion to the update, which suits any rank, alpha and kind of adapter.
                "learning_rate": RATES[round_index] * _update_size(learner) / scale,
            }
            tasks = [
                DistillationTask(
                    task,
                    self._with_later_turns(index, round_index, by_task[index]),
                    task.training.model_copy(update=overrides),
                )
                for index, task in enumerate(self._tasks)
            ]
            with Dropout(learner.model.network).off():
                if round_index == 0:
                    in_turn = chain.from_iterable(zip_longest(*(task.rows for task in tasks)))
                    with self.progress.activity("refit", 1):
                        refit(learner.language_model, list(filter(None, in_turn)), general, scale)
                trainer = TwoTeachers(learner, tasks, self._crossed.task, general)
                self._train(trainer, self.work / f"training-{round_index}.safetensors")
            yield learner

    @cached_property
    def _uncrossed(self) -> CrossedTargets:
        """All the general prompts that the model can take."""
        tokenizer = self.models.resources.tokenizer
        uncrossed = CrossedTargets(self.prompts, [], self.system, tokenizer, self.is_chat)
        for notice in uncrossed.notices:
            self.progress.say(notice)
        return uncrossed

    @cached_property
    def _crossed(self) -> CrossedTargets:
        """The requests to train on: general prompts, crossed with the tasks' turns."""
        general, _ = _set_aside(self._uncrossed.prompts.general, GENERAL_ROWS)
        in_words = [task for task in self._tasks if not task.data.task.spec.has_head]
        general = interleave_similar(general, [task.data.train.examples for task in in_words])
        return self._uncrossed.crossing(general, self._turns_of_all_tasks(0))

    @cached_property
    def _trial_crossed(self) -> CrossedTargets:
        """The trial's requests, made from the prompts and the turns that are set aside for it."""
        _, general = _set_aside(self._uncrossed.prompts.general, GENERAL_ROWS)
        return self._uncrossed.crossing(general, self._turns_of_all_tasks(_TRIAL))

    def _turns_of_all_tasks(self, round_index: int) -> list[Turn]:
        """Return a round's prompts of every task, each with its teacher's answer."""
        return [
            turn
            for index in range(len(self._tasks))
            for turn in self._turns(index, round_index, self._task_targets(index, round_index))
        ]

    def _turns(self, index: int, round_index: int, targets: list[TeacherTargets]) -> list[Turn]:
        """Return a round's prompts of one task with the answers in `targets`, if it has prompts."""
        task = self._tasks[index]
        if not isinstance(task, PromptedTask):
            return []
        dialogue = task.prompts.dialogue
        turns = []
        for row, each in zip(self._task_rows(index, round_index), targets, strict=True):
            written = each.tokens[-each.answer :]
            turns.append(Turn.of(task.data, row, dialogue.read(written, True)[1].strip()))
        return turns

    def _with_later_turns(
        self, index: int, round_index: int, targets: list[TeacherTargets]
    ) -> list[TeacherTargets]:
        """Return a task's targets, with the last of each step moved to a later turn of a chat."""
        task = self._tasks[index]
        if not (self.is_chat and isinstance(task, PromptedTask) and task.data.task.chat):
            return targets
        turns = self._turns(index, round_index, targets)
        # The task's own limit on length leaves no room for another turn.
        roomy = replace(task.prompts, training=open_prompt_settings(task.tokenizer, True))
        moved = list(targets)
        for place in range(TASK_ROWS - 1, len(targets), TASK_ROWS):
            later = self._crossed.prompts.asked_later(turns[place], place + round_index)
            if fits(roomy, later):
                moved[place] = targets[place].after(roomy.question(later))
        return moved

    def _numbers(self, round_index: int, rows: int, steps: int | None = None) -> range:
        """Return the numbers of a round's rows, at `rows` a step. The trial's are negative."""
        if round_index == _TRIAL:
            return range(-_TRIAL_STEPS * rows, 0)
        count = (steps or self.steps) * rows
        return range(round_index * count, (round_index + 1) * count)

    def _general_targets(self, round_index: int) -> list[TeacherTargets]:
        """Return the base model's teacher targets on this round's crossed prompts."""
        numbers = self._numbers(round_index, GENERAL_ROWS)

        def record() -> list[TeacherTargets]:
            crossed = self._trial_crossed if round_index == _TRIAL else self._crossed
            base = self.models.base()
            title = f"{BASE_TITLE}: answer general prompts"
            with (
                seeded(round_index - _TRIAL, base.model.device),
                self.progress.activity(title, len(numbers)) as advance,
            ):
                return crossed.record_base(base, numbers, advance)

        return self._cached_targets(f"crossed-{round_index}", record)

    def _task_rows(self, index: int, round_index: int) -> list[Example]:
        """Return a round's rows of one task. If the task has too few, they are repeated."""
        trained, tried = _set_aside(self._tasks[index].data.train.examples, TASK_ROWS)
        if round_index == _TRIAL:
            return tried
        numbers = self._numbers(round_index, TASK_ROWS, self._steps_each)
        return [trained[number % len(trained)] for number in numbers]

    def _task_targets(self, index: int, round_index: int) -> list[TeacherTargets]:
        """Return the teacher's targets on a round's rows of the task at `index`."""
        task = self._tasks[index]
        teacher = self.kept_tasks[index].teacher
        rows = self._task_rows(index, round_index)
        distinct = list({id(row): row for row in rows}.values())

        def record() -> list[TeacherTargets]:
            title = f"{teacher.title}: answer {task.name}"
            with (
                self.models.open(teacher) as learner,
                self.progress.activity(title, len(distinct)) as advance,
            ):
                return record_teacher(learner, task, distinct, advance=advance)

        targets = self._cached_targets(f"answers-{index}-{round_index}", record)
        return list(islice(cycle(targets), len(rows)))

    def _cached_targets(
        self, name: str, record: Callable[[], list[TeacherTargets]]
    ) -> list[TeacherTargets]:
        """Return the teacher targets saved under `name`, or call `record` and save its result."""
        file = self.work / f"{name}.safetensors"
        saved = _read_snapshot(file)
        if not saved:
            saved = Snapshot(as_tensors(record()), {})
            saved.write(file)
        return from_tensors(saved.tensors)

    def _train(self, trainer: TwoTeachers, file: Path) -> None:
        """Run a trainer to its end, checkpointing to `file` and resuming from it if it exists."""
        learner = trainer.learner
        checkpoint = _read_snapshot(file)
        if checkpoint:
            for name, weight in learner.trainable().items():
                weight.data.copy_(checkpoint.tensors[f"weights/{name}"])
            trainer.load(strip_prefix("trainer", checkpoint.tensors))
            trainer.log = checkpoint.notes["log"]

        def save() -> None:
            state = add_prefix("weights", {**learner.trainable()})
            state |= add_prefix("trainer", trainer.state())
            Snapshot(copied(state), {"log": trainer.log}).write(file)

        with self.progress.activity("train", trainer.steps, len(trainer.log)) as advance:
            train_with_checkpoints(trainer, advance, save, _CHECKPOINT_SECONDS)


def _set_aside(rows: Sequence[Example], rows_a_step: int) -> tuple[list[Example], list[Example]]:
    """Split rows into those that the rounds train on, and the last fifth at most for the trial.

    Fewer than five rows are too few to split, so both parts then have all of them.
    """
    trained = len(rows) - min(len(rows) // 5, _TRIAL_STEPS * rows_a_step)
    return list(rows[:trained]), list(rows[trained:] or rows)


def _mean_divergences(learner: Learner, task: Task, targets: list[TeacherTargets]) -> list[float]:
    """Return each row's mean KL divergence from its teacher."""
    measure = partial(divergences, learner, task)
    parts = (part for batch in batched(targets, 32) for part in retry_on_oom(measure, batch))
    return [kl.mean().item() for part in parts for kl in part]


def _update_size(learner: Learner) -> float:
    """Return the root mean square of the adapter's zero-initialised factors, such as LoRA's B."""
    factors = [p.detach() for n, p in learner.adapter.parameters().items() if UPDATE.search(n)]
    squares = sum(p.float().square().sum().item() for p in factors)
    return float((squares / sum(p.numel() for p in factors)) ** 0.5)


def _read_snapshot(file: Path) -> Snapshot | None:
    """Return the snapshot in `file`, or None if it is missing or damaged and must be redone."""
    with suppress(InputError):
        return Snapshot.read(file)
    return None
