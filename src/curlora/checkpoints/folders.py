"""Inspect a checkpoint's files, without loading it: its kind, base model and tokenizer."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from curlora.chat.model_tokenizer import SavedTokenizer
from curlora.checkpoints.base_names import hub_id, named_base, recorded_folder
from curlora.config import ModelSettings
from curlora.data.encoders import is_classifier
from curlora.data.hub import HubError, HubFileNotFoundError, fetch_file
from curlora.data.model_files import ModelFiles, find_model
from curlora.data.saved_weights import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    GGUF_ADVICE,
    MLX_WEIGHTS,
    folder_of,
    foreign_format,
    holds_weights,
    weight_files,
    weights_problem,
)
from curlora.errors import InputError
from curlora.names import format_names
from curlora.store.folder import STAGE_WEIGHTS


def has_weights(folder: Path) -> bool:
    """Return whether a folder directly holds the weights of a model, an adapter or a run stage."""
    return is_stage(folder) or bool(weight_files(folder))


def is_stage(folder: Path) -> bool:
    """Return whether a folder holds the weights file of a stage of `curlora run`.

    The folder may be inside its run folder, a copy, or the output of a repair.
    """
    return (folder / STAGE_WEIGHTS).is_file()


def is_adapter(name: str) -> bool:
    """Return whether a folder or Hub id holds an adapter, which is downloaded if need be."""
    return (local_folder(name) / ADAPTER_CONFIG).is_file()


def local_path(name: str) -> Path:
    """Return the local path of a checkpoint's folder or MLX-LM file.

    If `name` is the Hub id of an adapter, the adapter is downloaded first. Any other name is
    returned as a path, whether or not it exists.
    """
    path = Path(name).expanduser()
    if path.exists() or name.count("/") != 1 or name.startswith((".", "/", "~")):
        return path
    with suppress(HubError):  # then it is no adapter, and `find_model` says what else is wrong
        commit = fetch_file(name, ADAPTER_CONFIG).parent.name
        for weights in (*ADAPTER_WEIGHTS, MLX_WEIGHTS):
            with suppress(HubFileNotFoundError):
                return fetch_file(name, weights, revision=commit).parent
    return path


def local_folder(name: str) -> Path:
    """Return the folder with a checkpoint's settings, downloading it as `local_path` does."""
    return folder_of(local_path(name))


def saved_chat_template(name: str, base: ModelFiles) -> Any:
    """Return the chat template saved with the checkpoint `name`.

    Returns None if the checkpoint has no tokenizer or template, or if its tokenizer has tokens that
    the `base` model lacks.
    """
    files = ModelFiles(base.settings, {}, folder=local_folder(name))
    backend = files.tokenizer()
    if not backend or added_tokens(local_folder(name), base):
        return None
    return SavedTokenizer(backend, files).chat_template


def require_language_model(name: str) -> None:
    """Raise `InputError` if the folder `name` holds a classifier or a classifier's adapter."""
    saved = ModelFiles(ModelSettings(name=name), {}, folder=Path(name).expanduser())
    kinds = (
        saved.read_json(ADAPTER_CONFIG).get("task_type"),
        saved.read_json("config.json").get("architectures"),
    )
    if re.search("_CLS|Classification", str(kinds)):
        raise InputError(
            f"{name}: is a classifier, and writes no text. To compare it with another classifier, "
            "give both to `curlora diff`, with --task."
        )


def is_saved_classifier(name: str) -> bool:
    """Return whether a folder or Hub id holds a sequence-classification model or adapter."""
    saved = ModelFiles(ModelSettings(name=name), {}, folder=local_folder(name))
    config = saved.read_json("config.json")
    if not Path(saved.location).is_dir():
        with suppress(InputError):  # which says what is wrong once the model is needed
            config = find_model(saved.settings, Path(), refresh=False).config
    is_for_classes = saved.read_json(ADAPTER_CONFIG).get("task_type") == "SEQ_CLS"
    return is_for_classes or is_classifier(config) or is_sentence_classifier(name)


def is_sentence_classifier(name: str) -> bool:
    """Return whether a folder holds a classifier that was exported for sentence-transformers."""
    folder = Path(name).expanduser()
    return (folder / "modules.json").is_file() and (folder / "labels.json").is_file()


def require_decoder(files: ModelFiles) -> ModelFiles:
    """Return `files` unchanged, or raise `InputError` if the model is an encoder."""
    if files.encoder:
        raise InputError(
            f"{files.settings.name}: is an encoder, and this needs a model that writes text. "
            "`curlora run` trains on encoders, and `curlora diff` compares their classifiers."
        )
    return files


def base_files(name: str, revision: str | None = None) -> ModelFiles:
    """Return the files of the base model with this folder or Hub id, at `revision`.

    Raises `InputError` if `name` is an adapter, a GGUF model, a file, or cannot be found.
    """
    path = Path(name).expanduser()
    if (folder_of(path) / ADAPTER_CONFIG).is_file():
        raise InputError(
            f"--base {name}: is an adapter. To compare it with a merged copy, give both as "
            "fine-tunes: curlora diff ADAPTER MERGED"
        )
    if name.lower().endswith(("gguf", "gguf/")) and not has_weights(path):
        raise InputError(f"{name}: {GGUF_ADVICE}")
    if path.is_file():
        raise InputError(f"{name}: is a file. Give the folder that holds it.")
    if path.is_dir() and not (path / "config.json").is_file():
        problem = weights_problem(path) if holds_weights(path) else foreign_format(path)
        raise InputError(f"{name}: {problem or 'has no config.json. Give a whole model.'}")
    try:
        return find_model(ModelSettings(name=name, revision=revision), Path())
    except InputError as error:
        raise error.with_option("--model", "--base") from None


def recorded_base(name: str) -> ModelFiles:
    """Return the files of the base model that the adapter `name` records in its config.

    Raises an `InputError` that asks for --base if there is no such record, or the model is not
    found.
    """
    folder = local_folder(name)
    if not (folder / ADAPTER_CONFIG).is_file():
        base_files(name)  # which says if it is not there at all
        raise InputError(
            f"{name}: is a whole model. Name the one that it was tuned from with --base."
        )
    recorded = ModelFiles(ModelSettings(name=name), {}, folder=folder).read_json(ADAPTER_CONFIG)
    base = named_base(recorded)
    if not base:
        raise InputError(
            f"{name}: does not say which model it was trained on. Name it with --base."
        )
    try:
        found = recorded_folder(base, folder)
        if found:
            return base_files(base if Path(base).is_dir() else str(found))
        return base_files(*hub_id(base, recorded.get("revision")))
    except InputError as error:
        raise InputError(
            f"{name}: its base cannot be had, so name it with --base. ({error})"
        ) from None


def added_tokens(folder: Path, base: ModelFiles) -> str | None:
    """Return a notice listing the tokens that the tokenizer in `folder` adds to that of `base`.

    Returns None if it adds none, or if either tokenizer is missing.
    """
    tokenizer, base_tokenizer = replace(base, folder=folder).tokenizer(), base.tokenizer()
    if not (tokenizer and base_tokenizer):
        return None
    added = sorted(tokenizer.get_vocab().keys() - base_tokenizer.get_vocab())
    if not added:
        return None
    return (
        f"its tokenizer adds {format_names(added)}. The base model's tokenizer is used, so it is "
        "never shown them."
    )
