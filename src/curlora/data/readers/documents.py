"""Read plain text: a file's paragraphs, or the files in a folder."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from curlora.data.readers.files import File, open_file, refuse_large_file
from curlora.data.tables import Table
from curlora.data.templated import is_templated
from curlora.errors import InputError
from curlora.names import format_names

PLAIN_TEXT = (".txt", ".md", ".markdown", ".rst", ".text", ".raw")


def is_plain_text(file: Path) -> bool:
    """Return whether a file has a plain-text suffix, such as .txt or .md, or no suffix at all."""
    return File(file).suffix in (*PLAIN_TEXT, "")


def visible_files(folder: Path) -> list[Path]:
    """Return the non-hidden files at any depth in `folder`, in the same order on every system."""
    inside = sorted((file.relative_to(folder).parts, file) for file in folder.rglob("*"))
    return [
        file
        for parts, file in inside
        if file.is_file() and not any(part.startswith(".") for part in parts)
    ]


def skipped_notices(folder: Path, files: Iterable[Path], reason: str) -> list[str]:
    """Return a notice that `files` in `folder` were skipped for `reason`, or [] without files."""
    names = [file.name for file in files]
    return [f"{folder}: skipped {reason}: {format_names(names)}."] if names else []


def read_documents(origin: Path, files: Sequence[Path], encoding: str | None) -> Table:
    """Return a table with one row for each file, whose column `text` holds the file's contents.

    Args:
        origin: The folder or pattern that the files come from, for messages.
        files: The text files.
        encoding: The files' encoding, or None to detect it.
    """
    texts = []
    notices: list[str] = []
    size = 0
    for path in files:
        with open_file(path, encoding) as file:
            size += file.checked_size()
            refuse_large_file(origin, size)
            texts.append(file.read_text())
            notices += file.decoding.notices
    return Table(str(origin), {"text": texts}, notices=(*notices,), locate=lambda n: str(files[n]))


def refuse_templated_text(path: Path, text: str) -> None:
    """Raise `InputError` if the `text` of the file at `path` has a chat template applied.

    Splitting such a file into lines or paragraphs would cut the chats apart.
    """
    if is_templated(text):
        raise InputError(
            f"{path}: is in a chat template already, and a text file does not show where each chat "
            'ends. Save the chats as JSON Lines, with {"text": ...} for each.'
        )


def read_paragraphs(path: Path, encoding: str | None) -> Table:
    """Read a text file into a table with a row for each paragraph, in the column `text`.

    If no blank line divides the text, each line is a row.

    Args:
        path: The file.
        encoding: The file's encoding, or None to detect it.
    """
    whole = read_documents(path, [path], encoding)
    [text] = whole.column("text", "text")
    refuse_templated_text(path, text)
    pattern = r"^(?:.*\S.*\n?)+" if re.search(r"\n\s*\n", text.strip()) else r"^.*\S.*"
    texts, lines = [], []
    line = 1
    counted_until = 0
    for found in re.finditer(pattern, text, re.MULTILINE):
        line += text.count("\n", counted_until, found.start())
        counted_until = found.start()
        texts.append(found[0].rstrip("\n"))
        lines.append(line)
    return Table(str(path), {"text": texts}, lines, notices=whole.notices)
