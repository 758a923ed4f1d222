"""Gather what is still known of a run folder's classification tasks, whose files may be gone."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from curlora.config import TaskConfig, load_experiment
from curlora.config.saving import recorded_task
from curlora.data.amendments import Amendment
from curlora.data.examples import Split, TaskData
from curlora.data.inputs import load_inputs
from curlora.errors import InputError
from curlora.store.folder import RunFolder
from curlora.store.manifest import Manifest, TaskInfo
from curlora.store.stored_tasks import StoredTaskLoader
from curlora.store.task_records import read_split


def stored_tasks(folder: RunFolder, manifest: Manifest) -> dict[str, TaskData]:
    """Return each task that has a head, as it was read, from the folder's records alone."""
    return {info.name: _stored_task(folder, info) for info in manifest.tasks if info.head}


def with_rows_from_files(
    tasks: dict[str, TaskData], folder: RunFolder, experiment_file: Path, data_dir: Path | None
) -> dict[str, TaskData]:
    """Return the tasks with the rows of each file that is still there, and has not changed.

    Args:
        tasks: What `stored_tasks` returned.
        folder: The run folder.
        experiment_file: Says where the files are.
        data_dir: A folder to read the built-in data sets from, in place of the Hub.
    """
    manifest = folder.require_manifest()
    found = dict(tasks)
    # The files are a help and no need. What cannot be done without them is said where it arises.
    with suppress(InputError):
        experiment = load_experiment(experiment_file, overrides={"perplexity": []})
        # The folder cannot stand in for a watched task's file, as it does for a trained one's.
        readable = [task for task in experiment.file.tasks if not _is_watched_and_gone(task)]
        experiment = replace(
            experiment, file=experiment.file.model_copy(update={"tasks": readable})
        )
        loader = StoredTaskLoader(folder, manifest, experiment, data_dir)
        inputs = load_inputs(experiment, data_dir, loader, (), loader.text, manifest.amendments)
        for name in tasks.keys() & inputs.tasks.keys():
            stored, read = tasks[name], inputs.tasks[name].as_read
            found[name] = replace(
                stored,
                train=_fuller(stored.train, read.train),
                eval=_fuller(stored.eval, read.eval),
                dev=stored.dev and _fuller(stored.dev, read.dev),
            )
    return found


def other_tasks_with(folder: RunFolder, manifest: Manifest, amendment: Amendment) -> list[str]:
    """Return the tasks outside an amendment that have any of the texts which it removes."""
    removed = {bytes.fromhex(text.text_hash) for text in amendment.removed}
    found = []
    for info in manifest.tasks if removed else ():
        recorded = {"train": info.train, "eval": info.eval, "dev": info.dev}
        splits = (read_split(folder, info.name, role, s) for role, s in recorded.items() if s)
        if info.name not in amendment.tasks and any(removed & {*s.text_hashes} for s in splits):
            found.append(info.name)
    return found


def _is_watched_and_gone(task: TaskConfig) -> bool:
    """Return whether a task is only watched, and its file is no longer there."""
    source = task.eval_source
    return bool(task.watch and source and source.path and not source.path.exists())


def _stored_task(folder: RunFolder, info: TaskInfo) -> TaskData:
    """Return a task with its held-out rows if the folder keeps them, and its other rows' hashes."""
    task = recorded_task(info.name, info.settings).model_copy(update={"watch": not info.train})
    train = read_split(folder, info.name, "train", info.train) if info.train else Split([])
    dev = read_split(folder, info.name, "dev", info.dev) if info.dev else None
    evaluation = read_split(folder, info.name, "eval", info.eval)
    return TaskData(task, info.classes, train, evaluation, dev=dev)


def _fuller(stored: Split, read: Split | None) -> Split:
    """Return the split that was `read` from a file if the folder lacks those very rows."""
    if read and read.examples and not stored.examples and read.digest == stored.digest:
        return read
    return stored
