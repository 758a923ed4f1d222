"""Read a trainer's output folder, in the same way for `diff`, `evaluate` and `repair`.

A folder expands to its numbered checkpoints in step order, followed by its final weights.
"""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from curlora.checkpoints.folders import is_stage
from curlora.data.checkpoint_names import NUMBERED_CHECKPOINTS
from curlora.data.fingerprints import file_digest
from curlora.data.json_settings import read_settings
from curlora.data.saved_weights import (
    ADAPTER_CONFIG,
    GGUF_ADVICE,
    adapter_file,
    folder_of,
    foreign_format,
    holds_weights,
    is_mlx_file,
    weight_files,
    weights_problem,
)
from curlora.errors import InputError
from curlora.names import format_names

Say = Callable[[str], None]

_SWIFT_RUN = re.compile(r"v(\d+)-\d{8}-\d{6}")
_STEP = re.compile(r"(?:checkpoint|step|epoch)[-_]?(\d+)$|(\d+)_adapters\.safetensors$")
_NO_EFFECT = ("base_model_name_or_path", "_name_or_path", "inference_mode", "use_cache")
"""Settings that a trainer may change for its final save, and that change no output."""


@dataclass(frozen=True)
class Training:
    """The checkpoints and final model of one training run. There is at least one model.

    Args:
        steps: The paths of the readable numbered checkpoints, in training order.
        final: The name that the user gave, if it holds weights directly or is a Hub id.
    """

    steps: list[str]
    final: str | None

    @property
    def last(self) -> str:
        """The final model, or the latest checkpoint if there are no final weights."""
        return self.final or self.steps[-1]

    def in_order(self) -> list[str]:
        """Return the checkpoints, then the final model unless it equals the last checkpoint."""
        if not self.final:
            return self.steps
        if self.steps and _is_same_model(Path(self.final).expanduser(), Path(self.steps[-1])):
            return self.steps
        return [*self.steps, self.final]


def find_trainings(name: str, say: Say) -> list[Training]:
    """Expand a path, pattern or Hub id into training runs and their checkpoints.

    Raises `InputError` if `name` holds no model that can be read.

    Args:
        name: A folder, a Hub id, one of MLX-LM's files, or a pattern with `*` in its last part.
        say: Called with a notice for everything that is left out.
    Returns:
        One training, or one for each of a pattern's matches, in step order.
    """
    path = Path(name).expanduser()
    if "*" not in path.name or path.exists():
        return [_read_training(name, say)]
    matches = sorted(path.parent.glob(path.name), key=_series_and_step)
    trainings, errors = [], []
    for match in matches:
        if not (match.is_dir() or is_mlx_file(match)):
            continue
        try:
            trainings.append(_read_training(str(match), say))
        except InputError as error:
            errors.append(str(error))
    if errors and not trainings:
        raise InputError(errors[-1])
    if not trainings:
        raise InputError(f"{name}: matches no checkpoint. Check the path.")
    for problem in errors:
        say(f"Left out: {problem}")
    return trainings


def models_in_order(name: str, say: Say) -> list[str]:
    """Return every checkpoint and final model under `name`, in training order.

    The arguments are those of `find_trainings`.
    """
    return [model for training in find_trainings(name, say) for model in training.in_order()]


def last_model(name: str, say: Say) -> str:
    """Return the final model under `name`, or its last checkpoint if it has no final weights.

    In the second case, the user is told. The arguments are those of `find_trainings`.
    """
    last = find_trainings(name, say)[-1].last
    if last != name:
        say(f"{name}: has no final weights, so its last checkpoint is taken, which is {last}.")
    return last


def out_of_order_warnings(names: Sequence[str]) -> Iterator[str]:
    """Yield a warning wherever `names` lists a checkpoint just before an earlier one of its run."""
    for first, second in pairwise(Path(name).absolute() for name in names):
        series, step = _series_and_step(first)
        other_series, other_step = _series_and_step(second)
        if series == other_series and step > other_step:
            yield f"{first.name} is given before {second.name}, though it is the later one."


def _read_training(name: str, say: Say) -> Training:
    """Return the `Training` for one path or Hub id. Raise `InputError` if it is unreadable."""
    path = Path(name).expanduser()
    if name.lower().endswith(("gguf", "gguf/")) and not (path.is_dir() and weight_files(path)):
        raise InputError(f"{name}: {GGUF_ADVICE}")
    if path.is_symlink() and not path.exists():
        raise InputError(
            f"{name}: is a link to {path.readlink()}, which is gone. Give {path.parent}, for the "
            "checkpoints that are there."
        )
    if path.is_file() and not is_mlx_file(path):
        raise InputError(f"{name}: is a file. Give the folder that holds it.")
    if not path.exists() or is_stage(path):  # a Hub id is looked up when it is loaded
        return Training([], name)
    try:
        return _read_folder(name, path, say)
    except OSError as error:
        raise InputError(f"{name}: cannot be read ({error}). Check its permissions.") from None


