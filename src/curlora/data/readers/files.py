"""A user's file, gzipped or not, as bytes or as text."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from io import BufferedIOBase, TextIOWrapper
from pathlib import Path

from curlora.data import limits
from curlora.errors import InputError
from curlora.experiment.decoding import Decoding, find_decoding


@dataclass(frozen=True)
class File:
    path: Path
    encoding: str | None = None

    def __str__(self) -> str:
        return str(self.path)

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @cached_property
    def is_gzipped(self) -> bool:
        with self.path.open("rb") as stream:
            return stream.read(2) == b"\x1f\x8b"

    @cached_property
    def decoding(self) -> Decoding:
        return find_decoding(str(self), self.open, self.encoding)

    def open(self) -> BufferedIOBase:
        return gzip.open(self.path) if self.is_gzipped else self.path.open("rb")

    def read_bytes(self, count: int = -1) -> bytes:
        with self.open() as stream:
            return stream.read(count)

    def open_text(self) -> TextIOWrapper:
        return self.decoding.open(self.open())

    def read_text(self) -> str:
        with self.open_text() as text:
            return _without_marks(text.read())

    def lines(self) -> Iterator[str]:
        limit = limits.MAX_CELL_CHARACTERS
        with self.open_text() as text:
            for number, line in enumerate(iter(partial(text.readline, limit + 1), ""), start=1):
                if len(line) > limit:
                    raise limits.cell_too_long(f"{self}, line {number}")
                yield _without_marks(line) if line[0] == "\ufeff" or line[-1] != "\n" else line

    def checked_size(self) -> int:
        """The size after decompression, from one quick pass that stops at the first limit."""
        limits.refuse_large_file(self, self.path.stat().st_size)
        size = lines = unbroken = 0
        with self.open() as stream:
            for chunk in iter(partial(stream.read, 1 << 20), b""):
                size, lines = size + len(chunk), lines + chunk.count(b"\n")
                may_end_a_cell = any(byte in chunk for byte in b'\n\r"')
                unbroken = 0 if may_end_a_cell else unbroken + len(chunk)
                limits.refuse_large_file(self, size)
                limits.refuse_large_table(self, lines=lines)
                if unbroken > 4 * limits.MAX_CELL_CHARACTERS:  # a character has up to four bytes
                    raise limits.cell_too_long(f"{self}, line {lines + 1}")
        return size


def _without_marks(text: str) -> str:
    """Files joined end to end have a byte-order mark inside; old tools end one with Ctrl-Z."""
    return text.lstrip("\ufeff").removesuffix("\x1a")


@contextmanager
def opened(path: Path, encoding: str | None = None) -> Iterator[File]:
    """A file within the limits. Whatever stops it from being read becomes an `InputError`."""
    try:
        if not path.is_file():
            problem = "is not a regular file" if path.exists() else "there is no such file"
            raise InputError(f"{path}: {problem}. Check the path.")
        file = File(path, encoding)
        file.checked_size()
        yield file
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path}: is damaged or cut off ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or error}).") from None
