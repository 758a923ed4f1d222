"""Where the work in a folder differs from what is asked for now."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from curlora.records.folder import RunFolder, StageFolder
from curlora.records.types import Manifest, ModelInfo, RunInfo


class Conflict(NamedTuple):
    stage: int
    """The first that no longer holds."""
    reason: str


@dataclass(frozen=True)
class Comparison:
    folder: RunFolder
    before: Manifest
    now: Manifest
    plans: Iterable[RunInfo]

    def conflict(self, stored: RunInfo, plan: RunInfo | None) -> Conflict | None:
        """Without a plan, the run's method is not in the experiment, and only its data counts."""
        initial, *stages = self.folder.stages(stored)
        has_begun = initial.path.exists() or any(map(_holds_work, stages))
        if has_begun and (reason := self._changed_everything()):
            return Conflict(0, reason)
        for number, stage in enumerate(filter(_holds_work, stages), start=1):
            reason = self._changed_data(stage) or (
                _changed_plan(stored, plan, number) if plan else self._changed_order(stored, number)
            )
            if reason:
                return Conflict(number, reason)
        return None

    def changed_evaluations(self) -> list[str]:
        """The tasks and texts that are now scored on other rows, or in another way."""
        tasks = {task.name: task.scoring_key for task in self.before.tasks}
        texts = {text.name: text for text in self.before.texts}
        return [
            *(t.name for t in self.now.tasks if tasks.get(t.name) not in (None, t.scoring_key)),
            *(text.name for text in self.now.texts if texts.get(text.name, text) != text),
        ]

    def _changed_everything(self) -> str | None:
        old, new = self.before.model, self.now.model
        if old and new and (was := _weights(old)) != (now := _weights(new)):
            return f"the model was {old.name} ({was}) and is now {new.name} ({now})"
        if self.before.store_text and not self.now.store_text:
            return "its records may hold text, and `store_text` is now false"
        return None

    def _changed_data(self, stage: StageFolder) -> str | None:
        rows = {task.name: task.train and task.train.digest for task in self.now.tasks}
        for task in stage.plan.tasks:
            if task not in rows:
                return f"the task {task} is gone"
            if stage.plan.identity.get(f"{task}.training rows", rows[task]) != rows[task]:
                return f"the training rows of {task} changed"
        return None

    def _changed_order(self, stored: RunInfo, number: int) -> str | None:
        done = [task for stage in stored.stages[:number] for task in stage.tasks]
        for plan in self.plans:
            if plan.order == stored.order and set(plan.tasks[: len(done)]) != set(done):
                return f"{stored.method} trained the tasks in another order"
        return None


def _changed_plan(stored: RunInfo, plan: RunInfo, number: int) -> str | None:
    was, now = stored.stages[number - 1], plan.stages[number - 1 : number]
    if now and now[0].key == was.key:
        return None
    return f"for {stored.method}, {_difference(was.identity, now[0].identity if now else {})}"


def _weights(model: ModelInfo) -> str:
    quantised = filter(None, [model.settings.get("quantize")])
    return ", ".join([f"revision {model.revision[:12]}", model.dtype, *quantised])


def _holds_work(stage: StageFolder) -> bool:
    if stage.plan.title:  # trained elsewhere
        return stage.path.exists()
    return stage.info_file.exists() or stage.checkpoint_file.exists()


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    keys = [key for key in old | new if old.get(key, ...) != new.get(key, ...)]
    changes = (
        f"`{key}` was {old.get(key, 'the default')} and is now {new.get(key, 'the default')}"
        for key in (["tasks"] if "tasks" in keys else keys)
    )
    return ", ".join(changes) if keys and new else "its stages changed"
