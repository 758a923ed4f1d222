"""Fit an experiment into a folder that may hold earlier work, without ever mixing the two."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from curlora.errors import InputError
from curlora.progress import Progress
from curlora.store.files import storing
from curlora.store.folder import RunFolder, StageFolder, write_json
from curlora.store.types import Manifest, ModelInfo, RunInfo

Replan = Callable[[RunInfo], RunInfo | None]
"""What the experiment would plan for a stored run that it does not ask for, as of another seed."""

_OUTDATED = "the experiment changed after it ran; include it to bring it up to date"


class Conflict(NamedTuple):
    stage: int
    """The first that no longer holds."""
    reason: str


@dataclass(frozen=True)
class Reconciler:
    folder: RunFolder
    manifest: Manifest
    overwrite: bool
    progress: Progress

    def fit(self, asked: list[RunInfo], replan: Replan) -> None:
        """Write the manifest and the plans. A plan whose work is all there is marked as ended."""
        folder, manifest = self.folder, self.manifest
        before = folder.manifest() or manifest
        stored = {info.id: info for info in map(folder.run_info, before.runs) if info}
        plans = {plan.id: plan for plan in asked}
        plans |= {i: plan for i in stored if i not in plans and (plan := replan(stored[i]))}
        others = {i: info for i, info in stored.items() if i not in plans}
        renamed = {
            i: twin
            for i in plans
            if i not in stored and (twin := find_renamed_run(plans[i], others))
        }

        comparison = ConflictFinder(folder, before, manifest, plans.values())
        conflicts = {i: comparison.conflict(info, plans.get(i)) for i, info in stored.items()}
        self._refuse(conflict.reason for conflict in conflicts.values() if conflict)
        changed = comparison.changed_evaluations()
        if changed:
            self.progress.say(f"How {', '.join(changed)} is scored changed, so it is scored again.")

        with storing(folder.path):
            for run_id, conflict in conflicts.items():
                if conflict:
                    self._discard(stored[run_id], conflict)
            for run_id, twin in renamed.items():
                shutil.copytree(
                    folder.run_path(twin.id), folder.run_path(run_id), dirs_exist_ok=True
                )
            for run_id, plan in plans.items():
                self._adopt(plan, stored.get(run_id) or renamed.get(run_id))
            gone = {twin.id for twin in renamed.values()}
            gone |= {i for i in others if (conflict := conflicts[i]) and conflict.stage <= 1}
            for run_id in others.keys() - gone:
                self._mark_if_outdated(others[run_id], changed, conflicts[run_id] is not None)
            manifest.runs = [i for i in stored | plans if i not in gone]
            write_json(folder.manifest_file, manifest)
            for run_id in gone:
                shutil.rmtree(folder.run_path(run_id))

    def _refuse(self, reasons: Iterable[str]) -> None:
        if (distinct := list(dict.fromkeys(reasons))) and not self.overwrite:
            raise InputError(
                f"{self.folder.path} holds work that was done differently: "
                f"{'; '.join(distinct[:4])}. Use another --out, or add --overwrite to replace the "
                "work that differs."
            )

    def _discard(self, info: RunInfo, conflict: Conflict) -> None:
        self.progress.say(
            f"Discarding {info.title} from stage {conflict.stage}: {conflict.reason}."
        )
        _remove(self.folder.stages(info)[conflict.stage :])

    def _adopt(self, plan: RunInfo, stored: RunInfo | None) -> None:
        """Keep of `stored` what the plan can use."""
        if stored:
            stages = self.folder.stages(plan)
            keys = {stage.plan.key for stage in stages}
            old = self.folder.stages(stored.model_copy(update={"id": plan.id}))
            _remove([stage for stage in old if stage.plan.key not in keys])
            self._do_without_lost_weights(plan, stages)
            plan.trainable_parameters = stored.trainable_parameters
            if stored.status == "diverged" and stored.stages == plan.stages:
                plan.status, plan.problem = stored.status, stored.problem  # and would again
            elif all(stage.is_complete() for stage in stages):
                plan.status = "done"
        self.folder.write_run_info(plan)

    def _do_without_lost_weights(self, plan: RunInfo, stages: list[StageFolder]) -> None:
        """Train again after the last weights that are there. Before them, leave scores out."""
        trained = [stage for stage in stages[1:] if stage.info()]
        while trained and not trained[-1].weights_file.exists():
            trained.pop().info_file.unlink()
        for stage in trained:
            if not (stage.weights_file.exists() or stage.is_evaluated()):
                there = stage.stored_evaluations()
                for keys in (stage.plan.scores, stage.plan.dev, stage.plan.perplexity):
                    for name in [name for name, key in keys.items() if key not in there]:
                        del keys[name]
                self.progress.say(
                    f"{plan.title}: the weights of {stage.path.name} were not kept, so some of its "
                    "scores are missing."
                )

    def _mark_if_outdated(self, info: RunInfo, changed: list[str], is_cut: bool) -> None:
        """A method that the experiment leaves out must not pass for one scored as it asks."""
        tasks = {task.name for task in self.manifest.tasks}
        texts = {text.name for text in self.manifest.texts}
        for stage in (stages := [info.initial, *info.stages]):
            for keys, names in (
                (stage.scores, tasks),
                (stage.dev, tasks),
                (stage.perplexity, texts),
            ):
                for name in keys.keys() - names.difference(changed):
                    del keys[name]
        is_whole = (set(stages[-1].scores), set(stages[-1].perplexity)) == (tasks, texts)
        if is_cut or (info.status == "done" and not is_whole):
            info.status, info.problem = "unfinished", _OUTDATED
        self.folder.write_run_info(info)


def find_renamed_run(plan: RunInfo, others: dict[str, RunInfo]) -> RunInfo | None:
    """The same run under an earlier name: adding to a sweep changes what its methods are called."""
    keys = [stage.key for stage in plan.stages]
    for info in others.values():
        if info.stages and [stage.key for stage in info.stages] == keys[: len(info.stages)]:
            return info
    return None


def _remove(stages: list[StageFolder]) -> None:
    for stage in reversed(stages):
        stage.info_file.unlink(missing_ok=True)  # first, so that a kill leaves no half a stage
        if stage.path.exists():
            shutil.rmtree(stage.path)


@dataclass(frozen=True)
class ConflictFinder:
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
