"""The tasks that a repair must keep, and each model's scores on their held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from curlora.checkpoints.finding import Checkpoint
from curlora.config import TrainingConfig
from curlora.config.metric_names import metric_name
from curlora.data.examples import Split, TaskData
from curlora.model.learner import Learner
from curlora.progress import Progress
from curlora.repair.holding_out import lacks_answers, with_answers
from curlora.repair.results import TaskResult
from curlora.repair.scaled import Scaled
from curlora.store.measurements import Predictions
from curlora.tasks.base import Task


@dataclass(frozen=True)
class KeptTask:
    """A task that the repaired model must still be able to do.

    Args:
        data: The prompts to distil on in `train`, and the held-out rows in `eval`.
        training: The task's training settings.
        teacher: The model whose predictions on `data.train` are the targets.
    """

    data: TaskData
    training: TrainingConfig
    teacher: Checkpoint


@dataclass
class TaskScorer:
    """Scores the base model, a fine-tune and its repair on the held-out rows of each task.

    Args:
        models: Opens the base model and its fine-tunes.
        tuned: The fine-tune.
        kept_tasks: The tasks that the fine-tune must keep.
        progress: Shows progress and notices.
    """

    models: Scaled
    tuned: Checkpoint
    kept_tasks: Sequence[KeptTask]
    progress: Progress

    def __post_init__(self) -> None:
        self.tasks = [self.models.task(kept.data, kept.training) for kept in self.kept_tasks]
        for kept in self.kept_tasks:
            if lacks_answers(kept.data):
                continue
            held_out = self.models.task(replace(kept.data, train=Split([])), kept.training)
            for notice in held_out.validate(self.models.resources.model):
                self.progress.say(notice)

    def held_out(self) -> list[TaskData]:
        """Return each task that is answered in words, with the answers that count as right."""
        self._reference_scores  # noqa: B018 - it fills in the answers that a task lacks
        return [task.data for task in self.tasks if not task.data.task.spec.has_head]

    def scores(self, repaired: Checkpoint) -> list[TaskResult]:
        """Return each task's held-out scores for `repaired`, the base model and the fine-tune."""
        base, before = self._reference_scores
        after = self._scores_of(repaired)
        return [
            TaskResult.of(task.name, metric_name(task.data.task), *scores)
            for task, *scores in zip(self.tasks, base, before, after, strict=True)
        ]

    @cached_property
    def _reference_scores(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The per-row scores of the base model and of the fine-tune, on each task.

        The teacher's answers become the reference labels of a task that has no labels, and of a
        task answered in words on whose labels no gain over the base can be seen.
        """
        self._use_teacher_answers(
            [n for n, task in enumerate(self.tasks) if lacks_answers(task.data)]
        )
        before = self._scores_of(self.tuned)
        base = [self._base_score(task) for task in self.tasks]
        without_gain = [
            index
            for index, task in enumerate(self.tasks)
            if task.data.task.writes_answers
            and not is_clear_gain(before[index] - base[index])
            and not self._was_forgotten(index, base[index])
        ]
        if not without_gain:
            return base, before
        for index in without_gain:
            earlier = self._earlier_teacher(index)
            who = earlier.title if earlier else "the fine-tune"
            self.progress.say(
                f"{self.tasks[index].name}: {who} scores no better than the base, beyond chance, "
                "so its own answers count as right."
            )
        self._use_teacher_answers(without_gain)
        return list(map(self._base_score, self.tasks)), self._scores_of(self.tuned)

    def _was_forgotten(self, index: int, base: np.ndarray) -> bool:
        """Return whether an earlier stage, the task's teacher, beat the `base` scores on it."""
        teacher = self._earlier_teacher(index)
        if not teacher:
            return False
        [predictions] = self._predictions(teacher, [self.tasks[index]])
        return bool(predictions.scores.mean() > base.mean())

    def _earlier_teacher(self, index: int) -> Checkpoint | None:
        """Return the teacher of the task at `index`, or None if that is the fine-tune itself."""
        teacher = self.kept_tasks[index].teacher
        return None if teacher.digest == self.tuned.digest else teacher

    def _use_teacher_answers(self, indices: list[int]) -> None:
        """Replace the held-out labels of the tasks at `indices` with their teachers' answers."""
        for index in indices:
            task = self.tasks[index]
            [answered] = self._predictions(self.kept_tasks[index].teacher, [task])
            relabelled = with_answers(task.data, answered.predictions)
            self.tasks[index] = self.models.task(relabelled, task.training)

    def _base_score(self, task: Task) -> np.ndarray:
        """Return the base model's per-row scores or, with a head, the majority class's."""
        if task.data.task.spec.has_head:
            return _majority_class_scores(task)
        return self._predict(self.models.base(), task).scores

    def _scores_of(self, model: Checkpoint) -> list[np.ndarray]:
        """Return a model's per-row scores on the held-out rows of each task."""
        return [each.scores for each in self._predictions(model, self.tasks)] if self.tasks else []

    def _predictions(self, model: Checkpoint, tasks: Sequence[Task]) -> list[Predictions]:
        """Load a model, and return its predictions on the held-out rows of each of `tasks`."""
        with self.models.open(model) as learner:
            learner.title = model.title
            return [self._predict(learner, task) for task in tasks]

    def _predict(self, learner: Learner, task: Task) -> Predictions:
        """Return a loaded model's predictions on a task's held-out rows, showing a progress bar."""
        title = f"{learner.title}: score {task.name}"
        with self.progress.activity(title, len(task.data.eval)) as advance:
            return task.predict(learner, task.data.eval, advance)


def is_clear_gain(changes: np.ndarray) -> bool:
    """Return whether the mean of each row's change in score is over two standard errors above 0.

    A gain that is only chance would be lost by chance too, and the repair blamed for that.
    """
    return bool(changes.mean() > 2 * changes.std() / np.sqrt(len(changes)))


def _majority_class_scores(task: Task) -> np.ndarray:
    """Return each evaluation row's score (0 or 1) when the commonest class is always predicted."""
    counts = task.data.eval.counts
    commonest = max(counts, key=counts.__getitem__)
    return np.array([row.label == commonest for row in task.data.eval.examples], dtype=float)
