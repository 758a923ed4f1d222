"""Explain why a model cannot be loaded, where the libraries are vague or say nothing."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from transformers import PreTrainedModel

from curlora.data.model_files import ModelFiles
from curlora.data.saved_weights import weights_problem, whole_model_problem
from curlora.errors import InputError


def refuse_missing_weights(
    files: ModelFiles, network: PreTrainedModel, missing: Collection[str], unused: Collection[str]
) -> None:
    """Raise `InputError` if weights are missing, since Transformers initialises them at random.

    Args:
        files: The model's files.
        network: The network that was loaded from those files.
        missing: The names of the weights that the network needs and the files lack.
        unused: The names of the tensors in the files that the network did not use.
    """
    if not missing:
        return
    name = files.settings.name
    problem = _weight_files_problem(files)
    if problem:
        raise InputError(f"model {name}: {problem}")
    if any(".lora_" in key or ".base_layer." in key for key in unused):
        cause = (
            "They hold an adapter that was not merged. Save `model.merge_and_unload()`, or save "
            "the adapter alone, with PEFT's `save_pretrained`."
        )
    elif not any(key.startswith(f"{network.base_model_prefix}.") for key in missing):
        cause = "Use a model that was saved with its head."
    elif unused:
        cause = (
            f"They hold others, such as {min(unused)}. Give it its own config.json, or save it "
            "again, with Transformers' `save_pretrained`."
        )
    else:
        cause = "Save the whole model again, with its head, or give it its own config.json."
    raise InputError(
        f"model {name}: its files lack {len(missing)} of the weights of a "
        f"{type(network).__name__}, such as {min(missing)}. {cause}"
    )


def _weight_files_problem(files: ModelFiles) -> str | None:
    """Return a description of what is wrong with a model's weight files, or None if nothing is.

    The libraries report such problems only vaguely.
    """
    if files.folder:
        return weights_problem(files.folder)
    config = files.find("config.json")
    return whole_model_problem(config.parent) if config else None


@contextmanager
def loading(files: ModelFiles, part: str) -> Iterator[None]:
    """Turn a library's error inside the context into an `InputError` that names the model.

    Args:
        files: The model that is being loaded.
        part: What is being loaded, for the message: such as "weights" or "tokenizer".
    """
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # a malformed file or setting may fail in any way
        reason = _error_reason(error)
        problem = _weight_files_problem(files) if part == "weights" else None
        if problem:
            raise InputError(f"model {files.settings.name}: {problem}") from None
        if "Validation error for" in reason:  # whichever part reads it first
            part = "config.json"
        if part == "weights" and "ignore_mismatched_sizes" in reason:
            reason = "Their shapes are not those in its config.json. Give it its own config.json."
        if part == "weights" and "file named model.safetensors" in reason:
            reason = (
                "It has no model.safetensors. If it has a .bin file, convert that with "
                f"`{_saving_class(files)}.from_pretrained({files.location!r})"
                ".save_pretrained(FOLDER)`, and save the tokenizer there too."
            )
        if part == "tokenizer" and files.find("tokenizer.model") and not find_spec("sentencepiece"):
            reason = "It is a SentencePiece model. Run `pip install sentencepiece protobuf`."
        name = files.settings.name
        raise InputError(f"model {name}: its {part} cannot be loaded. {reason}") from None


def _error_reason(error: Exception) -> str:
    """Return a short reason for a library's error, to put into a message for the user.

    The reason is the error's first line, plus the second line if the first ends in a colon.
    """
    first, *rest = [line.strip() for line in str(error).strip().splitlines()] or [""]
    if first.endswith(":") and rest:
        first = f"{first} {rest[0]}"
    if isinstance(error, OSError | ValueError | RuntimeError | ImportError):
        return first
    return f"A setting may be wrong. Transformers says: {first}"


def _saving_class(files: ModelFiles) -> str:
    """Return the name of the Transformers class to suggest for converting a .bin checkpoint."""
    architectures = files.config.get("architectures") or ["AutoModel"]
    return str(architectures[0]) if files.encoder else "AutoModelForCausalLM"
