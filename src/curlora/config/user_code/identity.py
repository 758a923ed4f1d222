"""Hash a function that a user passes from Python, such as a metric, so that an edit is noticed."""

import inspect
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain
from types import FunctionType
from typing import Any
from uuid import uuid4

from curlora.config.user_code.edits import nested_code
from curlora.config.user_code.references import code_used_by
from curlora.config.user_code.sources import class_source, source_of
from curlora.config.user_code.tracebacks import is_users_file
from curlora.errors import InputError
from curlora.hashing import digest

_CONSTANTS = (str, bytes, int, float, type(None))


def callable_identity(function: Any) -> str:
    """Return a hash of a function's source and of the values that are bound to the function.

    The bound values are a partial's arguments, an object's attributes, default arguments, closure
    variables, and the constants and other code of the user's that it refers to. If any value
    cannot be hashed, the result is random, so that stale scores are never kept.
    """
    try:
        return digest(*_code_and_values(function, set()))
    except InputError:
        raise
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
        if is_users_file(value.__code__.co_filename):
            yield from code_used_by(value)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        bound = [*defaults, *cells, *_named_globals(value)]
    elif inspect.isfunction(type(value).__call__) and not inspect.isclass(value):
        yield class_source(type(value))
        bound = [type(value).__call__, *chain(*vars(value).items())]
    else:
        from datasets.fingerprint import Hasher

        bound = []
        yield repr(value) if isinstance(value, _CONSTANTS) else Hasher.hash(value)
    for each in bound:
        yield from _code_and_values(each, seen)


def _named_globals(function: FunctionType) -> Iterator[Any]:
    """Yield the global constants and same-module functions that a function refers to.

    Nested code is searched too. Global lists and dicts are skipped, since they are often caches.
    """
    for name in chain(*(code.co_names for code in nested_code(function.__code__))):
        if name not in function.__globals__:
            continue
        value = function.__globals__[name]
        is_helper = inspect.isfunction(value) and value.__module__ == function.__module__
        if is_helper or isinstance(value, (*_CONSTANTS, tuple, frozenset, re.Pattern)):
            yield value
