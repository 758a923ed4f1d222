"""Choose the rows of each round of a repair, and record what the teachers answer to them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

from curlora.chat.open_prompts import fits, open_prompt_settings
from curlora.checkpoints.finding import BASE_TITLE
from curlora.checkpoints.snapshots import Snapshot
from curlora.data.examples import Example
from curlora.errors import InputError
from curlora.model.tensors import seeded
from curlora.progress import Progress
from curlora.repair.kept_tasks import KeptTask
from curlora.repair.likeness import interleave_similar
from curlora.repair.scaled import Scaled
from curlora.tasks.base import Task
from curlora.tasks.prompted import PromptedTask
from curlora.training.crossed import KINDS, Turn
from curlora.training.crossed_targets import CrossedTargets
from curlora.training.teacher_targets import (
    TeacherTargets,
    as_tensors,
    from_tensors,
    record_teacher,
)

STEPS = 32
TASK_ROWS = 6  # in each step; the last is asked in a later turn
GENERAL_ROWS = len(KINDS)  # in each step
TRIAL = -1  # the round whose rows are never trained on
_TRIAL_STEPS = 5


@dataclass
class Rounds:
    """The rows of each round of one repair, with their teachers' targets. None is a held-out row.

    The targets are saved in `work`, so a repair can be resumed.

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
        self.tasks = [self.models.task(kept.data, kept.training) for kept in self.kept_tasks]
        # Each task after the first adds half as many steps again.
        count = len(self.kept_tasks)
        self._steps_each = STEPS * (1 + count) // max(1, 2 * count)
        self.steps = self._steps_each * count

    def trial_kinds(self) -> list[str]:
        """Return the kind of each request in `general_targets(TRIAL)`."""
        return [self._trial_crossed.prompts.kind(n) for n in self._numbers(TRIAL, GENERAL_ROWS)]

    @property
    def general_task(self) -> Task:
        """The task that reads the rows of `general_targets`."""
        return self._uncrossed.task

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
        in_words = [task for task in self.tasks if not task.data.task.spec.has_head]
        general = interleave_similar(general, [task.data.train.examples for task in in_words])
        return self._uncrossed.crossing(general, self._turns_of_all_tasks(0))

    @cached_property
    def _trial_crossed(self) -> CrossedTargets:
        """The trial's requests, made from the prompts and the turns that are set aside for it."""
        _, general = _set_aside(self._uncrossed.prompts.general, GENERAL_ROWS)
        return self._uncrossed.crossing(general, self._turns_of_all_tasks(TRIAL))

    def _turns_of_all_tasks(self, round_index: int) -> list[Turn]:
        """Return a round's prompts of every task, each with its teacher's answer."""
        return [
            turn
            for index in range(len(self.tasks))
            for turn in self._turns(index, round_index, self.task_targets(index, round_index))
        ]

    def _turns(self, index: int, round_index: int, targets: list[TeacherTargets]) -> list[Turn]:
        """Return a round's prompts of one task with the answers in `targets`, if it has prompts."""
        task = self.tasks[index]
        if not isinstance(task, PromptedTask):
            return []
        dialogue = task.prompts.dialogue
        turns = []
        for row, each in zip(self._task_rows(index, round_index), targets, strict=True):
            written = each.tokens[-each.answer :]
            turns.append(Turn.of(task.data, row, dialogue.read(written, True)[1].strip()))
        return turns

    def with_later_turns(
        self, index: int, round_index: int, targets: list[TeacherTargets]
    ) -> list[TeacherTargets]:
        """Return a task's targets, with the last of each step moved to a later turn of a chat."""
        task = self.tasks[index]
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
        if round_index == TRIAL:
            return range(-_TRIAL_STEPS * rows, 0)
        count = (steps or self.steps) * rows
        return range(round_index * count, (round_index + 1) * count)

    def general_targets(self, round_index: int) -> list[TeacherTargets]:
        """Return the base model's teacher targets on this round's crossed prompts."""
        numbers = self._numbers(round_index, GENERAL_ROWS)

        def record() -> list[TeacherTargets]:
            crossed = self._trial_crossed if round_index == TRIAL else self._crossed
            base = self.models.base()
            title = f"{BASE_TITLE}: answer general prompts"
            with (
                seeded(round_index - TRIAL, base.model.device),
                self.progress.activity(title, len(numbers)) as advance,
            ):
                return crossed.record_base(base, numbers, advance)

        return self._cached_targets(f"crossed-{round_index}", record)

    def _task_rows(self, index: int, round_index: int) -> list[Example]:
        """Return a round's rows of one task. If the task has too few, they are repeated."""
        trained, tried = _set_aside(self.tasks[index].data.train.examples, TASK_ROWS)
        if round_index == TRIAL:
            return tried
        numbers = self._numbers(round_index, TASK_ROWS, self._steps_each)
        return [trained[number % len(trained)] for number in numbers]

    def task_targets(self, index: int, round_index: int) -> list[TeacherTargets]:
        """Return the teacher's targets on a round's rows of the task at `index`."""
        task = self.tasks[index]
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
        saved = read_snapshot(file)
        if not saved:
            saved = Snapshot(as_tensors(record()), {})
            saved.write(file)
        return from_tensors(saved.tensors)


def _set_aside(rows: Sequence[Example], rows_a_step: int) -> tuple[list[Example], list[Example]]:
    """Split rows into those that the rounds train on, and the last fifth at most for the trial.

    Fewer than five rows are too few to split, so both parts then have all of them.
    """
    trained = len(rows) - min(len(rows) // 5, _TRIAL_STEPS * rows_a_step)
    return list(rows[:trained]), list(rows[trained:] or rows)


def read_snapshot(file: Path) -> Snapshot | None:
    """Return the snapshot in `file`, or None if it is missing or damaged and must be redone."""
    with suppress(InputError):
        return Snapshot.read(file)
    return None
