"""What can be told about checkpoints from their folders: their order, and their base model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from curlora.data.model_files import ModelFiles
from curlora.data.tables import format_names
from curlora.errors import InputError

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_STEP = re.compile(r"(?:checkpoint|step|epoch)[-_]?(\d+)$")
_CACHED = re.compile(r"models--(.+?)--(.+?)/snapshots/(\w+)")


def has_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))


def saved_steps(folder: Path) -> list[Path]:
    """Return the checkpoints in a Trainer's output folder, in step order."""
    return sorted(filter(has_weights, folder.glob("checkpoint-*[0-9]")), key=_step)


def expand_checkpoints(names: Sequence[str]) -> Iterator[str]:
    """Replace each Trainer's folder, and each pattern, by its checkpoints in step order.

    Args:
        names: Folders, patterns or Hub ids. A folder with weights of its own stands for those.
    """
    for name in names:
        path = Path(name).expanduser()
        if "*" in path.name and not path.exists():
            if not (found := sorted(filter(has_weights, path.parent.glob(path.name)), key=_step)):
                raise InputError(f"{name}: matches no checkpoint. Check the path.")
            yield from map(str, found)
        else:
            steps = [] if has_weights(path) else saved_steps(path)
            yield from map(str, steps) if steps else [name]


def falling_steps(names: Sequence[str]) -> Iterator[str]:
    """Describe each checkpoint that is given before an earlier one of the same training."""
    for first, second in pairwise(Path(name).absolute() for name in names):
        (series, step), (other_series, other_step) = _step(first), _step(second)
        if series == other_series and step > other_step:
            yield f"{first.name} is given before {second.name}, though it is the later one."


def other_base(recorded: dict[str, Any], folder: Path, base: ModelFiles) -> str | None:
    """Say how the model that an adapter names differs from `base`; None if they are the same.

    Args:
        recorded: The contents of its adapter_config.json.
        folder: The adapter's folder, above which a relative path may have started.
        base: The model that it is put on.
    """
    name, revision = str(recorded.get("base_model_name_or_path") or ""), recorded.get("revision")
    if not name:
        return f"does not name the model that it was trained on, and is put on {base.title}."
    if found := recorded_folder(name, folder):
        is_here = base.folder and base.folder.resolve() == found.resolve()
        if is_here or _has_same_weights(replace(base, folder=found), base):
            return None
    elif _is_same_repository(name, revision, base):
        return None
    at = f" at revision {revision}" if revision else ""
    return f"was trained on {name}{at}, and is put on {base.title}."


def recorded_folder(name: str, adapter: Path) -> Path | None:
    """Find the folder that an adapter names as its base, from here or from above the adapter."""
    places = (start / name for start in (Path(), *adapter.absolute().parents))
    return next((place for place in places if Path(place, "config.json").is_file()), None)


def added_tokens(folder: Path, base: ModelFiles) -> str | None:
    """Describe the tokens that a checkpoint's tokenizer has and the base model's lacks."""
    own, known = replace(base, folder=folder).tokenizer(), base.tokenizer()
    if not (own and known and (added := sorted(own.get_vocab().keys() - known.get_vocab()))):
        return None
    return (
        f"its tokenizer adds {format_names(added)}. The base model's tokenizer is used, so it is "
        "never shown them."
    )


def _step(path: Path) -> tuple[str, int]:
    """Return what a training's checkpoints have in common, and this one's number."""
    found = _STEP.search(text := path.as_posix())
    return (text[: found.start(1)], int(found[1])) if found else (text, 0)


def _has_same_weights(found: ModelFiles, base: ModelFiles) -> bool:
    if base.folder:
        return found.revision() == base.revision()
    return _is_same_repository(found.location, None, base)


def _is_same_repository(name: str, revision: str | None, base: ModelFiles) -> bool:
    if base.folder and not _CACHED.search(base.folder.as_posix()):
        return False
    own, commit = _repository(base.location, base.commit)
    other, revision = _repository(name, revision)
    # The oldest models also answer to their names without an owner, as "gpt2" does.
    is_named = own == other or own.partition("/")[2] == other or other.partition("/")[2] == own
    revisions = (None, "main", base.settings.revision)
    return is_named and (revision in revisions or str(commit).startswith(str(revision)))


def _repository(name: str, revision: str | None) -> tuple[str, str | None]:
    """Read a Hub id, or a path in the Hub's cache."""
    cached = _CACHED.search(name.replace("\\", "/"))
    return (f"{cached[1]}/{cached[2]}".lower(), cached[3]) if cached else (name.lower(), revision)
