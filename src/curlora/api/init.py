"""`curlora init`: write a first experiment file for a user's own tables."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from curlora.config import ModelSettings, TextConfig, TrainingConfig
from curlora.data.guessing.answers import has_reasoning
from curlora.data.guessing.splits import group_into_tasks
from curlora.data.guessing.tasks import TaskGuess, guess_task, shared_head_notices
from curlora.data.inputs import resolve_data_dir
from curlora.data.model_files import find_model
from curlora.data.model_tokenizer import ModelTokenizer
from curlora.data.sources import MissingFileError
from curlora.data.texts import load_text
from curlora.errors import InputError

_PLAIN_MODEL = "distilbert/distilgpt2"
_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NO_THINKING = {"enable_thinking": False}

_TEMPLATE = """\
# `curlora check {file} --rows 5` shows the data as read; `curlora run {file}` trains.
model: {model}  # a Hub id or a folder
methods: {methods}
seeds: [0]  # add more before trusting a small difference
training: {training}

# Trained in this order. A task without `eval` holds out a fifth of its rows, up to 2,000.
# Give tasks the same `head: NAME` if they are one classifier, retrained on new rows.
tasks:
{tasks}
# The text on which loss of general ability is measured: wikitext2, a file or a folder.
perplexity: {perplexity}
"""
_METHODS = "[frozen, lora, curlora]  # the first leaves the model as it is"
_METHODS_WITH_HEADS = "[frozen, probe, lora, curlora]  # the first two leave the model as it is"


def write_experiment(
    files: Sequence[Path], out: Path, model: str | None, data_dir: Path | None, overwrite: bool
) -> list[str]:
    """Write an experiment with a task for each file, and return notices for the user.

    Args:
        files: Files and folders, in the order to train them. A task's splits may be several.
        out: Where to write.
        model: A Hub id or a folder. By default a small model that suits the data.
        data_dir: The folder of built-in data sets, or None for the Hub.
        overwrite: Replace `out` if it is there.
    """
    for file in files:
        if not file.exists():
            raise InputError(f"{file}: there is no such file. Check the path.")
        if out.exists() and out.samefile(file):
            raise InputError(f"--out {out}: is one of the data files. Give another name.")
    if out.exists() and not overwrite:
        raise InputError(f"{out}: is already there. Give another --out, or add --overwrite.")
    tokenizer = _tokenizer(model) if model else None
    has_template = not model or bool(tokenizer and tokenizer.pretrained.chat_template)
    named: dict[str, TaskGuess] = {}
    for stem, parts in group_into_tasks(files):
        name = _unused(stem, named)
        named[name] = guess_task(name, parts, has_template)
    guesses = list(named.values())
    if not model:
        is_chat = any({"chat", "messages"} & guess.settings.keys() for guess in guesses)
        tokenizer = _tokenizer(model := _CHAT_MODEL if is_chat else _PLAIN_MODEL)
    entry: Any = _relative(Path(model), out.parent) if Path(model).is_dir() else model
    if tokenizer and _thinks_needlessly(tokenizer, guesses):
        tokenizer.template_arguments = _NO_THINKING
        entry = {"name": entry, "chat_template_kwargs": _NO_THINKING}
    for guess in guesses:
        guess.fit_to_model(tokenizer)

    notices = [said for guess in guesses for said in _describe(guess)]
    notices += shared_head_notices(guesses)
    training = {"epochs": 3, "batch_size": 16}
    if tokenizer and (limit := tokenizer.max_length) and limit < TrainingConfig().max_length:
        training["max_length"] = limit
    has_heads = any("format" not in guess.settings for guess in guesses)
    text = _TEMPLATE.format(
        file=out.name,
        model=_yaml(entry),
        methods=_METHODS_WITH_HEADS if has_heads else _METHODS,
        training=_yaml(training),
        tasks="".join(_entry(guess, out.parent) for guess in guesses),
        perplexity=_perplexity(resolve_data_dir(data_dir), notices),
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--out {out}: cannot be written ({error.strerror}).") from None
    return notices


def _tokenizer(model: str) -> ModelTokenizer | None:
    try:
        files = find_model(ModelSettings(name=model), Path(), refresh=False)
        return ModelTokenizer.from_files(files)
    except (InputError, ValidationError):  # `check` reports it, once the file is written
        return None


def _thinks_needlessly(tokenizer: ModelTokenizer, guesses: list[TaskGuess]) -> bool:
    """Whether the model can be told not to think, and the chats have no reasoning to teach."""
    chats = [guess.data for guess in guesses if guess.data and guess.data.task.chat]
    has_switch = "enable_thinking" in str(tokenizer.pretrained.chat_template)
    return has_switch and bool(chats) and not any(map(has_reasoning, chats))


def _unused(name: str, taken: dict[str, Any]) -> str:
    names = (
        name[:100] + (f"-{number}" if number > 1 else "") for number in range(1, len(taken) + 2)
    )
    return next(name for name in names if name not in taken)


def _entry(guess: TaskGuess, folder: Path) -> str:
    lines = []
    for key, value in guess.settings.items():
        if key in ("train", "eval"):
            path = _relative(value["path"], folder)
            value = value | {"path": path} if len(value) > 1 else path
        remark = f"  # {_one_line(guess.remarks[key])}" if key in guess.remarks else ""
        lines.append(f"{key}: {_yaml(value)}{remark}")
    return "  - " + "\n    ".join(lines) + "\n"


def _describe(guess: TaskGuess) -> list[str]:
    name, sources = guess.settings["name"], ("name", "train", "eval", "watch")
    shown = [f"{key}: {_yaml(v)}" for key, v in guess.settings.items() if key not in sources]
    doubts = [
        f"{name}: `{key}`: {guess.remarks[key]}."
        for key in ("format", "text", "label", "answer")
        if key in guess.remarks
    ]
    summary = "; ".join(shown) or "set `text` and `label` to its columns"
    return [f"{name}: {summary}", *doubts, *guess.notices]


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
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str) and re.fullmatch(r"(\.\./|[^\W\d_])[\w./-]*", value):
        return json.dumps(value) if value.lower() in ("true", "false", "null") else value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
