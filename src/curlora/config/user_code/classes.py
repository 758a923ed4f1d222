"""A class of the user's that an experiment names: a strategy, or a layer's update."""

import inspect
import re
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeVar

from curlora.config.base import config_error
from curlora.config.user_code.files import imported_code, named_object, run_file, source_text
from curlora.config.user_code.references import code_used_by
from curlora.config.user_code.sources import class_source
from curlora.errors import WHERE_PATHS_START, InputError
from curlora.hashing import digest

_Base = TypeVar("_Base")


def names_users_class(value: object) -> bool:
    """Return whether a setting is a class, or has the form `file.py:Class`."""
    return isinstance(value, type) or (isinstance(value, str) and ":" in value)


def without_files(value: object) -> str:
    """Return a method's name as results give it: `lora+Ours` for `lora+ours.py:Ours`."""
    return value.__name__ if isinstance(value, type) else re.sub(r"[^+]*\.py:", "", str(value))


def require_plain_arguments(arguments: dict[str, Any]) -> None:
    """Raise a `config_error` for a constructor's argument that cannot be stored with a run."""
    for key, value in arguments.items():
        try:
            digest(value)
        except TypeError:
            raise config_error(
                "give a number, a text, or a list or mapping of them.", key
            ) from None


@dataclass(frozen=True)
class UserClass:
    """A user's class, which is either in a `file` or was passed from Python as `given`."""

    name: str
    file: Path | None = None
    given: type | None = None

    @classmethod
    def read(cls, value: str | type, folder: Path, key: str | None = None) -> Self:
        """Validate the setting `key`: a class, or `file.py:Class` with a path from `folder`."""
        if isinstance(value, type):
            return cls(value.__name__, given=value)
        file, _, name = value.rpartition(":")
        path = folder / Path(file).expanduser()
        if not path.is_file():
            raise config_error(f"there is no file {path}. {WHERE_PATHS_START}", key)
        return cls(name, path)

    def digests(self) -> dict[str, str]:
        """Return hashes of the class's "source code", and of any "imported code" of the user's."""
        if self.file:
            source, imported = source_text(self.file), imported_code(self.file)
        else:
            assert self.given
            source, imported = class_source(self.given), code_used_by(self.given)
        digests = {"source code": digest(source)}
        if imported:
            digests["imported code"] = digest(imported)
        return digests


class LoadedCode:
    """Runs each of users' files once, so that an edit during an experiment reaches no run of it."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def subclass(self, code: UserClass, base: type[_Base]) -> type[_Base]:
        """Return the class that `code` names, or raise `InputError` unless it extends `base`."""
        found: object = code.given
        if code.file:
            if code.file not in self._modules:
                self._modules[code.file] = run_file(code.file)
            found = named_object(self._modules[code.file], code.name)
        if not (isinstance(found, type) and issubclass(found, base)):
            raise InputError(f"{code.name} must be a subclass of `curlora.{base.__name__}`.")
        _require_matching_methods(found, base)
        return found


def _require_matching_methods(user_class: type, base: type) -> None:
    """Raise `InputError` unless each override can be called as `base`'s method is."""
    for name, expected in inspect.getmembers(base, inspect.isfunction):
        own = inspect.getattr_static(user_class, name)
        is_hook = expected.__module__.startswith("curlora.") and not name.startswith("_")
        if not (is_hook and inspect.isfunction(own)):
            continue
        names = list(inspect.signature(expected).parameters)
        where = f"{user_class.__name__}.{name}"
        try:
            inspect.signature(own).bind(*names)
        except TypeError:
            raise InputError(f"{where} must take ({', '.join(names)}).") from None
        if inspect.isgeneratorfunction(own):
            raise InputError(f"{where} yields, so it needs `@contextlib.contextmanager` above it.")


def require_accepted(user_class: type, arguments: dict[str, Any], *positional: object) -> None:
    """Raise `InputError` unless a class's constructor takes these arguments, and needs no other."""
    signature = inspect.signature(user_class)
    try:
        signature.bind(*positional, **arguments)
    except TypeError as error:
        raise InputError(
            f"{user_class.__name__} cannot be made from the settings {arguments} ({error}). Its "
            f"constructor takes ({', '.join(signature.parameters)})."
        ) from None
