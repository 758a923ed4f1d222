"""One writer to a run folder at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from curlora.errors import InputError
from curlora.records.atomic import storing


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system holds the lock, so it ends with the process, however that ends."""
    lock = FileLock(folder / ".lock", blocking=False)
    with storing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"{folder}: another curlora process is writing here. Wait for it, or use another "
                "--out."
            ) from None
    try:
        with storing(folder):
            for leftover in folder.rglob("*.[0-9]*.partial"):
                leftover.unlink(missing_ok=True)
        yield
    finally:
        lock.release()
