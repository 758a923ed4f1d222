"""Hash the classes and functions that users pass from Python, so that an edit is noticed."""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any
from uuid import uuid4

from curlora.config.user_code.files import imported_code, source_text
from curlora.config.user_code.tracebacks import is_users_file
from curlora.hashing import digest

_CONSTANTS = (str, bytes, int, float, type(None))
_FIXED_VALUES = (*_CONSTANTS, tuple, frozenset, re.Pattern)


def source_of(code: Any) -> str:
    """Return the source of a class or function, or its bytecode if the source is unavailable.

    That happens in a notebook. The result is hashed into stage keys, so its form must never change.
    """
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
    """Return the source of a user's class and its base classes, except curlora's and Python's."""
    return "\n".join(map(source_of, _own_classes(code)))


def _own_classes(code: type) -> list[type]:
    libraries = ("builtins", "abc", "curlora")
    return [c for c in inspect.getmro(code) if c.__module__.partition(".")[0] not in libraries]


def code_used_by(code: type) -> list[str]:
    """Return the text of whatever else of the user's a class refers to.

    That is the source of their functions, classes and modules, and their constants, as far as one
    leads to the next. Lists and dicts are left out, since they are often caches or logs.
    """
    texts = []
    seen = {id(code)}
    waiting = list(_references(code))
    while waiting:
        value = waiting.pop()
        if isinstance(value, _FIXED_VALUES):
            texts.append(callable_identity(value))
        elif id(value) not in seen and _is_users_code(value):
            seen.add(id(value))
            if inspect.ismodule(value):
                file = Path(str(value.__file__))
                texts += [source_text(file), *imported_code(file, value.__package__ or "")]
            else:
                texts.append(source_of(value))
                waiting += _references(value)
    return texts


def _is_users_code(value: Any) -> bool:
    """Return whether `value` is a function, class or module that is not from a library."""
    if inspect.ismodule(value):
        file = getattr(value, "__file__", None) or ""
        return file.endswith(".py") and is_users_file(file)
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return False
    home = getattr(sys.modules.get(value.__module__), "__file__", None)
    return is_users_file(home) if home else value.__module__ == "__main__"  # as in a notebook


def _references(code: Any) -> Iterator[Any]:
    """Yield the global and enclosed values that a function, or a class's methods, refer to."""
    members = [code]
    if inspect.isclass(code):
        classes = filter(_is_users_code, _own_classes(code))
        members = [member for each in classes for member in vars(each).values()]
    for member in members:
        function = _undecorated(member.fget if isinstance(member, property) else member)
        # Not the methods that `dataclass` generates, which differ between versions of Python.
        if inspect.isfunction(function) and is_users_file(function.__code__.co_filename):
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
            named = _named_globals(function, function.__code__)
            yield from map(_undecorated, (*named, *cells))


def _undecorated(value: Any) -> Any:
    """Return the function under any decorators, or another value as it is."""
    return inspect.unwrap(value) if callable(value) or isinstance(value, classmethod) else value


def callable_identity(function: Any) -> str:
    """Return a hash of a function's source and of the values that are bound to the function.

    The bound values are a partial's arguments, an object's attributes, default arguments, closure
    variables, and the constants and same-module functions that the code refers to. If any value
    cannot be hashed, the result is random, so that stale scores are never kept.
    """
    try:
        return digest(*_code_and_values(function, set()))
    except Exception:  # pickling can raise anything
        return uuid4().hex


def _code_and_values(value: Any, seen: set[int]) -> Iterator[str]:
    """Yield the strings that identify `value`: its source, then its bound values, recursively.

    Plain data yields its `repr` or a hash. `seen` holds the ids of the callables already visited.
    """
    if id(value) in seen or inspect.ismodule(value):
        return
    if callable(value):
        seen.add(id(value))
    if isinstance(value, partial):
        bound = [value.func, *value.args, *chain(*value.keywords.items())]
    elif inspect.ismethod(value):
        bound = [value.__func__, value.__self__]
    elif inspect.isfunction(value):
        yield source_of(value)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        named = _named_globals(value, value.__code__)
        bound = [*defaults, *cells, *(each for each in named if _is_bound(each, value))]
    elif inspect.isfunction(type(value).__call__) and not inspect.isclass(value):
        yield class_source(type(value))
        bound = [type(value).__call__, *chain(*vars(value).items())]
    else:
        from datasets.fingerprint import Hasher

        bound = []
        yield repr(value) if isinstance(value, _CONSTANTS) else Hasher.hash(value)
    for each in bound:
        yield from _code_and_values(each, seen)


def _is_bound(value: Any, function: FunctionType) -> bool:
    """Return whether a global `value` counts towards the identity of a `function` that names it.

    Constants and the functions of the same module do. Lists and dicts are often caches.
    """
    is_helper = inspect.isfunction(value) and value.__module__ == function.__module__
    return is_helper or isinstance(value, _FIXED_VALUES)


def _named_globals(function: FunctionType, code: CodeType) -> Iterator[Any]:
    """Yield the global values that a function's `code`, or code nested in it, refers to."""
    for name in code.co_names:
        if name in function.__globals__:
            yield function.__globals__[name]
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _named_globals(function, inner)