def _read_folder(name: str, path: Path, say: Say) -> Training:
    """Return a trainer folder's readable checkpoints and final weights as a `Training`.

    Incomplete checkpoints are skipped with a notice. Damaged final weights raise `InputError`.
    """
    pattern, numbered = _numbered_checkpoints(path)
    has_final = holds_weights(path)
    if not (numbered or has_final):
        return _latest_swift_run(name, path, say)
    problems = {step: weights_problem(step) for step in numbered}
    steps = [str(step) for step in numbered if not problems[step]]
    problem = weights_problem(path) if has_final else None
    if problem:
        # These are the weights that would be shipped, so no checkpoint may stand in for them.
        others = f"\nFor its checkpoints alone, give {shlex.quote(str(path / pattern))}."
        raise InputError(f"{name}: {problem}{others if steps else ''}")
    if not (steps or has_final):
        raise InputError(f"{numbered[-1]}: {problems[numbered[-1]]}")
    for step in numbered:
        if problems[step]:
            say(f"Left out: {step}: {problems[step]}")
    others_inside = _other_models(path, numbered) if numbered else []
    if others_inside:
        say(
            f"{name}: also holds {format_names(others_inside)}, outside its series of checkpoints. "
            "To read one of those, give its own folder."
        )
    return Training(steps, name if has_final else None)


def _numbered_checkpoints(folder: Path) -> tuple[str, list[Path]]:
    """Return the glob pattern of a folder's numbered checkpoints, and their paths in step order.

    Incomplete checkpoints are included. Returns ("", []) if there are none.
    """
    children = sorted(folder.iterdir()) if folder.is_dir() else []
    children = [child for child in children if child.is_dir() or is_mlx_file(child)]
    for pattern, naming in NUMBERED_CHECKPOINTS.items():
        found = {child: naming.fullmatch(child.name) for child in children}
        steps = {child: int(match[1]) for child, match in found.items() if match}
        if steps:
            return pattern, sorted(steps, key=steps.__getitem__)
    return "", []


def _other_models(folder: Path, numbered: list[Path]) -> list[str]:
    """Return the names of subfolders that hold weights but are not numbered checkpoints.

    A link to a checkpoint, as `best` often is, is not listed.
    """
    known = {step.resolve() for step in numbered}
    children = (child for child in sorted(folder.iterdir()) if child.resolve() not in known)
    return [child.name for child in children if child.is_dir() and weight_files(child)]


def _latest_swift_run(name: str, folder: Path, say: Say) -> Training:
    """Return the latest ms-swift run in `folder` that has a model, or raise `InputError`.

    ms-swift gives each run a subfolder such as v0-20250101-120000.
    """
    found = {child: _SWIFT_RUN.fullmatch(child.name) for child in folder.iterdir()}
    versions = {child: int(match[1]) for child, match in found.items() if match and child.is_dir()}
    runs = sorted(versions, key=versions.__getitem__)
    saved = [run for run in runs if _holds_a_model(run)]
    if not saved:
        raise InputError(f"{name}: {_why_no_model(folder)}")
    if len(runs) > 1:
        say(
            f"{name}: holds {len(runs)} runs, and {saved[-1].name} is the latest with a "
            "checkpoint. To read another, give its own folder."
        )
    return _read_folder(str(saved[-1]), saved[-1], say)


def _holds_a_model(folder: Path) -> bool:
    """Return whether a folder has final weights or any numbered checkpoint."""
    return holds_weights(folder) or bool(_numbered_checkpoints(folder)[1])


def _why_no_model(folder: Path) -> str:
    """Return an error message that says why a folder has no readable model, and what to do."""
    problem = foreign_format(folder)
    if problem:
        return problem
    for depth in ("*", "*/*", "*/*/*"):
        below = (each for each in sorted(folder.glob(depth)) if os.access(each, os.R_OK | os.X_OK))
        models = [str(each) for each in below if each.is_dir() and _holds_a_model(each)]
        if models:
            return f"holds no weights itself. Give a folder that does: {format_names(models)}."
    if (folder / ADAPTER_CONFIG).is_file() or (folder / "config.json").is_file():
        return (
            "has a model's settings, and neither weights nor a checkpoint. If its training still "
            "runs, wait for its first save. Otherwise it stopped before that, or they were not "
            "copied."
        )
    return (
        f"has no {ADAPTER_CONFIG}, config.json or checkpoint. Give the folder that the model was "
        "saved to."
    )


def _is_same_model(first: Path, second: Path) -> bool:
    """Return whether two checkpoints have equal settings and byte-identical weight files."""
    if _comparable_settings(first) != _comparable_settings(second):
        return False
    first_files, second_files = weight_files(first), weight_files(second)
    if [file.stat().st_size for file in first_files] != [
        file.stat().st_size for file in second_files
    ]:
        return False
    return list(map(file_digest, first_files)) == list(map(file_digest, second_files))


def _comparable_settings(path: Path) -> dict[str, Any]:
    """Return a checkpoint's adapter or model config, without settings that change no output."""
    file = folder_of(path) / (ADAPTER_CONFIG if adapter_file(path) else "config.json")
    return {
        # PEFT writes its sets in any order.
        key: sorted(value, key=str) if isinstance(value, list) else value
        for key, value in read_settings(file).items()
        if key not in _NO_EFFECT
    }


def _series_and_step(path: Path) -> tuple[str, int]:
    """Split a checkpoint's path into the prefix that its run shares, and its step number.

    A path without a step number is returned whole, with step 0.
    """
    text = path.as_posix()
    found = _STEP.search(text)
    if not (found and found.lastindex):
        return text, 0
    return text[: found.start(found.lastindex)], int(found[found.lastindex])
