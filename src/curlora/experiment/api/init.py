"""`curlora init`: write a first experiment file for a user's own tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.config import ModelSettings, TextConfig, TrainingConfig
from curlora.data.inputs import resolve_data_dir
from curlora.data.model_files import ModelFiles, find_model
from curlora.data.sources import MissingFileError
from curlora.data.texts import load_text
from curlora.errors import InputError
from curlora.experiment.api.entries import describe_guess, flow_yaml, relative_path, task_entry
from curlora.guessing.answers import has_reasoning
from curlora.guessing.splits import group_into_tasks
from curlora.guessing.tasks import TaskGuess, guess_task, share_heads
from curlora.names import unused_name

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
_NO_HEAD = "null  # this encoder has no masked-token head"
_METHODS = "[frozen, lora, curlora]  # the first leaves the model as it is"
_METHODS_WITH_HEADS = "[frozen, probe, lora, curlora]  # the first two leave the model as it is"


def write_experiment(
    files: Sequence[Path], out: Path, model: str | None, data_dir: Path | None, overwrite: bool
) -> list[str]:
    """Write an experiment file with a guessed task for each data file, and return notices.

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
    model_files = _find(model) if model else None
    tokenizer = ModelTokenizer.from_files(model_files) if model_files else None
    has_template = not model or bool(tokenizer and tokenizer.pretrained.chat_template)
    named: dict[str, TaskGuess] = {}
    for stem, parts in group_into_tasks(files):
        name = unused_name(stem[:100], [*named])
        named[name] = guess_task(name, parts, has_template)
    guesses = list(named.values())
    if not model:
        is_chat = any({"chat", "messages"} & guess.settings.keys() for guess in guesses)
        model = _CHAT_MODEL if is_chat else _PLAIN_MODEL
        model_files = _find(model)
        tokenizer = ModelTokenizer.from_files(model_files) if model_files else None
    model_entry: Any = relative_path(Path(model), out.parent) if Path(model).is_dir() else model
    if tokenizer and _should_disable_thinking(tokenizer, guesses):
        tokenizer.template_arguments = _NO_THINKING
        model_entry = {"name": model_entry, "chat_template_kwargs": _NO_THINKING}
    is_encoder = bool(model_files and model_files.encoder)
    if is_encoder:
        _watch_with_a_head(guesses)
    else:
        for guess in guesses:
            guess.fit_to_model(tokenizer)

    for guess in guesses:
        guess.limit_large_splits()
    shared = share_heads(guesses)
    notices = [notice for guess in guesses for notice in describe_guess(guess)] + shared
    training = {"epochs": 3, "batch_size": 16}
    limit = tokenizer.max_length if tokenizer else None
    if limit and limit < TrainingConfig().max_length:
        training["max_length"] = limit
    has_heads = any("format" not in guess.settings for guess in guesses)
    methods = _METHODS_WITH_HEADS if has_heads else _METHODS
    if model_files and is_encoder:  # a fitted head would replace a classifier's own
        methods = _METHODS if model_files.classes else methods.replace("probe", "ridge")
    has_no_head = model_files and not model_files.predicts_tokens
    text = _TEMPLATE.format(
        file=out.name,
        model=flow_yaml(model_entry),
        methods=methods,
        training=flow_yaml(training),
        tasks="".join(task_entry(guess, out.parent) for guess in guesses),
        perplexity=_NO_HEAD
        if has_no_head
        else _perplexity_entry(resolve_data_dir(data_dir), notices),
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"--out {out}: cannot be written ({error.strerror}).") from None
    return notices


def _watch_with_a_head(guesses: list[TaskGuess]) -> None:
    """Make evaluation-only classification tasks use the first trained task's head, in place.

    This is for encoders, which cannot answer in words.
    """
    trained = (guess.settings["name"] for guess in guesses if "train" in guess.settings)
    head = next(trained, None)
    if not head:
        return
    for guess in guesses:
        settings = guess.settings
        is_classification = settings.get("format") == "label_words" and "choices" not in settings
        if "watch" in settings and is_classification:
            del settings["format"]
            settings["head"] = head


def _find(model: str) -> ModelFiles | None:
    """Return a model's files, or None if the model cannot be found."""
    try:
        return find_model(ModelSettings(name=model), Path(), refresh=False)
    except (InputError, ValidationError):  # `check` reports it, once the file is written
        return None


def _should_disable_thinking(tokenizer: ModelTokenizer, guesses: list[TaskGuess]) -> bool:
    """Return whether to turn off the model's thinking mode.

    That is so if its chat template has `enable_thinking`, and there are chat tasks, none of which
    has reasoning traces.
    """
    chats = [guess.data for guess in guesses if guess.data and guess.data.task.chat]
    has_switch = "enable_thinking" in str(tokenizer.pretrained.chat_template)
    return has_switch and bool(chats) and not any(map(has_reasoning, chats))


def _perplexity_entry(data_dir: Path | None, notices: list[str]) -> str:
    """Return the YAML value of `perplexity`: WikiText-2, or null if that cannot be loaded.

    In the second case, a notice is appended to `notices`.
    """
    try:
        load_text(TextConfig(), data_dir)
    except MissingFileError:
        notices.append("WikiText-2 is out of reach, so `perplexity` is off. Name a text of yours.")
        return "null  # WikiText-2 could not be had; name a text, like notes.txt"
    return "{source: wikitext2, max_tokens: 8192}"
