"""Decode the bytes of a user's file, for experiment files and data alike."""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase, TextIOWrapper

from curlora.errors import InputError

_CHUNK = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_HIGH_BYTES = re.compile(rb"[\x80-\xff]+")
_AS_WINDOWS = "curlora-windows-1252"


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    """Decode a byte as Windows does, including the five that Python's cp1252 leaves out."""
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error(_AS_WINDOWS, _as_windows)


@dataclass(frozen=True)
class Decoding:
    """How to decode a file, and what the user should be told about that."""

    encoding: str
    errors: str = "strict"
    notices: tuple[str, ...] = ()

    def open(self, stream: BufferedIOBase) -> TextIOWrapper:
        """Open a stream as text, with every kind of line end read as a newline."""
        return TextIOWrapper(stream, self.encoding, self.errors)  # type: ignore[arg-type]


def find_decoding(
    origin: str, reopen: Callable[[], BufferedIOBase], encoding: str | None = None
) -> Decoding:
    """Detect any form of Unicode, or else Windows-1252. Other encodings are never guessed.

    Args:
        origin: What messages call the file.
        reopen: Opens the file's bytes from the start.
        encoding: The encoding that the user gave, which is only checked.
    """
    with reopen() as stream:
        start = stream.read(_CHUNK)
    encoding = encoding or _wide_encoding(start)
    if encoding:
        decoding = Decoding("utf-8-sig" if encoding == "utf-8" else encoding)
        _require_readable(origin, reopen, decoding)
        return decoding
    if start.count(0) > 2 + len(start) / 1000:
        raise InputError(f"{origin}: is not a text file. Export it as UTF-8 text.")

    valid = stray = 0
    with reopen() as stream:
        chunks = iter(partial(stream.read, _CHUNK), b"")
        for chunk in codecs.iterdecode(chunks, "utf-8", "surrogateescape"):
            if not chunk.isascii():
                stray += (invalid := len(chunk) - _count_valid(chunk))
                valid += len(chunk) - len(chunk.encode("ascii", "ignore")) - invalid
    if not stray:
        return Decoding("utf-8-sig")
    if valid >= stray or start.startswith(codecs.BOM_UTF8):
        notice = f"{origin}: {stray:,} of its bytes are not UTF-8, and were read as Windows-1252."
        return Decoding("utf-8-sig", _AS_WINDOWS, (notice,))
    _refuse_other_scripts(origin, start)
    notice = f"{origin}: is not UTF-8, so it was read as Windows-1252. If not, set `encoding`."
    return Decoding("cp1252", _AS_WINDOWS, (notice,))


def _count_valid(chunk: str) -> int:
    """Count the characters that are not escaped bytes."""
    return len(chunk.encode("utf-32-le", "ignore")) // 4


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero beside each ASCII character.
    even, odd = start[:200:2], start[1:200:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 3 and others.count(0) < len(others) / 10:
            return encoding
    return None


def _require_readable(
    origin: str, reopen: Callable[[], BufferedIOBase], decoding: Decoding
) -> None:
    decoder, line = codecs.getincrementaldecoder(decoding.encoding)(), 1
    with reopen() as stream:
        try:
            for chunk in iter(partial(stream.read, _CHUNK), b""):
                line += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
            name = decoding.encoding.removesuffix("-sig")
            raise InputError(
                f"{origin}, line {line}: is not {name} text. Save the "
                "file as UTF-8, or correct `encoding`."
            ) from None


def _refuse_other_scripts(origin: str, start: bytes) -> None:
    """Raise if high bytes come in long runs: Western text has only occasional accents."""
    in_runs = sum(len(run) for run in _HIGH_BYTES.findall(start) if len(run) > 2)
    if in_runs > len(start) / 10:
        from charset_normalizer import from_bytes

        guess = from_bytes(start).best()
        raise InputError(
            f"{origin}: is neither Unicode nor Windows-1252. Save it as UTF-8, or set `encoding`"
            + (f" (it may be {guess.encoding})." if guess else ".")
        )
