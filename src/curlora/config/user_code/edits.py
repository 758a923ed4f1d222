"""Notice that a user's file was edited after Python loaded a class or a function from it.

A run's key is made from the file's text, while Python goes on running what it loaded. Without this
check, the old code's results would be stored as the new code's.
"""

import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import psutil

from curlora.config.user_code.tracebacks import showing_users_errors
from curlora.errors import InputError


def require_unedited(code: Any) -> None:
    """Raise `InputError` if a class or a function is no longer what its file defines."""
    code = undecorated(code)
    module = sys.modules.get(code.__module__)
    file = Path(getattr(module, "__file__", None) or "")
    # Import hooks, such as pytest's, rewrite code as they load it. That is no edit.
    if not file.is_file() or file.stat().st_mtime < psutil.Process().create_time():
        return
    with showing_users_errors():
        saved = list(nested_code(compile(file.read_bytes(), file, "exec", dont_inherit=True)))
    members = vars(code).values() if inspect.isclass(code) else [code]
    loaded = [each.__code__ for each in map(undecorated, members) if inspect.isfunction(each)]
    has_changed = any(Path(each.co_filename) == file and each not in saved for each in loaded)
    if has_changed or (inspect.isclass(code) and _lacks_a_method(code, saved)):
        raise InputError(
            f"{file} was edited after Python loaded `{code.__qualname__}` from it, so the old code "
            "would run. Restart Python, or reload the module with `importlib.reload` and import "
            "from it again."
        )


def _lacks_a_method(user_class: type, saved: list[CodeType]) -> bool:
    """Return whether the file gives a class a method that the loaded class does not have."""
    for each in saved:
        name = each.co_name
        is_renamed = name.startswith("__") and not name.endswith("__")  # Python mangles these
        is_method = each.co_qualname == f"{user_class.__qualname__}.{name}" and name.isidentifier()
        if is_method and not is_renamed and name not in vars(user_class):
            return True
    return False


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield compiled code, and that of every function and class that is defined inside it."""
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from nested_code(inner)


def undecorated(value: Any) -> Any:
    """Return the function under any decorators, or another value as it is."""
    if isinstance(value, property):
        return value.fget
    return inspect.unwrap(value) if callable(value) or isinstance(value, classmethod) else value
