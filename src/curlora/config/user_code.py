"""Python that an experiment names as `file.py:name`."""

import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from curlora.errors import InputError, suggest
from curlora.hashing import digest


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


def source_of(code: Any) -> str:
    """The source of a class or function or, as in a notebook, what its methods have of one."""
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        if inspect.isclass(code):
            members = (inspect.unwrap(member) for member in vars(code).values())
            return "\n".join(source_of(m) for m in members if inspect.isfunction(m))
        compiled = getattr(code, "__code__", None)
        constants = [c for c in getattr(compiled, "co_consts", ()) if not inspect.iscode(c)]
        return repr(compiled and (compiled.co_code, compiled.co_names, constants))


def class_source(code: type) -> str:
    """The source of a user's class and of its base classes, except ours and Python's."""
    libraries = ("builtins", "abc", "curlora")
    own = [c for c in inspect.getmro(code) if c.__module__.partition(".")[0] not in libraries]
    return "\n".join(map(source_of, own))
