"""Hash the classes and functions that users pass from Python, so that an edit is noticed."""

import inspect
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from types import CodeType, FunctionType
from typing import Any
from uuid import uuid4

from curlora.hashing import digest

_CONSTANTS = (str, bytes, int, float, type(None))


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
    return "\n".join(map(source_of, own_classes(code)))


def own_classes(code: type) -> list[type]:
    """Return a class and its bases, but for Python's, curlora's, and the bases of those."""
    classes = inspect.getmro(code)
    ours = [c for c in classes if c.__module__.partition(".")[0] in ("builtins", "abc", "curlora")]
    return [c for c in classes if not any(issubclass(each, c) for each in ours)]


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
        bound = [*defaults, *cells, *_named_globals(value, value.__code__)]
    elif inspect.isfunction(type(value).__call__) and not inspect.isclass(value):
        yield class_source(type(value))
        bound = [type(value).__call__, *chain(*vars(value).items())]
    else:
        from datasets.fingerprint import Hasher

        bound = []
        yield repr(value) if isinstance(value, _CONSTANTS) else Hasher.hash(value)
    for each in bound:
        yield from _code_and_values(each, seen)


def _named_globals(function: FunctionType, code: CodeType) -> Iterator[Any]:
    """Yield the global constants and same-module functions that a function's `code` refers to.

    Nested code is searched too. Global lists and dicts are skipped, since they are often caches.
    """
    for name in code.co_names:
        if name not in function.__globals__:
            continue
        value = function.__globals__[name]
        is_helper = inspect.isfunction(value) and value.__module__ == function.__module__
        if is_helper or isinstance(value, (*_CONSTANTS, tuple, frozenset, re.Pattern)):
            yield value
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _named_globals(function, inner)
