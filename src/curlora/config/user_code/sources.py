"""Read the source of the classes and functions that users pass from Python, for hashing."""

import inspect
from typing import Any

from curlora.config.user_code.edits import require_unedited


def source_of(code: Any) -> str:
    """Return the source of a class or function, or its bytecode if the source is unavailable.

    That happens in a notebook. The result is hashed into stage keys, so its form must never change.
    Raises `InputError` if the source has been edited since it was loaded.
    """
    require_unedited(code)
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
