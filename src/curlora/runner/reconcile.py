"""Fit an experiment into a folder that may hold earlier work, without ever mixing the two."""

import shutil
from typing import Any

from curlora.errors import InputError
from curlora.progress import Progress
from curlora.records.folder import RunFolder, StageFolder, write_json
from curlora.records.types import Manifest, ModelInfo, RunInfo

_OUTDATED = "the tasks or texts changed after it ran; include it in the experiment to update it"


def reconcile(
    folder: RunFolder, manifest: Manifest, plans: list[RunInfo], overwrite: bool, progress: Progress
) -> None:
    """Write the manifest and the plans. A plan whose work is all there is marked as ended."""
    before = folder.manifest() or manifest
    stored = {info.id: info for info in map(folder.run_info, before.runs) if info}
    planned = {plan.id for plan in plans}
    others = [info for info in stored.values() if info.id not in planned]
    renamed = {plan.id: twin for plan in plans if (twin := _renamed(plan, stored, others))}
    others = [info for info in others if info not in renamed.values()]

    conflicts = {
        plan.id: _conflict(folder, before, manifest, stored[plan.id], plan)
        for plan in plans
        if plan.id in stored
    } | {info.id: _conflict(folder, before, manifest, info, None) for info in others}
    reasons = list(dict.fromkeys(reason for reason in conflicts.values() if reason))
    if reasons and not overwrite:
        raise InputError(
            f"{folder.path} holds work that was done differently: {'; '.join(reasons[:4])}. Use "
            "another --out, or add --overwrite to replace the work that differs."
        )

    for plan in plans:
        if twin := renamed.get(plan.id):
            shutil.copytree(folder.run_path(twin.id), folder.run_path(plan.id), dirs_exist_ok=True)
        _adopt(folder, plan, stored.get(plan.id) or twin)
    kept = [info for info in others if not conflicts[info.id]]
    changed = _changed_evaluations(before, manifest)
    for info in kept:
        _mark_if_outdated(folder, info, manifest, changed)
    if changed and stored:
        progress.say(f"What {', '.join(changed)} is scored on changed, so it is scored again.")

    current = planned | {info.id for info in kept}
    manifest.runs = [i for i in dict.fromkeys([*stored, *(p.id for p in plans)]) if i in current]
    write_json(folder.manifest_file, manifest)
    for run_id in stored.keys() - current:
        shutil.rmtree(folder.run_path(run_id))


def _renamed(plan: RunInfo, stored: dict[str, RunInfo], others: list[RunInfo]) -> RunInfo | None:
    """The same run under an earlier name: adding to a sweep changes what its methods are called."""
    if plan.id in stored:
        return None
    keys = [stage.key for stage in plan.stages]
    twins = (info for info in others if [s.key for s in info.stages] == keys[: len(info.stages)])
    return next(twins, None)


def _conflict(
    folder: RunFolder, before: Manifest, now: Manifest, stored: RunInfo, plan: RunInfo | None
) -> str | None:
    """How the work that `stored` has done differs from what is asked for now."""
    begun = [stage.plan for stage in folder.stages(stored)[1:] if _holds_work(stage)]
    if not begun:
        return None
    old, new = before.model, now.model
    if old and new and _weights(old) != _weights(new):
        return f"the model was {old.name} ({_weights(old)}) and is now {new.name} ({_weights(new)})"
    rows = {task.name: task.train and task.train.digest for task in now.tasks}
    for number, stage in enumerate(begun):
        for task in stage.tasks:
            if task not in rows:
                return f"the task {task} is gone"
            if stage.identity.get(f"{task}.training rows", rows[task]) != rows[task]:
                return f"the training rows of {task} changed"
        if plan and (number >= len(plan.stages) or stage.key != plan.stages[number].key):
            wanted = plan.stages[min(number, len(plan.stages) - 1)]
            return f"for {stored.method}, {_difference(stage.identity, wanted.identity)}"
    return None


def _weights(model: ModelInfo) -> str:
    return f"revision {model.revision[:12]}, {model.settings.get('quantize') or model.dtype}"


def _holds_work(stage: StageFolder) -> bool:
    if stage.plan.title:  # trained elsewhere
        return stage.path.exists()
    return stage.info_file.exists() or stage.checkpoint_file.exists()


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str:
    keys = [key for key in old | new if old.get(key, ...) != new.get(key, ...)]
    return (
        ", ".join(
            f"`{key}` was {old.get(key, 'the default')} and is now {new.get(key, 'the default')}"
            for key in (["tasks"] if "tasks" in keys else keys)
        )
        or "the starting point changed"
    )


def _adopt(folder: RunFolder, plan: RunInfo, stored: RunInfo | None) -> None:
    """Keep of `stored` what the plan can use."""
    if stored:
        keys = [stage.plan.key for stage in folder.stages(plan)]
        old_stages = folder.stages(stored.model_copy(update={"id": plan.id}))
        for number, stage in reversed(list(enumerate(old_stages))):
            if keys[number : number + 1] != [stage.plan.key] and stage.path.exists():
                shutil.rmtree(stage.path)
        plan.trainable_parameters = stored.trainable_parameters
        if stored.status == "diverged" and stored.stages == plan.stages:
            plan.status, plan.problem = stored.status, stored.problem  # and would again
        elif all(stage.is_complete() for stage in folder.stages(plan)):
            plan.status = "done"
    folder.write_run_info(plan)


def _changed_evaluations(before: Manifest, now: Manifest) -> list[str]:
    rows = {task.name: task.eval.digest for task in before.tasks}
    texts = {text.name: text for text in before.texts}
    return [
        *(task.name for task in now.tasks if rows.get(task.name) not in (None, task.eval.digest)),
        *(text.name for text in now.texts if texts.get(text.name, text) != text),
    ]


def _mark_if_outdated(folder: RunFolder, info: RunInfo, now: Manifest, changed: list[str]) -> None:
    """A run that is left out of the experiment must not pass for one that was scored as it asks."""
    tasks, texts = {task.name for task in now.tasks}, {text.name for text in now.texts}
    for stage in (info.initial, *info.stages):
        stage.scores = {n: k for n, k in stage.scores.items() if n in tasks - set(changed)}
        stage.perplexity = {n: k for n, k in stage.perplexity.items() if n in texts - set(changed)}
    last = info.stages[-1]
    if info.status == "done" and (set(last.scores), set(last.perplexity)) != (tasks, texts):
        info.status, info.problem = "unfinished", _OUTDATED
    folder.write_run_info(info)
