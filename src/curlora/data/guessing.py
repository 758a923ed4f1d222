"""Guess a task's settings from the columns of a data file, for `curlora init`."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from curlora.config import Source
from curlora.data.labels import looks_like_free_text
from curlora.data.readers import Table, read_table
from curlora.data.tables import CellError, cell_text, format_names, label_key, name_key
from curlora.errors import InputError

_LABEL_NAMES = (
    *("label", "labels", "class", "target", "category", "sentiment", "polarity", "intent"),
    *("topic", "queue", "tag", "rating", "stars"),
)
_TEXT_NAMES = (
    *("text", "sentence", "sentence1", "sentence2", "premise", "hypothesis", "title", "subject"),
    *("body", "content", "review", "message", "comment", "description", "tweet", "prompt"),
    *("instruction", "input", "context", "question"),
)
_ANSWER_NAMES = ("answer", "answers", "completion", "response", "output", "summary")
_KNOWN_NAMES = (*_LABEL_NAMES, *_TEXT_NAMES, *_ANSWER_NAMES, "messages")
_NOT_PROSE = re.compile(r"\d\d:\d\d|\d{4}-\d\d-\d\d|^\S+@\S+$|^https?://\S+$")
_SAMPLE_ROWS = 5000


@dataclass
class TaskGuess:
    """The guessed settings for one file."""

    rows: int
    options: dict[str, Any] = field(default_factory=dict)  # for reading, where detection fails
    settings: dict[str, Any] = field(default_factory=dict)  # of the task
    remarks: dict[str, str] = field(default_factory=dict)  # for the user, by setting


@dataclass(frozen=True)
class _Column:
    """The non-empty cells of one column, from a sample of the rows."""

    name: str
    values: list[str]

    @property
    def has_classes(self) -> bool:
        distinct = len(set(map(label_key, self.values)))
        repeats = distinct < len(self.values) or name_key(self.name) in _LABEL_NAMES
        is_short = bool(self.values) and fmean(map(len, self.values)) < 40
        is_free = looks_like_free_text(distinct, len(self.values))
        return distinct > 1 and repeats and is_short and not is_free and not self.is_technical

    @property
    def is_technical(self) -> bool:
        """Whether nearly all cells are dates, times, email addresses or links."""
        hits = sum(len(text) < 200 and bool(_NOT_PROSE.search(text)) for text in self.values)
        return hits > 0.9 * len(self.values)

    @property
    def mean_words(self) -> float:
        """The mean number of words in a cell. In scripts without spaces, two characters are one."""
        return fmean(
            len(text.split()) + sum(char >= "\u2e80" for char in text[:100]) / 2
            for text in self.values or [""]
        )


def guess_task(path: Path) -> TaskGuess:
    """Guess a file's task format, and which columns hold the text and the label or answer.

    Args:
        path: A file or folder that `read_table` can read.
    """
    table = read_table(path, wanted=_KNOWN_NAMES, role="train")
    table = replace(table, repeated=())  # a repeated name matters only if its column is used
    guess = TaskGuess(len(table))
    if table.hint and _lacks_header(table):
        guess.options["columns"] = [f"column{n + 1}" for n in range(len(table.columns))]
        table = read_table(path, Source(path=path, **guess.options))
    if chats := table.matching("messages"):
        guess.settings = {"format": "generation", "messages": chats[0]}
        return guess

    columns = [_sample_column(table, name) for name in table.columns]
    classes = sorted((col for col in reversed(columns) if col.has_classes), key=_label_rank)
    answers = [name for known in _ANSWER_NAMES for name in table.matching(known)]
    named = [name for known in _LABEL_NAMES[:2] for name in table.matching(known)]
    has_label = named or any(_has_label_name(col) or col.name in answers for col in classes)
    if answers and not has_label:
        target = answers[0]
        guess.settings = {"format": "generation", "answer": target}
    elif classes or named:
        target = named[0] if named else classes[0].name
        guess.settings = {"label": target}
        if others := [col.name for col in classes if col.name != target]:
            guess.remarks["label"] = f"a guess; it could also be {format_names(others)}"
    else:
        raise InputError(
            f"{table.origin}: no column looks like classes ({format_names(table.columns)})."
        )
    texts = _text_columns([col for col in columns if col.name != target and col.values])
    if not texts:
        raise InputError(
            f"{table.origin}: no column looks like text ({format_names(table.columns)})."
        )
    guess.settings = {"text": texts if texts[1:] else texts[0], **guess.settings}
    _add_skip_settings(guess, table, texts, target)
    return guess


def _sample_column(table: Table, name: str) -> _Column:
    cells = table.column(name, "text")
    try:
        texts = map(cell_text, cells[:: len(cells) // _SAMPLE_ROWS + 1])
        return _Column(name, [text for text in texts if text.strip()])
    except CellError:
        return _Column(name, [])


def _lacks_header(table: Table) -> bool:
    """Return whether the first row is data: a column's name is also one of its values."""
    if any(table.matching(name) for name in _KNOWN_NAMES):
        return False
    columns = (_sample_column(table, name) for name in table.columns)
    return any(label_key(col.name) in map(label_key, col.values) for col in columns)


def _has_label_name(column: _Column) -> bool:
    return not set(name_key(column.name).split()).isdisjoint(_LABEL_NAMES)


def _label_rank(column: _Column) -> tuple[bool, bool]:
    """Sort columns named like a label first, then those with few distinct values."""
    has_many = len(set(column.values)) > min(20, len(column.values) / 3)
    return not _has_label_name(column), has_many


def _text_columns(columns: list[_Column]) -> list[str]:
    """Return the columns named like text or holding sentences, or else the wordiest one."""
    prose = [col for col in columns if not col.is_technical]
    wordy = {col.name for col in prose if col.mean_words >= 3 and not col.has_classes}
    texts = [col.name for col in prose if name_key(col.name) in _TEXT_NAMES or col.name in wordy]
    lettered = [col for col in prose if any(map(str.isalpha, "".join(col.values[:20])))]
    return texts or [col.name for col in sorted(lettered, key=lambda col: col.mean_words)[-1:]]


def _add_skip_settings(guess: TaskGuess, table: Table, texts: list[str], target: str) -> None:
    """Set `skip_unlabelled` and `skip_empty` if some rows have no label or no text."""
    for setting, names in (("skip_unlabelled", [target]), ("skip_empty", texts)):
        rows = zip(*(table.column(name, "text") for name in names), strict=True)
        if gaps := sum(all(c is None or not str(c).strip() for c in row) for row in rows):
            guess.settings[setting] = True
            guess.remarks[setting] = f"{format_names(names)} is empty in {gaps:,} of the rows"
