"""Run a user's Python file, and find the other files of theirs that it imports."""

import ast
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import cache_from_source, resolve_name
from pathlib import Path
from types import ModuleType

from curlora.config.user_code.tracebacks import is_users_file, showing_users_errors
from curlora.errors import InputError, suggest
from curlora.hashing import digest

# These count as libraries even where they are installed from a checkout.
_LIBRARIES = ("curlora", "peft", "torch", "transformers", *sys.builtin_module_names)


def local_imports(file: Path, package: str = "") -> dict[str, Path]:
    """Return the user's files that `file` imports, directly or through each other, by module name.

    The code is read and not run, so an import inside a function counts too.

    Args:
        file: A Python file.
        package: The package that it belongs to, if any.
    """
    folders = sys.path if package else [str(file.parent.absolute()), *sys.path]
    found: dict[str, Path] = {}
    waiting = [(file, package)]
    while waiting:
        for imported in _imported_names(*waiting.pop()):
            for name, path in _users_modules(imported, folders):
                if name not in found:
                    found[name] = path
                    is_package = path.stem == "__init__"
                    waiting.append((path, name if is_package else name.rpartition(".")[0]))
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
    """Run a Python file as a new module, which may import the files beside it.

    Raises `InputError`, with the user's traceback, if the file raises an exception.
    """
    module = ModuleType(f"curlora_user_{digest(str(file.absolute()))[:12]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module  # where dataclasses look for it
    with showing_users_errors(), _importing_beside(file):
        # Not imported: cached bytecode can outlive an edit that is made within the same second.
        exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    return module


@contextmanager
def _importing_beside(file: Path) -> Iterator[None]:
    """Have imports find the files beside `file`, as they are now and not as they were cached."""
    beside = files_beside(file)
    if not beside:
        yield
        return
    for name, path in beside.items():
        # Its parent packages too, which may be bare folders, and would still hold the old module.
        parts = name.split(".")
        for depth in range(len(parts)):
            sys.modules.pop(".".join(parts[: depth + 1]), None)
        with suppress(OSError):  # there is none, or the folder is read-only
            Path(cache_from_source(str(path))).unlink()
    invalidate_caches()
    folder = str(file.parent.absolute())
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        # It stays for imports inside functions, but behind the libraries, so as to hide none.
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)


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


def _users_modules(dotted: str, folders: Sequence[str]) -> Iterator[tuple[str, Path]]:
    """Yield the name and the file of each of the user's modules along a name such as `a.b.c`."""
    parts = dotted.split(".")
    if parts[0] in _LIBRARIES:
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
