"""Check that a command may write to a folder, which stays reserved for its first purpose."""

import os
from collections.abc import Sequence
from pathlib import Path

from curlora.data.checkpoint_names import training_folder
from curlora.data.deployed_names import is_url
from curlora.errors import InputError
from curlora.store.folder import RunFolder
from curlora.store.manifest import FolderKind
from curlora.store.ownership import claim

IN_MEMORY = "in memory: "
"""Starts the name of a model that has no folder. A hash of its weights follows."""

_CONTENTS = {
    "experiment": "an experiment",
    "diff": "a `curlora diff`",
    "watch": "the records of `watch`",
    "score": "the records of `curlora score`",
}


def made_for(folder: RunFolder, names: Sequence[str]) -> list[str]:
    """Return model or file names in the normalised form of a manifest's `made_for` list.

    Different spellings of one path give the same name, and duplicates are removed.

    Args:
        folder: The run folder. Paths are made relative to it, so that a project can be moved.
        names: Paths, Hub ids, URLs or names that start with `IN_MEMORY`. The checkpoints of one
            training count as one model.
    """
    found = []
    for name in names:
        if name.startswith(IN_MEMORY) or is_url(name):
            found.append(name)
        else:  # a Hub id is taken for a path too, so that a model keeps its folder once deleted
            found.append(folder.relative_path(training_folder(Path(name).expanduser().resolve())))
    return list(dict.fromkeys(found))


def require_usable(folder: RunFolder, kind: FolderKind, names: Sequence[str] = ()) -> None:
    """Raise `InputError` if a folder holds other results, or files that would be replaced.

    Args:
        folder: The folder that a command is about to write to.
        kind: What the command writes.
        names: The models, or the table, that it was given.
    """
    if folder.path.is_file():
        raise InputError(f"--out {folder.path}: is a file. Give a folder.")
    paths = [folder.manifest_file, *folder.report_files]
    if not (folder.has_manifest or folder.run_ids()):
        paths.append(folder.path / "inputs")
        if kind == "experiment":
            paths.append(folder.experiment_file)
    claim(folder, paths)
    earlier = folder.manifest() or folder.imported.manifest()
    if not earlier:
        return
    if earlier.kind != kind:
        raise InputError(
            f"--out {folder.path}: holds {_CONTENTS[earlier.kind]}. Give another folder."
        )
    if earlier.made_for and not is_made_for(folder, names):
        others = [name for name in earlier.made_for if name not in made_for(folder, names)]
        place = others[0] if is_url(others[0]) else os.path.relpath(folder.path / others[0])
        shown = "another model in memory" if others[0].startswith(IN_MEMORY) else place
        raise InputError(
            f"--out {folder.path}: holds the results of {shown}, which would be lost. Give "
            "another folder, or delete this one."
        )


def is_made_for(folder: RunFolder, names: Sequence[str]) -> bool:
    """Return whether every model or table that `folder` has results of is among `names`.

    Returns False if the folder does not record what it was made for.
    """
    manifest = RunFolder.open(folder.path).require_manifest()
    earlier = manifest.made_for
    if not earlier and manifest.diff:  # earlier releases kept only the paths as they were given
        earlier = made_for(folder, list(manifest.diff.locations.values()))
    return bool(earlier) and set(earlier) <= set(made_for(folder, names))
