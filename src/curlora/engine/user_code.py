"""Python that an experiment names as `file.py:name`."""

import sys
import traceback
from pathlib import Path
from types import ModuleType

from curlora.errors import InputError, suggest
from curlora.identity import digest


def load_object(file: Path, name: str) -> object:
    module = ModuleType(f"curlora_user_{digest(str(file.absolute()))[:12]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # where dataclasses look for it
    try:
        # Not imported: cached bytecode can outlive an edit that is made within the same second.
        exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise InputError(f"{place}: {type(error).__name__}: {error}") from None
    if not hasattr(module, name):
        defined = [key for key in vars(module) if not key.startswith("_")]
        raise InputError(f'{file}: there is no "{name}". {suggest(name, defined)}')
    return getattr(module, name)
