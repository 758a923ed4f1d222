"""Open and resume the folders of earlier releases, whose defaults, reading or scoring differed."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from safetensors import SafetensorError, safe_open

from curlora.config import Experiment, Method, Run, TaskConfig
from curlora.data.anchors import anchors_in_chats, with_anchor_chat
from curlora.data.examples import TaskData
from curlora.data.inputs import Inputs, TaskLoader
from curlora.data.model_files import ModelFiles
from curlora.data.old_reading import old_reading
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.runtime import in_first_process
from curlora.store.files import as_predictions, read_table, stored_key, write_predictions
from curlora.store.folder import RunFolder, StageFolder
from curlora.store.manifest import Manifest, TaskInfo
from curlora.store.measurements import EvalItem, Predictions
from curlora.store.run_records import RunInfo


@in_first_process
def _stored_runs_of_model(
    folder: RunFolder, files: ModelFiles
) -> tuple[Manifest, list[RunInfo]] | None:
    """Return a folder's manifest and runs, or None unless its base model is the one in `files`."""
    manifest = folder.manifest()
    if not (manifest and manifest.model and files.is_revision(manifest.model.revision)):
        return None
    return manifest, [info for info in map(folder.run_info, manifest.runs) if info]


def keep_plain_anchors(
    experiment: Experiment, folder: RunFolder, files: ModelFiles
) -> tuple[Experiment, list[str]]:
    """Keep `anchor` on plain text for methods whose stored runs began that way.

    The default is now to anchor in chats if the model has a chat template, which would invalidate
    those runs.

    Args:
        experiment: The experiment, before it is fitted to its model.
        folder: Its run folder, which may not exist yet.
        files: The base model.
    Returns:
        The experiment, and a notice for each method that was kept.
    """
    switched = [method for method in experiment.methods if anchors_in_chats(method, files)]
    found = _stored_runs_of_model(folder, files) if switched else None
    if not found:
        return experiment, []
    _, stored = found
    # A whole sweep stays alike, or its variants would differ in more than what is swept.
    entries = {
        method.entry
        for method in switched
        if any(map(_has_plain_anchor, _runs_of(method, experiment, stored)))
    }
    kept = {method.name for method in switched if method.entry in entries}
    methods = [with_anchor_chat(m, False) if m.name in kept else m for m in experiment.methods]
    notices = [
        f"{name}: its `anchor` stays on plain text, as its runs in this folder began. To anchor "
        "in chats, use another --out."
        for name in sorted(kept)
    ]
    return replace(experiment, methods=methods), notices


def _runs_of(method: Method, experiment: Experiment, stored: list[RunInfo]) -> list[RunInfo]:
    """Find a method's stored runs: by name, or by settings if a wider sweep has renamed it."""
    by_name = [info for info in stored if info.method == method.name]
    if by_name or experiment.is_selection:
        return by_name
    names, settings = {each.name for each in experiment.methods}, method.settings()
    return [i for i in stored if i.method not in names and _has_same_settings(i.settings, settings)]


def _has_same_settings(stored: dict[str, Any], now: dict[str, Any]) -> bool:
    """Return whether a stored method's settings equal `now`, which may have more tasks."""
    training = {task: now["training"].get(task) for task in stored.get("training", {})}
    return bool(stored == json.loads(json.dumps(now | {"training": training})))


def _has_plain_anchor(info: RunInfo) -> bool:
    """Return whether a stored run has an `anchor` strategy with neither `chat` nor `text`."""
    anchors = (each for each in info.settings.get("strategy") or () if each["name"] == "anchor")
    return any(not (each.get("chat") or each.get("text")) for each in anchors)


def methods_that_dropped(
    classes: Collection[str], folder: RunFolder, files: ModelFiles
) -> set[str]:
    """Return the stored methods that already trained a classifier without rows of `classes`.

    The set is empty if the folder has no runs of this classifier, if those runs used a new head, or
    if they had training rows of any of these classes.

    Args:
        classes: The classifier's classes that the experiment has no training rows of.
        folder: The run folder, which may not exist yet.
        files: The classifier.
    """
    found = _stored_runs_of_model(folder, files) if classes else None
    if not found:
        return set()
    manifest, stored = found
    trained = [task for task in manifest.tasks if task.train]
    if not trained or (manifest.model and manifest.model.settings.get("new_head")):
        return set()
    for task in trained:
        if task.head == trained[0].head and task.train and task.train.classes.keys() & classes:
            return set()
    return {info.method for info in stored}


def scored_with_default_max_new_tokens(inputs: Inputs, manifest: Manifest | None) -> set[str]:
    """Return the generation tasks that a folder scored with format 1's default `max_new_tokens`.

    These tasks keep that limit. With another limit, stages whose weights were not kept would lose
    their scores.

    Args:
        inputs: The experiment's tasks.
        manifest: The folder's manifest, if it has one.
    """
    rows = {name: data.eval.digest for name, data in inputs.tasks.items()}
    return {
        task.name
        for task in (manifest.tasks if manifest else ())
        if rows.get(task.name) == task.eval.digest
        and task.format == "generation"
        and "max_new_tokens" not in task.settings
    }


