"""Fit an experiment into a folder that may hold earlier work, without ever mixing the two."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from curlora.errors import InputError
from curlora.progress import Progress
from curlora.store.files import storing, write_json
from curlora.store.folder import RunFolder, StageFolder
from curlora.store.identity import ModelIdentity, RunIdentity
from curlora.store.types import EvalItem, Manifest, RunInfo

Replan = Callable[[RunInfo], RunInfo | None]
"""Plans a stored run that the experiment leaves out, such as another seed of one of its methods."""
Rescore = Callable[[StageFolder, EvalItem], str | None]
"""Brings an evaluation up to date without the stage's weights, and says how; or returns None."""

_OUTDATED = "the experiment changed after it ran; include it to bring it up to date"


def reconcile_folder(
    folder: RunFolder,
    manifest: Manifest,
    asked: list[RunInfo],
    replan: Replan,
    rescore: Rescore,
    overwrite: bool,
    progress: Progress,
) -> None:
    """Write the manifest and the runs' plans, keeping all stored work that still holds.

    Args:
        folder: The run folder, which the caller has locked.
        manifest: Describes the experiment as it is now. Its `runs` is filled in.
        asked: The runs that the experiment plans. One whose work is all stored is marked done.
        replan: Gives the current plan of any other stored run, or None if it has none.
        rescore: Is tried before an evaluation is given up because its weights were not kept.
        overwrite: Delete work that was done differently, instead of raising `InputError`.
        progress: Is told what is discarded or scored again.
    """
    before = folder.manifest() or manifest.model_copy(update={"runs": folder.run_ids()})
    stored = {info.id: info for info in map(folder.run_info, before.runs) if info}
    plans = {plan.id: plan for plan in asked}
    plans |= {i: plan for i in stored if i not in plans and (plan := replan(stored[i]))}
    unplanned = {i: info for i, info in stored.items() if i not in plans}
    new = (plan for plan in plans.values() if plan.id not in stored)
    renamed = {p.id: old for p in new if (old := find_renamed_run(p, unplanned.values()))}

    finder = ConflictFinder(folder, before, manifest, plans.values())
    conflicts = {i: c for i, info in stored.items() if (c := finder.conflict(info, plans.get(i)))}
    if conflicts and not overwrite:
        reasons = list(dict.fromkeys(conflict.reason for conflict in conflicts.values()))
        raise InputError(
            f"{folder.path} holds work that was done differently: {'; '.join(reasons[:4])}. Use "
            "another --out, or add --overwrite to replace the work that differs."
        )
    if rescored := finder.changed_evaluations():
        progress.say(f"How {', '.join(rescored)} is scored changed, so it is scored again.")

    with storing(folder.path):
        for run_id, (stage, reason) in conflicts.items():
            progress.say(f"Discarding {stored[run_id].title} from stage {stage}: {reason}.")
            _remove(folder.stages(stored[run_id])[stage:])
        for run_id, old in renamed.items():
            shutil.copytree(folder.run_path(old.id), folder.run_path(run_id), dirs_exist_ok=True)
        for run_id, plan in plans.items():
            if earlier := stored.get(run_id) or renamed.get(run_id):
                _reuse_stored_work(folder, plan, earlier, rescore, progress)
            folder.write_run_info(plan)
        gone = {old.id for old in renamed.values()}
        gone |= {i for i in unplanned if i in conflicts and conflicts[i].stage <= 1}
        for run_id in unplanned.keys() - gone:
            _mark_if_outdated(unplanned[run_id], manifest, rescored, run_id in conflicts)
            folder.write_run_info(unplanned[run_id])
        manifest.runs = [i for i in stored | plans if i not in gone]
        write_json(folder.manifest_file, manifest)
        for run_id in gone:
            shutil.rmtree(folder.run_path(run_id))


def find_renamed_run(plan: RunInfo, stored: Iterable[RunInfo]) -> RunInfo | None:
    """Find this run under an earlier name: adding to a sweep renames its methods."""
    keys = [stage.key for stage in plan.stages]
    for info in stored:
        if info.stages and [stage.key for stage in info.stages] == keys[: len(info.stages)]:
            return info
    return None


