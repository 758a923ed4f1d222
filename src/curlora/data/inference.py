"""A first guess at the task that a table holds, for `curlora init` to write down."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from curlora.config import Source
from curlora.data.cells import CellError, cell_text, label_key, listed, name_key
from curlora.data.labels import looks_like_free_text
from curlora.data.readers import Table, read_table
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
class Guess:
    rows: int
    options: dict[str, Any] = field(default_factory=dict)
    """How to read the file, where detection is not enough."""
    settings: dict[str, Any] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)
    """What the user should know about a setting."""


@dataclass(frozen=True)
class _Column:
    name: str
    values: list[str]
    """The filled cells of a sample of the rows."""

    @property
    def has_classes(self) -> bool:
        distinct = len(set(map(label_key, self.values)))
        repeats = distinct < len(self.values) or name_key(self.name) in _LABEL_NAMES
        is_short = bool(self.values) and fmean(map(len, self.values)) < 40
        is_free = looks_like_free_text(distinct, len(self.values))
        return distinct > 1 and repeats and is_short and not is_free and not self.is_technical

    @property
    def is_technical(self) -> bool:
        """Dates, addresses and links."""
        hits = sum(len(it) < 200 and bool(_NOT_PROSE.search(it)) for it in self.values)
        return hits > 0.9 * len(self.values)

    @property
    def words(self) -> float:
        """In a usual cell. Scripts that use no spaces count a word for two characters."""
        counts = [len(it.split()) + sum(c >= "\u2e80" for c in it[:100]) / 2 for it in self.values]
        return fmean(counts) if counts else 0.0


def guess_task(path: Path) -> Guess:
    table = read_table(path, wanted=_KNOWN_NAMES, role="train")
    table = replace(table, repeated=())  # that matters only for the columns that get used
    guess = Guess(len(table))
    if table.hint and _starts_with_a_row(table):
        guess.options["columns"] = [f"column{n + 1}" for n in range(len(table.columns))]
        table = read_table(path, Source(path=path, **guess.options))
    if chats := table.matching("messages"):
        guess.settings = {"format": "generation", "messages": chats[0]}
        return guess

    columns = [_sampled(table, name) for name in table.columns]
    classes = sorted((it for it in reversed(columns) if it.has_classes), key=_label_rank)
    answers = [name for known in _ANSWER_NAMES for name in table.matching(known)]
    named = [name for known in _LABEL_NAMES[:2] for name in table.matching(known)]
    if (
        answers
        and not named
        and not any(_is_label_named(it) or it.name in answers for it in classes)
    ):
        target = answers[0]
        guess.settings = {"format": "generation", "answer": target}
    elif classes or named:
        target = named[0] if named else classes[0].name
        guess.settings = {"label": target}
        if others := [it.name for it in classes if it.name != target]:
            guess.remarks["label"] = f"a guess; it could also be {listed(others)}"
    else:
        raise InputError(f"{table.origin}: no column looks like classes ({listed(table.columns)}).")
    texts = _text_columns([it for it in columns if it.name != target and it.values])
    if not texts:
        raise InputError(f"{table.origin}: no column looks like text ({listed(table.columns)}).")
    guess.settings = {"text": texts if texts[1:] else texts[0], **guess.settings}
    _allow_gaps(guess, table, texts, target)
    return guess


def _sampled(table: Table, name: str) -> _Column:
    cells = table.column(name, "text")
    try:
        texts = map(cell_text, cells[:: len(cells) // _SAMPLE_ROWS + 1])
        return _Column(name, [text for text in texts if text.strip()])
    except CellError:
        return _Column(name, [])


def _starts_with_a_row(table: Table) -> bool:
    """A column is not called by one of its own classes."""
    if any(table.matching(name) for name in _KNOWN_NAMES):
        return False
    return any(
        Counter(map(label_key, _sampled(table, name).values))[label_key(name)]
        for name in table.columns
    )


def _is_label_named(column: _Column) -> bool:
    return not set(name_key(column.name).split()).isdisjoint(_LABEL_NAMES)


def _label_rank(column: _Column) -> tuple[bool, bool]:
    has_many = len(set(column.values)) > min(20, len(column.values) / 3)
    return not _is_label_named(column), has_many


def _text_columns(columns: list[_Column]) -> list[str]:
    prose = [it for it in columns if not it.is_technical]
    texts = [
        it.name
        for it in prose
        if name_key(it.name) in _TEXT_NAMES or (it.words >= 3 and not it.has_classes)
    ]
    lettered = [it for it in prose if any(map(str.isalpha, "".join(it.values[:20])))]
    return texts or [it.name for it in sorted(lettered, key=lambda it: it.words)[-1:]]


def _allow_gaps(guess: Guess, table: Table, texts: list[str], target: str) -> None:
    for setting, names in (("skip_unlabelled", [target]), ("skip_empty", texts)):
        rows = zip(*(table.column(name, "text") for name in names), strict=True)
        if gaps := sum(all(it is None or not str(it).strip() for it in row) for row in rows):
            guess.settings[setting] = True
            guess.remarks[setting] = f"{listed(names)} is empty in {gaps:,} of the rows"
