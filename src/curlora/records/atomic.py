"""Writes that either happen whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from curlora.errors import StorageError


@contextmanager
def storing(path: Path) -> Iterator[None]:
    """Turn a failure to write into a message."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"{path}: cannot be written ({error.strerror or error}). Free some space or make the "
            "folder writable, then run the same command again. Earlier results are whole."
        ) from None


def write_atomically(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    with storing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink(missing_ok=True)
