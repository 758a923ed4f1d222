"""Fingerprint the local models that a run folder has results for, to notice later changes."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from curlora.checkpoints.trainer_folders import Say, find_trainings
from curlora.data.fingerprints import fingerprint
from curlora.errors import InputError
from curlora.store.folder import RunFolder
from curlora.store.manifest import SavedModel


def record_saved_models(
    folder: RunFolder, models: Sequence[object], base: object = None, given: Iterable[object] = ()
) -> list[SavedModel]:
    """Return a path and fingerprint record for each local model that is about to be measured.

    Args:
        folder: The run folder.
        models: The model of each stage, from stage 1. Hub ids and models in memory are skipped.
        base: The base model.
        given: The names as the user gave them. A trainer's folder among them is recorded too,
            since its final weights may be replaced, or its training may go on.
    """
    found = [record_saved_model(folder, base, stage=None)]
    for stage, model in enumerate(models, start=1):
        found.append(record_saved_model(folder, model, stage))
    for name in given:
        if _local_path(name) and name not in models:
            last = find_trainings(str(name), _ignore)[-1].in_order()[-1]
            if last in models:
                found.append(record_saved_model(folder, name, models.index(last) + 1))
    return [saved for saved in found if saved]


def record_saved_model(folder: RunFolder, model: object, stage: int | None) -> SavedModel | None:
    """Return a record of one model's path and fingerprint, or None if it is not a local path.

    Args:
        folder: The run folder.
        model: A model's folder, or a trainer's.
        stage: The number of the stage that has its results, or None for the base model.
    """
    path = _local_path(model)
    if path is None:
        return None
    place = folder.relative_path(path)
    return SavedModel(stage=stage, folder=place, fingerprint=_fingerprint_last_model(path, _ignore))


def has_changed(folder: RunFolder, saved: SavedModel, say: Say) -> bool:
    """Return whether a recorded model's files have been overwritten since it was measured.

    Args:
        folder: The run folder.
        saved: The model's record. The folder that it names must exist.
        say: Called with a notice for each checkpoint there that cannot be read.
    """
    return _fingerprint_last_model(Path(saved_model_path(folder, saved)), say) != saved.fingerprint


def saved_model_path(folder: RunFolder, saved: SavedModel) -> str:
    """Return the path of a model recorded in a run folder, relative to the working directory."""
    return os.path.relpath((folder.path.resolve() / saved.folder).resolve())


def _fingerprint_last_model(path: Path, say: Say) -> str:
    """Return the fingerprint of a trainer folder's last model, or else of `path` itself."""
    try:
        last = Path(find_trainings(str(path), say)[-1].last)
    except InputError:  # it holds no model any more, or is a stage of a run
        last = path
    return fingerprint(last)


def _local_path(model: object) -> Path | None:
    """Return `model` as a `Path` if it names something on this disk, or else None."""
    if isinstance(model, str | os.PathLike) and Path(model).expanduser().exists():
        return Path(model).expanduser()
    return None


def _ignore(notice: str) -> None:
    """Discard a notice, since the command has already shown it to the user."""
