"""Find the base model that an adapter names, and tell whether another model is the same one."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from curlora.data.hub import cached_file
from curlora.data.model_files import ModelFiles
from curlora.data.saved_weights import whole_model_files, whole_model_problem
from curlora.data.tensor_files import hold_same_values

_HUB_CACHE = re.compile(r"models--(?:([^/]+?)--)?([^/]+)/snapshots/(\w+)")
_MODELSCOPE_CACHE = re.compile(
    r"modelscope/(?:hub/)?(?:models/)?([^/]+?)(?:/|--)([^/]+)(?:/snapshots/[^/]+)?/?$"
)
_MIRRORS = ("unsloth", "mlx-community")
"""Owners on the Hub that publish other owners' models under the same names."""
_PRECISION_SUFFIX = re.compile(r"(-(unsloth|bnb|mlx|\dbit|bf16|fp16))+$")


@dataclass(frozen=True)
class OtherBase:
    """A warning that an adapter is being loaded on a model not known to be its base model.

    Args:
        message: A sentence that follows the adapter's name.
        is_different: True if the weights or Hub ids prove that the two models differ. False if
            there is no evidence either way, as when the folder that the adapter names has moved.
    """

    message: str
    is_different: bool


def named_base(recorded: dict[str, Any]) -> str:
    """Return the base model's name from PEFT's or MLX-LM's adapter_config.json, or else ""."""
    return str(recorded.get("base_model_name_or_path") or recorded.get("model") or "")


def recorded_folder(name: str, adapter: Path) -> Path | None:
    """Return the local model folder that an adapter's config names as its base, or None.

    A relative `name` is tried from the working directory, and then from each parent of the
    `adapter` folder.
    """
    places = (start / name for start in (Path(), *adapter.absolute().parents))
    return next((place for place in places if _is_model_folder(place)), None)


def hub_id(name: str, revision: str | None) -> tuple[str, str | None]:
    """Convert a path in a download cache to the Hub id and revision that were downloaded.

    Any other name is returned unchanged, with `revision`.

    Args:
        name: A Hub id or a path. ms-swift records a path in ModelScope's or the Hub's cache.
        revision: The revision that was recorded with it.
    """
    path = name.replace("\\", "/")
    cached = _HUB_CACHE.search(path)
    if cached:
        return "/".join(filter(None, [cached[1], cached[2]])), cached[3]
    cached = _MODELSCOPE_CACHE.search(path)
    if cached:
        return f"{cached[1]}/{cached[2].replace('___', '.')}", None
    return name, revision


def other_base(recorded: dict[str, Any], folder: Path, base: ModelFiles) -> OtherBase | None:
    """Check whether an adapter was trained on `base`. Return None if so, or else a warning.

    The weights are compared if both models are on this machine. Otherwise the names are compared.

    Args:
        recorded: The contents of the adapter's adapter_config.json.
        folder: The adapter's folder. A relative path to its base may start in a parent of this.
        base: The model that the adapter is being loaded on.
    """
    name, revision = named_base(recorded), recorded.get("revision")
    if not name:
        return OtherBase(
            f"does not name the model that it was trained on, and is put on {base.title}.", False
        )
    at_revision = f" at revision {revision}" if revision else ""
    message = f"was trained on {name}{at_revision}, and is put on {base.title}."
    base_folder = base.folder or cached_folder(base.settings.name, base.commit)
    trained_on_folder = recorded_folder(name, folder)
    repository, revision = hub_id(
        name if trained_on_folder is None else trained_on_folder.as_posix(), revision
    )
    if trained_on_folder is None and _is_same_repository(repository, revision, base):
        return None
    trained_on_folder = trained_on_folder or cached_folder(repository, revision)
    if base_folder and trained_on_folder and base_folder.resolve() == trained_on_folder.resolve():
        return None
    if (
        base_folder
        and trained_on_folder
        and _has_safetensors(base_folder)
        and _has_safetensors(trained_on_folder)
    ):
        is_same = hold_same_values(
            whole_model_files(base_folder), whole_model_files(trained_on_folder)
        )
        return None if is_same else OtherBase(message, True)
    if _is_same_repository(repository, revision, base):
        return None
    base_id = hub_id(base.location, None)[0]
    is_named_alike = _plain_name(repository) == _plain_name(base_id)
    if _is_path(repository, folder):
        is_different = False
    elif base.folder and base_id == base.location:  # a download is usually named after its id
        is_different = not is_named_alike
    else:
        is_mirrored = any(
            each.partition("/")[0].lower() in _MIRRORS for each in (repository, base_id)
        )
        is_different = not (
            is_named_alike and is_mirrored and repository.lower() != base_id.lower()
        )
    if not is_different:
        message += (
            " Their weights are not both here to be compared, so they are taken for one model."
        )
    return OtherBase(message, is_different)


def _is_model_folder(path: Path) -> bool:
    try:
        return (path / "config.json").is_file()
    except OSError:  # such as a path in another user's home
        return False


def _has_safetensors(folder: Path) -> bool:
    return any(file.suffix == ".safetensors" for file in whole_model_files(folder))


def cached_folder(repository: str, revision: str | None) -> Path | None:
    """Return a model's folder in the Hub cache, or None if it is absent or lacks weights."""
    config = cached_file(repository, "config.json", revision=revision)
    return config.parent if config and not whole_model_problem(config.parent) else None


def _is_path(name: str, adapter: Path) -> bool:
    """Return whether a model name is a local path, existing or not, rather than a Hub id.

    "a/b" counts as a path only if "a" is a folder in the working directory or in a parent of the
    `adapter` folder.
    """
    if name.startswith((".", "/", "~")) or name.count("/") != 1 or "\\" in name:
        return True
    first = name.partition("/")[0]
    return any((start / first).is_dir() for start in (Path(), *adapter.absolute().parents))


def _plain_name(name: str) -> str:
    """Return a model's lower-case name without its owner, path or suffixes such as "-bnb-4bit".

    Mirrors add those suffixes. The prefix "meta-" is dropped too.
    """
    last = name.replace("\\", "/").rstrip("/").rpartition("/")[2].lower()
    return _PRECISION_SUFFIX.sub("", last).removeprefix("meta-")


def _is_same_repository(name: str, revision: str | None, base: ModelFiles) -> bool:
    """Return whether a Hub id and revision name the repository and commit that `base` is from."""
    base_id, commit = hub_id(base.location, base.commit)
    if base.folder and base_id == base.location:
        return False
    base_id, other_id = base_id.lower(), name.lower()
    # The oldest models also answer to their names without an owner, as "gpt2" does.
    is_named = (
        base_id == other_id
        or base_id.partition("/")[2] == other_id
        or other_id.partition("/")[2] == base_id
    )
    revisions = (None, "main", base.settings.revision)
    return is_named and (revision in revisions or str(commit).startswith(str(revision)))