def _reuse_stored_work(
    folder: RunFolder, plan: RunInfo, stored: RunInfo, rescore: Rescore, progress: Progress
) -> None:
    """Delete the stored stages that the plan lacks, and set its status from the rest."""
    stages = folder.stages(plan)
    keys = {stage.plan.key for stage in stages}
    old = folder.stages(stored.model_copy(update={"id": plan.id}))
    _remove([stage for stage in old if stage.plan.key not in keys])

    for before, stage in pairwise(stages):
        if stage.info() and not stage.steps_file.exists():
            can_redo = before is stages[0] or before.weights_file.exists()
            outcome = "is trained again" if can_redo else "has no loss curve"
            progress.say(f"{stage.steps_file} is lost, so that stage {outcome}.")
            if can_redo:
                stage.info_file.unlink()

    # Stages after the last saved weights are trained again. Earlier stages without weights
    # cannot be scored, so their pending evaluations are dropped.
    trained = [stage for stage in stages[1:] if stage.info()]
    while trained and not trained[-1].weights_file.exists():
        trained.pop().info_file.unlink()
    for stage in (stage for stage in trained if not stage.weights_file.exists()):
        outcomes = {}
        for item in (item for item in stage.plan.items if not stage.holds(item)):
            outcomes[item] = rescore(stage, item)
            if not outcomes[item]:
                stage.plan.drop(item)
        for said in dict.fromkeys(o or "some of its scores are missing" for o in outcomes.values()):
            progress.say(
                f"{plan.title}: the weights of {stage.path.name} were not kept, so {said}."
            )

    plan.trainable_parameters = stored.trainable_parameters
    if stored.status == "diverged" and stored.stages == plan.stages:
        plan.status, plan.problem = stored.status, stored.problem  # it would diverge again
    elif all(stage.is_complete() for stage in (*stages, folder.bare(plan))):
        plan.status = "done"


def _mark_if_outdated(info: RunInfo, now: Manifest, rescored: list[str], is_cut: bool) -> None:
    """Drop the stale scores of a run that the experiment leaves out, and mark it unfinished."""
    tasks, texts = {task.name for task in now.tasks}, {text.name for text in now.texts}
    for stage in (stages := [info.bare, info.initial, *info.stages]):
        for item in stage.items:
            if item.name in rescored or item.name not in (tasks if item.task else texts):
                stage.drop(item)
    is_whole = (set(stages[-1].scores), set(stages[-1].perplexity)) == (tasks, texts)
    if is_cut or (info.status == "done" and not is_whole):
        info.status, info.problem = "unfinished", _OUTDATED


def _remove(stages: list[StageFolder]) -> None:
    for stage in reversed(stages):
        stage.info_file.unlink(missing_ok=True)  # first, so that a kill leaves no half a stage
        if stage.path.exists():
            shutil.rmtree(stage.path)


class Conflict(NamedTuple):
    """The first stage of a stored run that no longer holds, and why."""

    stage: int
    reason: str


@dataclass(frozen=True)
class ConflictFinder:
    """Finds where the work in a folder differs from what is asked for now."""

    folder: RunFolder
    before: Manifest
    now: Manifest
    plans: Iterable[RunInfo]

    def conflict(self, stored: RunInfo, plan: RunInfo | None) -> Conflict | None:
        """Compare a stored run with its plan or, if it has none, with the data and task order."""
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
        return _lost_without_weights(stages, plan) if plan and has_begun else None

    def changed_evaluations(self) -> list[str]:
        """List the tasks and texts that are now scored on other rows, or in another way."""
        tasks = {task.name: task.scoring_key for task in self.before.tasks}
        texts = {text.name: text for text in self.before.texts}
        return [
            *(t.name for t in self.now.tasks if tasks.get(t.name) not in (None, t.scoring_key)),
            *(text.name for text in self.now.texts if texts.get(text.name, text) != text),
        ]

    def _changed_everything(self) -> str | None:
        old, new = self.before.model, self.now.model
        if old and new and (was := ModelIdentity.of(old)) != (now := ModelIdentity.of(new)):
            return f"the model was {old.name} ({was}) and is now {new.name} ({now})"
        if self.before.store_text and not self.now.store_text:
            return "its records may hold text, and `store_text` is now false"
        return None

    def _changed_data(self, stage: StageFolder) -> str | None:
        rows = {task.name: task.train and task.train.digest for task in self.now.tasks}
        for task in stage.plan.tasks:
            if task not in rows:
                return f"the task {task} is gone (it is in {self.folder.path / 'experiment.yaml'})"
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
    was, changes = stored.stages[number - 1], []
    for now in plan.stages[number - 1 : number]:
        if now.key == was.key:
            return None
        changes = RunIdentity(None, was.identity).differences(RunIdentity(None, now.identity))
    return f"for {stored.method}, {', '.join(changes) or 'its stages changed'}"


def _lost_without_weights(stored: list[StageFolder], plan: RunInfo) -> Conflict | None:
    """Find a record that was lost, and that only training the run again can bring back."""
    for stage, now, later in zip(stored, plan.stages, stored[1:], strict=False):
        if stage.info() and later.info() and not stage.weights_file.exists():
            for item in stage.plan.items:
                if item in now.items and not stage.holds(item):
                    file = stage.evaluation_file(item)
                    return Conflict(1, f"{file} is lost, and the weights behind it were not kept")
    return None


def _holds_work(stage: StageFolder) -> bool:
    if stage.plan.title:  # trained elsewhere
        return stage.path.exists()
    return stage.info_file.exists() or stage.checkpoint_file.exists()
