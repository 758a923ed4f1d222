"""`curlora init`: write a first experiment file for a user's own tables."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from curlora.config import TextConfig
from curlora.data.guessing import TaskGuess, guess_task
from curlora.data.inputs import resolve_data_dir
from curlora.data.sources import MissingFileError
from curlora.data.texts import load_text
from curlora.errors import InputError

_ROLE = re.compile(r"(?i)(?:^|[-_. ])(train|training|test|eval|dev|val|valid|validation)$")
_MANY_ROWS = 10_000
_LIMITS = {"train": 5000, "eval": 2000}

_TEMPLATE = """\
# `curlora check {file} --rows 5` shows the data as read; `curlora run {file}` trains.
model: {model}  # a Hub id or a folder
methods: [frozen, probe, lora, curlora]  # the first two leave the model as it is
seeds: [0]  # add more before trusting a small difference
training: {{epochs: 3, batch_size: 16}}

# Trained in this order. A task without `eval` holds out a fifth of its rows, up to 2,000.
# Give tasks the same `head: NAME` if they are one classifier, retrained on new rows.
tasks:
{tasks}
# The text on which loss of general ability is measured: wikitext2, a file or a folder.
perplexity: {perplexity}
"""


def write_experiment(
    files: Sequence[Path], out: Path, model: str, data_dir: Path | None, overwrite: bool
) -> list[str]:
    """Write an experiment to `out` with a task for each file, and return notices for the user."""
    for file in files:
        if not file.exists():
            raise InputError(f"{file}: there is no such file. Check the path.")
        if out.exists() and out.samefile(file):
            raise InputError(f"--out {out}: is one of the data files. Give another name.")
    if out.exists() and not overwrite:
        raise InputError(f"{out}: is already there. Give another --out, or add --overwrite.")
    notices: list[str] = []
    tasks = [_entry(name, roles, out.parent, notices) for name, roles in _paired(files).items()]
    model = _relative(Path(model), out.parent) if Path(model).is_dir() else model
    text = _TEMPLATE.format(
        file=out.name,
        model=_yaml(model),
        tasks="".join(tasks),
        perplexity=_perplexity(resolve_data_dir(data_dir), notices),
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--out {out}: cannot be written ({error.strerror}).") from None
    return notices


def _paired(files: Sequence[Path]) -> dict[str, dict[str, Path]]:
    """Make a task of each file, except that `a-train.csv` and `a-test.csv` make one."""
    roles = {file: _name_and_role(file) for file in files}
    tasks: dict[str, dict[str, Path]] = {}
    for file, (name, role) in roles.items():
        siblings = {
            other: value[1] for other, value in roles.items() if value[0] == name and value[1]
        }
        siblings = {
            other: value for other, value in siblings.items() if other.parent == file.parent
        }
        if role and sorted(siblings.values()) == ["eval", "train"]:
            if role == "train":
                tasks[_unused(name, tasks)] = {value: other for other, value in siblings.items()}
        else:
            tasks[_unused(_stem(file) if siblings.keys() - {file} else name, tasks)] = {
                "train": file
            }
    return tasks


def _stem(file: Path) -> str:
    return Path(file.absolute().name.removesuffix(".gz")).stem


def _name_and_role(file: Path) -> tuple[str, str | None]:
    found = _ROLE.search(stem := _stem(file))
    if not found:
        return stem, None
    name = stem[: found.start()] or file.absolute().parent.name or stem
    return name, "train" if found[1].lower().startswith("train") else "eval"


def _unused(name: str, taken: dict[str, Any]) -> str:
    names = (
        name[:100] + (f"-{number}" if number > 1 else "") for number in range(1, len(taken) + 2)
    )
    return next(name for name in names if name not in taken)


def _entry(name: str, files: dict[str, Path], folder: Path, notices: list[str]) -> str:
    guesses = {role: _guess(files[role], notices) for role in _LIMITS if role in files}
    settings: dict[str, Any] = {"name": name}
    remarks = {}
    for role, guess in guesses.items():
        source = {"path": _relative(files[role], folder), **guess.options}
        if guess.rows > _MANY_ROWS:
            source["limit"] = _LIMITS[role]
            remarks[role] = f"a sample of its {guess.rows:,} rows"
        settings[role] = source if len(source) > 1 else source["path"]
    for role, guess in guesses.items():
        kept = [key for key in guess.settings if role == "train" or key.startswith("skip_")]
        settings |= {key: guess.settings[key] for key in kept}
        remarks |= {key: guess.remarks[key] for key in kept if key in guess.remarks}
    lines = [
        f"{key}: {_yaml(value)}" + (f"  # {_one_line(remarks[key])}" if key in remarks else "")
        for key, value in settings.items()
    ]
    shown = (f"{key}: {_yaml(value)}" for key, value in guesses["train"].settings.items())
    notices.append(f"{name}: {'; '.join(shown) or 'set `text` and `label` to its columns'}")
    if "label" in remarks:
        notices.append(f"{name}: the label is {remarks['label']}.")
    return "  - " + "\n    ".join(lines) + "\n"


def _guess(file: Path, notices: list[str]) -> TaskGuess:
    """Guess a file's task. One that cannot be read still gets an entry, for the user to fix."""
    try:
        return guess_task(file)
    except InputError as error:
        notices.append(str(error))
        return TaskGuess(rows=0)


def _perplexity(data_dir: Path | None, notices: list[str]) -> str:
    try:
        load_text(TextConfig(), data_dir)
    except MissingFileError:
        notices.append("WikiText-2 is out of reach, so `perplexity` is off. Name a text of yours.")
        return "null  # WikiText-2 could not be had; name a text, like notes.txt"
    return "{source: wikitext2, max_tokens: 8192}"


def _relative(path: Path, folder: Path) -> str:
    if path.is_absolute() and not path.resolve().is_relative_to(folder.resolve()):
        return path.as_posix()
    # The file itself may be a link, whose target's name says nothing of its kind.
    return Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _yaml(value: Any) -> str:
    """Write a value on one line, quoted only where YAML might read something else."""
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str) and re.fullmatch(r"(\.\./|[^\W\d_])[\w./-]*", value):
        return json.dumps(value) if value.lower() in ("true", "false", "null") else value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
