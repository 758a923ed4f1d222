"""Tell from an adapter's folder whether it was trained on a quantised base model, as a QLoRA is.

PEFT does not record that. Some trainers leave it in a file of their own.
"""

import pickletools
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from curlora.checkpoints.folders import local_folder
from curlora.config import ModelSettings
from curlora.data.json_settings import read_settings
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError

_BITSANDBYTES_KEYS = ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type")
# As PEFT's model card lists the settings, and as Axolotl's quotes its configuration.
_SETTING_IN_CARD = re.compile(rf"(?m)^(?:- )?_?({'|'.join(_BITSANDBYTES_KEYS)}): (\w+)")


def trained_quantisation(name: str, say: Callable[[str], None]) -> tuple[str, str] | None:
    """Return how an adapter's base was quantised in training, and the file that says so, or None.

    Args:
        name: The adapter's folder or Hub id.
        say: Called with a notice about each file that cannot be read.
    Returns:
        "4bit" (which is NF4), "fp4" or "8bit", with the file's name.
    """
    for files in _places(name):
        for file_name, read in _READERS.items():
            file = files.find(file_name)
            try:
                kind = read(file) if file else None
            except InputError as error:
                say(f"{error} If the adapter is a QLoRA, give --quantize.")
                continue
            if kind:
                return kind, str(Path(files.location, file_name))
    return None


def _places(name: str) -> list[ModelFiles]:
    """Return where to look: with the adapter and, for a trainer's checkpoint, one folder above."""
    settings = ModelSettings(name=name)
    folder = local_folder(name)
    if not Path(name).expanduser().exists():
        return [ModelFiles(settings, {}, commit=folder.name)]
    folders = [folder, folder.parent] if folder.name.startswith("checkpoint-") else [folder]
    return [ModelFiles(settings, {}, folder=each) for each in folders]


def _kind(settings: Mapping[str, Any]) -> str | None:
    """Return the value of `quantize` that the fields of a `BitsAndBytesConfig` amount to."""
    if settings.get("load_in_4bit"):
        return "fp4" if settings.get("bnb_4bit_quant_type") == "fp4" else "4bit"
    return "8bit" if settings.get("load_in_8bit") else None


def _from_repair(file: Path) -> str | None:
    kind = read_settings(file).get("quantize")
    return kind if kind in ("4bit", "fp4", "8bit") else None


def _from_model_config(file: Path) -> str | None:
    """Read the base model's configuration, which Axolotl saves beside the adapter."""
    return _kind(read_settings(file).get("quantization_config") or {})


def _from_swift_arguments(file: Path) -> str | None:
    arguments = read_settings(file)
    method, bits = arguments.get("quant_method"), arguments.get("quant_bits")
    if method is None:
        return None
    if method != "bnb" or bits not in (4, 8):
        raise InputError(
            f"{file}: its quantisation ({method!r}, {bits!r} bits) is not one that can be repeated."
        )
    return _kind(arguments | {"load_in_4bit": bits == 4, "load_in_8bit": bits == 8})


def _from_model_card(file: Path) -> str | None:
    listed = _SETTING_IN_CARD.findall(file.read_text(encoding="utf-8", errors="replace"))
    return _kind({key: _as_value(text) for key, text in listed})


def _as_value(text: str) -> bool | str:
    return {"true": True, "false": False, "null": False, "none": False}.get(text.lower(), text)


def _from_training_arguments(file: Path) -> str | None:
    """Read TRL's `model_init_kwargs` from the pickled arguments, without unpickling anything."""
    try:
        with zipfile.ZipFile(file) as archive:
            pickles = [archive.read(name) for name in archive.namelist() if name.endswith(".pkl")]
        values = [value for pickled in pickles for value in _plain_values(pickled)]
    except (zipfile.BadZipFile, ValueError) as error:
        raise InputError(f"{file}: cannot be read ({error}).") from None
    # In a pickle, each key is followed by its value.
    return _kind({str(key).lstrip("_"): value for key, value in pairwise(values)})


def _plain_values(pickled: bytes) -> Iterator[str | bool]:
    """Yield the strings and the booleans that a pickle holds, in order."""
    for operation, argument, _ in pickletools.genops(pickled):
        if isinstance(argument, str):
            yield argument
        elif operation.name in ("NEWTRUE", "NEWFALSE", "NONE"):
            yield operation.name == "NEWTRUE"


_READERS = {
    "repair.json": _from_repair,
    "config.json": _from_model_config,
    "args.json": _from_swift_arguments,
    "README.md": _from_model_card,
    "training_args.bin": _from_training_arguments,
}
