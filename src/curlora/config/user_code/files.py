"""Run a user's Python file, and find the other files of theirs that it imports."""

import ast
import builtins
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from curlora.config.user_code.tracebacks import is_users_file, showing_users_errors
from curlora.errors import InputError, suggest
from curlora.hashing import digest

# These count as libraries even where they are installed from a checkout.
_LIBRARIES = ("accelerate", "curlora", "datasets", "peft", "torch", "transformers", "trl")


def local_imports(file: Path, package: str = "") -> dict[str, Path]:
    """Return the user's files that `file` imports, directly or through each other, by module name.

    The code is read and not run, so an import inside a function counts too.

    Args:
        file: A Python file.
        package: The package that it belongs to, if any.
    """
    folders = sys.path if package else [str(file.parent.absolute()), *sys.path]
    found: dict[str, Path] = {}
    invalidate_caches()  # or a file that was written just now might be missed
    waiting = [(file, package)]
    while waiting:
        for imported in _imported_names(*waiting.pop()):
            for name, path in users_modules(imported, folders):
                if name not in found:
                    found[name] = path
                    waiting.append((path, _package_of(name, path)))
    return found


def files_beside(file: Path) -> dict[str, Path]:
    """Return those of a file's `local_imports` that Python finds in the file's own folder."""
    beside = {}
    for name, path in local_imports(file).items():
        place = file.parent.absolute().joinpath(*name.split("."))
        if path in (place.with_suffix(".py"), place / "__init__.py"):
            beside[name] = path
    return beside


def imported_code(file: Path, package: str = "") -> list[str]:
    """Return the text of each of a file's `local_imports`, in the order of their names."""
    return [source_text(path) for _, path in sorted(local_imports(file, package).items())]


def source_text(file: Path) -> str:
    """Return a Python file's text for hashing, which is the same under any line endings."""
    return file.read_text(encoding="utf-8", errors="replace")


def load_object(file: Path, name: str) -> object:
    """Run the Python `file`, and return the object that it defines as `name`."""
    return named_object(run_file(file), name)


def named_object(module: ModuleType, name: str) -> object:
    """Return what a user's `module` defines as `name`, or raise `InputError`."""
    if not hasattr(module, name):
        defined = [key for key in vars(module) if not key.startswith("_")]
        raise InputError(f'{module.__file__}: there is no "{name}". {suggest(name, defined)}')
    return getattr(module, name)


def run_file(file: Path) -> ModuleType:
    """Run a Python file as a new module, with its own copy of each local module that it imports.

    Raises `InputError`, with the user's traceback, if the file raises an exception.
    """
    with showing_users_errors():
        return _PrivateModules(file).run(file)


class _PrivateModules:
    """Stands in for `import` in a user's file, and in the files of theirs that it imports.

    All those files are read at once, and none is taken from `sys.modules` or from cached bytecode.
    So the code that runs is the code that was hashed, whatever is edited later, and two methods
    may each have a `helper.py`.
    """

    def __init__(self, file: Path) -> None:
        self._prefix = f"curlora_user_{digest(str(file.absolute()))[:12]}"
        self._files = local_imports(file)
        self._code = {path: path.read_bytes() for path in (file, *self._files.values())}
        self._modules: dict[str, ModuleType] = {}

    def run(self, file: Path | None, name: str = "") -> ModuleType:
        """Run `file` as the module `name`. A package that is a bare folder has no file."""
        module = self._modules[name] = ModuleType(f"{self._prefix}.{name}".rstrip("."))
        sys.modules[module.__name__] = module  # where dataclasses look for it
        if file:
            module.__file__ = str(file)
            module.__package__ = _package_of(name, file)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            try:
                exec(compile(self._code[file], str(file), "exec"), vars(module))
            except BaseException:
                del self._modules[name]
                raise
        return module

    def _import(
        self, name: str, scope: Any = None, _: Any = None, members: Any = (), level: int = 0
    ) -> ModuleType:
        """Do what the built-in `__import__` does, with a private copy of any local module."""
        if level:
            name = resolve_name("." * level + name, scope["__package__"])
        if not self._is_local(name):
            return __import__(name, fromlist=members)
        module = self._module(name)
        for member in members or ():
            if not hasattr(module, member) and self._is_local(f"{name}.{member}"):
                self._module(f"{name}.{member}")
        return module if members else self._module(name.partition(".")[0])

    def _is_local(self, name: str) -> bool:
        return any(f"{known}.".startswith(f"{name}.") for known in self._files)

    def _module(self, name: str) -> ModuleType:
        """Return a local module, running it and its parent packages if they have not run yet."""
        package, _, last = name.rpartition(".")
        parent = self._module(package) if package else None
        if name not in self._modules:
            module = self.run(self._files.get(name), name)
            if parent:
                setattr(parent, last, module)
        return self._modules[name]


def _package_of(name: str, file: Path) -> str:
    return name if file.stem == "__init__" else name.rpartition(".")[0]


def _imported_names(file: Path, package: str) -> Iterator[str]:
    """Yield the dotted name of everything that a file imports, modules or not."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # running the file reports it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                parent = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)


def users_modules(dotted: str, folders: Sequence[str]) -> Iterator[tuple[str, Path]]:
    """Yield the name and the file of each of the user's modules along a name such as `a.b.c`."""
    parts = dotted.split(".")
    if parts[0] in (*_LIBRARIES, *sys.builtin_module_names):
        return
    for depth, part in enumerate(parts, start=1):
        spec = PathFinder.find_spec(part, folders)
        if spec is None or (spec.origin and not is_users_file(spec.origin)):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield ".".join(parts[:depth]), Path(spec.origin).absolute()
        if spec.origin is None:  # a package that is a bare folder
            folders = [str(Path(folder, part)) for folder in folders]
        else:
            folders = list(spec.submodule_search_locations or ())