def stage_key(previous: str, identity: dict[str, Any], stored: dict[str, dict[str, Any]]) -> str:
    """Return the key of a stage, or the key under which an earlier release stored that stage.

    Up to 89ee8d9, a key did not cover the code that a user's strategy imports. Such a stage keeps
    its key. Its identity gains that code's digest, and a later edit then changes the key.

    Args:
        previous: The key of the weights that the stage starts from.
        identity: Everything else that the stage depends on.
        stored: What `stored_identities` returned.
    """
    imported = [name for name in identity if name.endswith(".imported code")]
    old_key = digest(previous, {k: v for k, v in identity.items() if k not in imported})
    recorded = stored.get(old_key)
    if recorded and all(recorded.get(name) in (None, identity[name]) for name in imported):
        return old_key
    return digest(previous, identity)


@in_first_process
def stored_identities(folder: RunFolder) -> dict[str, dict[str, Any]]:
    """Return what each stage in a run folder depends on, by the stage's key."""
    infos = filter(None, map(folder.run_info, folder.run_ids()))
    return {stage.key: stage.identity for info in infos for stage in info.stages}


def with_stored_layers(
    folder: RunFolder, runs: Sequence[tuple[Run, RunInfo]]
) -> list[tuple[Run, RunInfo]]:
    """Return `runs`, each set to adapt the same layers as its method's stored runs.

    The first release chose other layers of multimodal and hybrid models under the same settings. A
    method's seeds are pooled, so a new seed must adapt the same layers as the old ones.

    Args:
        folder: The run folder, which holds only work that agrees with the experiment.
        runs: The runs that have yet to end, with their plans.
    """
    names = {run.method.name for run, _ in runs if "target_modules" in run.method.options}
    layers = _layers_by_method(folder, names) if names else {}
    return [
        (replace(run, method=replace(run.method, layers=layers.get(run.method.name))), plan)
        for run, plan in runs
    ]


@in_first_process
def _layers_by_method(folder: RunFolder, methods: set[str]) -> dict[str, set[str]]:
    """Return the layers that each of `methods` adapts, read from its oldest stored weights."""
    layers: dict[str, set[str]] = {}
    for info in folder.run_infos(folder.require_manifest()):  # the oldest first
        if info.method not in methods or info.method in layers:
            continue
        stages = folder.stages(info)[1:]
        for file in (f for stage in stages for f in (stage.weights_file, stage.checkpoint_file)):
            try:
                with safe_open(file, "numpy") as weights:
                    names = [name for name in weights.keys() if name.startswith("adapter/")]  # noqa: SIM118
            except (OSError, SafetensorError):  # absent, or damaged, which its own run reports
                continue
            layers[info.method] = adapted_layers(names)
            break
    return layers


def adapted_layers(names: Iterable[str]) -> set[str]:
    """Return the layer paths that occur in the tensor `names` of a saved LoRA or CURLoRA."""
    return {re.sub(r".*?/base_model\.model\.|\.(cur)?lora_.*", "", name) for name in names}


def revised_key(key: str) -> str:
    """Return the evaluation key under scoring version 2 that replaces the version 1 `key`."""
    return digest(key, "scoring 2")


def scores_as_squad(task: TaskConfig) -> bool:
    """Return whether `task` is scored as the first release scored `f1` and `exact_match`.

    That is so for the SQuAD metrics without a chat template.
    """
    return task.metric in ("squad_f1", "squad_exact_match") and not task.chat


class _FirstReleaseTask(TaskConfig):
    reads_as_first_release = True


def is_as_trained(data: TaskData, info: TaskInfo) -> bool:
    """Return whether `data` has the training rows that `info` records, or `info` records none."""
    return not info.train or data.train.digest == info.train.digest


def read_as_first_release(load: TaskLoader, task: TaskConfig, info: TaskInfo) -> TaskData | None:
    """Load a task as the first release read it, and return it if the folder used those rows.

    That release read only a chat's roles and texts, and took each label as written. Returns None if
    the rows cannot be read that way, or do not match.

    Args:
        load: Reads the task.
        task: The task's settings.
        info: The manifest's record of the task.
    """
    if task.split_by_class:  # which it did not have
        return None
    with suppress(InputError), old_reading():
        data = load(_FirstReleaseTask.model_construct(task.model_fields_set, **dict(task)))
        is_as_scored = data.eval.digest == info.eval.digest
        if is_as_trained(data, info) and (info.train or is_as_scored):
            ignored = "tools, reasoning and weights" if task.messages else "lists of labels"
            notice = (
                f"{task.name}: is read as it was when this folder was trained, without regard to "
                f"its {ignored}. To have them read, use another --out."
            )
            return replace(data, notices=(*data.notices, notice))
    return None


def rescore_stored_answers(
    inputs: Inputs, score_texts: Callable[..., Predictions], stage: StageFolder, item: EvalItem
) -> str | None:
    """Store an evaluation under its revised key, scoring its answers again if they were stored.

    Args:
        inputs: The experiment's tasks.
        score_texts: Given a task, its rows and the stored answers, scores those answers again.
        stage: A stage without weights.
        item: An evaluation that the stage lacks under its current key.
    Returns:
        What was done, for the user; or None if no stored file differs in its scoring alone.
    """
    path = stage.evaluation_file(item)
    table = read_table(path, None)
    if table is None or revised_key(stored_key(table)) != item.key:
        return None
    data = inputs.tasks[item.name]
    rows = as_predictions(table)
    split = data.dev if data.dev and item.kind == "dev" else data.eval
    can_rescore = data.task.writes_answers and any(rows.gold)
    if can_rescore:
        rows = score_texts(data.task, split.examples, rows)
    write_predictions(path, rows, item.key)
    if can_rescore:
        return f"the stored answers to {item.name} were scored again"
    return f"{item.name} keeps the scores that an earlier version gave it"
