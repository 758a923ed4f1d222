"""Change several files of a run folder at once, so that a kill leaves all the changes or none.

The new files are written to a subfolder. Renaming that subfolder commits them, and they are then
moved into place. Whoever next opens the run folder finishes a move that was cut short.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from curlora.errors import InputError
from curlora.store.files import storing, write_atomically
from curlora.store.marks import is_marked

_UNFINISHED = ".curlora-unfinished-change"
_COMMITTED = ".curlora-change"


@dataclass(frozen=True)
class Transaction:
    """The changes that are about to be made to the run folder at `root`."""

    root: Path

    def staged(self, file: Path) -> Path:
        """Return where to write the new contents of `file`."""
        return self._in("write", file)

    def current(self, file: Path) -> Path:
        """Return where to read `file`, with any change that has been made to it so far."""
        return self.staged(file) if self.staged(file).exists() else file

    def delete(self, files: Iterable[Path]) -> None:
        """Have those of `files` deleted that curlora wrote. They need not exist."""
        for file in files:
            self.staged(file).unlink(missing_ok=True)
            if file.exists():
                write_atomically(self._in("delete", file), b"")

    def _in(self, part: str, file: Path) -> Path:
        """Return the path that stands for `file` among the files to "write" or to "delete"."""
        _require_inside(self.root, file)
        return self.root / _UNFINISHED / part / file.relative_to(self.root)


@contextmanager
def all_or_nothing(root: Path) -> Iterator[Transaction]:
    """Yield a `Transaction`, and make its changes unless the context ends in an error.

    Args:
        root: The run folder, which the caller has locked.
    """
    unfinished = root / _UNFINISHED
    finish_changes(root)
    shutil.rmtree(unfinished, ignore_errors=True)  # left by a command that was killed
    try:
        with storing(root):
            unfinished.mkdir()
        yield Transaction(root)
        with storing(root):
            unfinished.rename(root / _COMMITTED)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    finish_changes(root)


def finish_changes(root: Path) -> None:
    """Move any committed changes into place in the run folder at `root`.

    It needs no lock: each step may be repeated, or taken by another process.
    """
    committed = root / _COMMITTED
    if not committed.is_dir():
        return
    with storing(root):
        for part in ("delete", "write"):
            for file in sorted(filter(Path.is_file, (committed / part).rglob("*"))):
                target = root / file.relative_to(committed / part)
                _require_inside(root, file)
                _require_inside(root, target)
                with suppress(FileNotFoundError):
                    if part == "write":
                        _move(file, target)
                    elif is_marked(target):
                        target.unlink()
        shutil.rmtree(committed, ignore_errors=True)


def _move(file: Path, target: Path) -> None:
    """Put `file` in the place of `target`, whose permissions it takes."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists():
        shutil.copymode(target, file)
    file.replace(target)


def _require_inside(root: Path, file: Path) -> None:
    """Raise `InputError` if a link leads `file` out of the run folder, which may be anyone's."""
    if not file.parent.resolve().is_relative_to(root.resolve()):
        raise InputError(
            f"{file.parent}: is linked to outside {root}. Put the folder itself there."
        )
