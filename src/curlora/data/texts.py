"""Load the general texts that perplexity is measured on, and that the anchor strategy trains on."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from curlora.config import Experiment, TextConfig
from curlora.config.strategies import AnchorSettings
from curlora.data.readers import refuse_unused_settings
from curlora.data.readers.arrow import is_saved_dataset
from curlora.data.readers.files import File, open_file, refuse_large_file
from curlora.data.rows import refuse_broken_text
from curlora.data.sources import open_source, require_path
from curlora.data.tables import cell_text, format_names
from curlora.errors import InputError
from curlora.hashing import digest

_PLAIN_TEXT = (".txt", ".md", ".markdown", ".rst", ".text", ".raw")
_PHRASE_WORDS = 13
_MAX_SHARED_PHRASES = 0.05  # above zero, since unrelated texts still share boilerplate


@dataclass(frozen=True)
class TextData:
    """A loaded text, with its settings and the notices from reading it."""

    settings: TextConfig
    text: str
    notices: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.settings.title

    @cached_property
    def digest(self) -> str:
        return digest(self.text)


def load_text(settings: TextConfig, data_dir: Path | None) -> TextData:
    """Read a text file, a folder of text files or a table's column as one text.

    Args:
        settings: The source, its column, and the string that joins its files or rows.
        data_dir: The folder of built-in data sets, or None for the Hub.
    """
    path = settings.source.path and require_path(settings.source.path)
    if path and _is_plain_text(path, settings):
        refuse_unused_settings(settings.source, "plain text")
        parts, notices = _read_documents(path, settings)
    else:
        table = open_source(settings.source, settings.title, "source", data_dir, [settings.column])
        parts, notices = table.read(settings.column, "column", cell_text), list(table.notices)
        for row, part in enumerate(parts):
            refuse_broken_text(part, table, row)
    if not any(map(str.strip, parts)):
        origin = path or settings.title
        raise InputError(f"{origin}: there is no text. Give a source that has some.")
    return TextData(settings, settings.join.join(parts), tuple(notices))


def load_anchor_texts(
    experiment: Experiment, measured: Iterable[TextData], data_dir: Path | None
) -> dict[str, str]:
    """Load the anchor texts for `Inputs.anchors`. Raise if one overlaps a `measured` text."""
    sources = {
        repr(strategy.text): strategy.text
        for method in experiment.methods
        for strategy in method.strategies
        if isinstance(strategy, AnchorSettings) and strategy.text
    }
    anchors = {key: load_text(source, data_dir) for key, source in sources.items()}
    for text in measured:
        for anchor in anchors.values():
            if _overlaps(anchor.text, text.text):
                raise InputError(
                    f"anchor: its text ({anchor.name}) overlaps the text that perplexity is "
                    f"measured on ({text.name}), which would flatter the result. Give it another "
                    "text, or none."
                )
    return {key: anchor.text for key, anchor in anchors.items()}


def _is_plain_text(path: Path, settings: TextConfig) -> bool:
    # With a `column`, a .txt file is a table: Excel saves tab-separated values under that suffix.
    if "column" in settings.model_fields_set:
        return False
    return not is_saved_dataset(path) if path.is_dir() else File(path).suffix in (*_PLAIN_TEXT, "")


def _read_documents(path: Path, settings: TextConfig) -> tuple[list[str], list[str]]:
    """Return the contents of a file, or of each text file in a folder, and any notices."""
    files, notices = _list_text_files(path) if path.is_dir() else ([path], [])
    if "join" in settings.model_fields_set and not path.is_dir():
        raise InputError(f"{path}: is one text, so `join` has no effect. Remove it.")
    parts, size = [], 0
    for document in files:
        with open_file(document, settings.source.encoding) as file:
            refuse_large_file(path, size := size + file.checked_size())
            parts.append(file.read_text())
            notices += file.decoding.notices
    return parts, notices


def _list_text_files(folder: Path) -> tuple[list[Path], list[str]]:
    """Return the visible text files, in the same order on every system, and any notices."""
    inside = sorted((file.relative_to(folder).parts, file) for file in folder.rglob("*"))
    files = [f for parts, f in inside if f.is_file() and not any(p[0] == "." for p in parts)]
    texts = [file for file in files if File(file).suffix in _PLAIN_TEXT]
    if not texts:
        raise InputError(f"{folder}: holds no .txt or .md file. Name a table's file itself.")
    others = [file.name for file in files if File(file).suffix not in _PLAIN_TEXT]
    return texts, [
        f"{folder}: skipped what is not plain text: {format_names(others)}."
    ] if others else []


def _overlaps(first: str, second: str) -> bool:
    """Return whether one text contains the other, or too many of the shorter one's phrases."""
    shorter, longer = sorted((first.split(), second.split()), key=len)
    size = min(_PHRASE_WORDS, len(shorter))

    def phrases(words: list[str]) -> Iterable[int]:
        return (hash(tuple(words[i : i + size])) for i in range(len(words) - size + 1))

    own = set(phrases(shorter))
    shared = len(own.intersection(phrases(longer))) > _MAX_SHARED_PHRASES * len(own)
    return shared or first.strip() in second or second.strip() in first
