"""Follow a class or function from Python to the rest of the user's code that it relies on."""

import dis
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import partial
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from curlora.config.user_code.edits import nested_code, undecorated
from curlora.config.user_code.files import imported_code, source_text, users_modules
from curlora.config.user_code.sources import own_classes, source_of
from curlora.config.user_code.tracebacks import is_users_file, showing_users_errors

_CONSTANTS = (str, bytes, int, float, type(None), re.Pattern)
_GETTING = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")  # the instructions that read an attribute


def code_used_by(code: Any) -> list[str]:
    """Return the text of whatever else of the user's a class or a function refers to.

    That is the source of their functions, classes and modules, and their constants, as far as one
    leads to the next. Lists, dicts and other objects are left out, as they are often caches.
    """
    texts = []
    seen = {id(code)}
    waiting = list(_references(code))
    while waiting:
        value = undecorated(waiting.pop())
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
    compiled = nested_code(code.__code__)
    instructions = [each for inner in compiled for each in dis.get_instructions(inner)]
    names = dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
    attributes = dict.fromkeys(each.argval for each in instructions if each.opname in _GETTING)
    outside = [code.__globals__[name] for name in names if name in code.__globals__]
    outside += [cell.cell_contents for cell in code.__closure__ or ()]
    outside += _imported_inside(instructions, code.__globals__.get("__package__") or "")
    for value in outside:
        yield value
        yield from _attributes_read(value, list(attributes))


def _imported_inside(instructions: list[dis.Instruction], package: str) -> Iterator[ModuleType]:
    """Import and yield each of the user's modules that a function imports in its own body."""
    operations = [each for each in instructions if each.opname != "EXTENDED_ARG"]
    for level, members, imported in zip(operations, operations[1:], operations[2:], strict=False):
        if imported.opname != "IMPORT_NAME" or (level.argval and not package):
            continue
        parent = resolve_name("." * level.argval + imported.argval, package)
        for dotted in (parent, *(f"{parent}.{member}" for member in members.argval or ())):
            for name, _ in users_modules(dotted, sys.path):
                with showing_users_errors():
                    module = import_module(name)
                yield module


def _attributes_read(value: Any, names: list[str]) -> Iterator[Any]:
    """Yield those of `names` that a module or a group of settings has, such as `args.rate`.

    A module's file is hashed too, but Python may still hold what an earlier version of it defined.
    """
    is_module = inspect.ismodule(value) and (_is_users_code(value) or _is_users_package(value))
    is_dataclass_instance = is_dataclass(value) and not inspect.isclass(value)
    if not (is_module or is_dataclass_instance or isinstance(value, Namespace | SimpleNamespace)):
        return
    for name in names:
        if hasattr(value, name):
            yield getattr(value, name)
            yield from _attributes_read(getattr(value, name), [n for n in names if n != name])


def _is_users_package(module: ModuleType) -> bool:
    """Return whether a module is a package of the user's, even a bare folder that has no file."""
    folders = getattr(module, "__path__", ())
    return any(is_users_file(Path(folder, "__init__.py")) for folder in folders)
