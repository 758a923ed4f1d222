"""Follow a class that was passed from Python to the rest of the user's code that it relies on."""

import dis
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from curlora.config.user_code.files import imported_code, source_text
from curlora.config.user_code.identity import own_classes, source_of
from curlora.config.user_code.tracebacks import is_users_file

_CONSTANTS = (str, bytes, int, float, type(None), re.Pattern)


def code_used_by(user_class: type) -> list[str]:
    """Return the text of whatever else of the user's a class refers to.

    That is the source of their functions, classes and modules, and their constants, as far as one
    leads to the next. Lists, dicts and other objects are left out, as they are often caches.
    """
    texts = []
    seen = {id(user_class)}
    waiting = list(_references(user_class))
    while waiting:
        value = _undecorated(waiting.pop())
        if isinstance(value, _CONSTANTS):
            texts.append(repr(value))
        elif isinstance(value, tuple):
            waiting += value
        elif isinstance(value, frozenset):
            waiting += sorted(value, key=repr)  # its own order differs between processes
        elif isinstance(value, partial):
            waiting += [value.func, value.args, *value.keywords.items()]
        elif id(value) not in seen and _is_users_code(value):
            seen.add(id(value))
            if inspect.ismodule(value):
                texts += _module_texts(value)
            else:
                texts.append(source_of(value))
                waiting += _references(value)
    return texts


def _module_texts(module: ModuleType) -> list[str]:
    file = Path(str(module.__file__))
    return [source_text(file), *imported_code(file, module.__package__ or "")]


def _is_users_code(value: Any) -> bool:
    """Return whether `value` is a function, class or module that is not from a library."""
    if inspect.ismodule(value):
        return is_users_file(getattr(value, "__file__", None) or "")
    if inspect.isfunction(value):
        return is_users_file(value.__code__.co_filename)
    if not inspect.isclass(value):
        return False
    home = getattr(sys.modules.get(value.__module__), "__file__", None)
    return is_users_file(home) if home else value.__module__ == "__main__"  # as in a notebook


def _references(code: Any) -> Iterator[Any]:
    """Yield a class's attributes, or the defaults and the outside values that a function reads."""
    if inspect.isclass(code):
        for each in filter(_is_users_code, own_classes(code)):
            for name, member in vars(each).items():
                # Python's own attributes, such as `__module__`, differ between its versions.
                if inspect.isfunction(member) or not name.startswith("__"):
                    yield member
        return
    yield from code.__defaults__ or ()
    yield from (code.__kwdefaults__ or {}).values()
    instructions = list(_instructions(code.__code__))
    names = dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
    attributes = dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_ATTR")
    outside = [code.__globals__[name] for name in names if name in code.__globals__]
    for value in (*outside, *(cell.cell_contents for cell in code.__closure__ or ())):
        yield value
        is_dataclass_instance = is_dataclass(value) and not inspect.isclass(value)
        if is_dataclass_instance or isinstance(
            value, Namespace | SimpleNamespace
        ):  # as `args.rate`
            yield from (getattr(value, name) for name in attributes if hasattr(value, name))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function's code, and of any code that is nested in it."""
    yield from dis.get_instructions(code)
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _instructions(inner)


def _undecorated(value: Any) -> Any:
    """Return the function under any decorators, or another value as it is."""
    if isinstance(value, property):
        return value.fget
    return inspect.unwrap(value) if callable(value) or isinstance(value, classmethod) else value
