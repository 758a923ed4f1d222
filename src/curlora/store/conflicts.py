"""Find the stored work in a run folder that a changed experiment makes invalid, and say why."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from curlora.store.folder import RunFolder, StageFolder
from curlora.store.identity import ModelIdentity, RunIdentity
from curlora.store.manifest import Manifest
from curlora.store.run_records import RunInfo


class Conflict(NamedTuple):
    """The first stage of a stored run that the current experiment invalidates, and the reason."""

    stage: int
    reason: str


@dataclass(frozen=True)
class ConflictFinder:
    """Finds where the stored work in a folder disagrees with the current experiment.

    Args:
        folder: The run folder.
        before: The stored manifest.
        now: The current experiment's manifest.
        plans: The current plans of the runs.
    """

    folder: RunFolder
    before: Manifest
    now: Manifest
    plans: Iterable[RunInfo]

    def conflict(self, stored: RunInfo, plan: RunInfo | None) -> Conflict | None:
        """Return the first stage of a `stored` run that must be discarded, or None.

        The model and the training data are always compared. The stages are compared with the run's
        current `plan` or, if that is None, with the current task order.
        """
        initial, *stages = self.folder.stages(stored)
        has_begun = initial.has_evaluations() or any(map(_holds_work, stages))
        reason = self._changed_model() if has_begun else None
        if reason:
            return Conflict(0, reason)
        for number, stage in enumerate(filter(_holds_work, stages), start=1):
            reason = self._changed_data(stage) or (
                _changed_plan(stored, plan, number) if plan else self._changed_order(stored, number)
            )
            if reason:
                return Conflict(number, reason)
        return _lost_without_weights(stages, plan) if plan and has_begun else None

    def changed_evaluations(self) -> list[str]:
        """Return the names of the tasks and texts whose evaluation rows or scoring changed."""
        tasks = {task.name: task.scoring_key for task in self.before.tasks}
        texts = {text.name: text for text in self.before.texts}
        return [
            *(t.name for t in self.now.tasks if tasks.get(t.name) not in (None, t.scoring_key)),
            *(text.name for text in self.now.texts if texts.get(text.name, text) != text),
        ]

    def _changed_model(self) -> str | None:
        """Describe how the base model differs from the stored one, or return None."""
        old, new = self.before.model, self.now.model
        if not (old and new):
            return None
        was, now = ModelIdentity.of(old), ModelIdentity.of(new)
        if was != now:
            return f"the model was {old.name} ({was}) and is now {new.name} ({now})"
        return None

    def _changed_data(self, stage: StageFolder) -> str | None:
        """Describe a task of `stage` that is gone or has other training rows, or return None."""
        rows = {task.name: task.train and task.train.digest for task in self.now.tasks}
        for task in stage.plan.tasks:
            if task not in rows:
                return f"the task {task} is gone (it is in {self.folder.experiment_file})"
            if stage.plan.identity.get(f"{task}.training rows", rows[task]) != rows[task]:
                return f"the training rows of {task} changed"
        return None

    def _changed_order(self, stored: RunInfo, number: int) -> str | None:
        """Describe a change of task order in a run's first `number` stages, or return None."""
        done = [task for stage in stored.stages[:number] for task in stage.tasks]
        for plan in self.plans:
            if plan.order == stored.order and set(plan.tasks[: len(done)]) != set(done):
                return f"{stored.method} trained the tasks in another order"
        return None


def _changed_plan(stored: RunInfo, plan: RunInfo, number: int) -> str | None:
    """Describe how stage `number` differs between a stored run and its plan, or return None."""
    was = stored.stages[number - 1]
    changes = []
    if number <= len(plan.stages):
        now = plan.stages[number - 1]
        if now.key == was.key:
            return None
        changes = RunIdentity(None, was.identity).differences(RunIdentity(None, now.identity))
    return f"for {stored.method}, {', '.join(changes) or 'its stages changed'}"


def _lost_without_weights(stored: list[StageFolder], plan: RunInfo) -> Conflict | None:
    """Return a conflict at stage 1 if an evaluation file is lost and its weights were not kept.

    Only training the run again can restore such a file. Returns None if there is no such loss.
    """
    for stage, now, later in zip(stored, plan.stages, stored[1:], strict=False):
        if stage.info() and later.info() and not stage.weights_file.exists():
            for item in stage.plan.items:
                if item in now.items and not stage.holds(item):
                    file = stage.evaluation_file(item)
                    return Conflict(1, f"{file} is lost, and the weights behind it were not kept")
    return None


def _holds_work(stage: StageFolder) -> bool:
    """Return whether a stage has stored training, or evaluations if it was trained elsewhere."""
    if stage.plan.title:  # trained elsewhere
        return stage.has_evaluations()
    return stage.info_file.exists() or stage.checkpoint_file.exists()
