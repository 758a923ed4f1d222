"""Describe a table's columns from a sample of its rows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from curlora.data.cells import CellError, cell_text, label_key, parse_label
from curlora.data.examples import Message, spread
from curlora.data.labels import looks_like_free_text
from curlora.data.messages import parse_turns
from curlora.data.tables import Table, name_key, name_words
from curlora.data.templated import is_templated

_NOT_PROSE = re.compile(r"\d\d:\d\d|\d{4}-\d\d-\d\d|^\S+@\S+$|^https?://\S+$")
_SAMPLE_ROWS = 2000
_SAMPLE_CHATS = 50
_WRAPPERS = ("data", "fields", "row", "inputs", "question", "choices", "options")
_ANNOTATIONS = ("annotations", "responses")  # of Label Studio and Argilla, which are lists
# A model's guesses, and who labelled a row and when.
_BOOKKEEPING = {
    *("suggestion", "suggestions", "prediction", "predictions", "predicted", "pred"),
    *("annotator", "users", "completed", "cancelled", "drafts"),
}


@dataclass(frozen=True)
class Column:
    """One column's cells, in a sample of the rows."""

    name: str
    cells: list[Any]

    @cached_property
    def key(self) -> str:
        """The column's normalised name, to match against known names: "text" for `data.text`.

        The answer fields of Label Studio and Argilla exports become "label".
        """
        parts = [part for part in self.name.split(".") if not part.isdecimal()]
        if "responses" in parts[:-1]:
            return "label" if parts[-1] == "value" else ""
        if parts[0:1] == ["annotations"] and parts[-2:-1] == ["value"]:
            return "label" if parts[-1] in ("choices", "rating") else ""
        if parts[1:] == ["responses"]:
            return "label"
        return " ".join(name_words(parts[-1] if len(parts) > 1 else self.name))

    @cached_property
    def texts(self) -> list[str]:
        """Each cell as text, with "" for one that holds a mapping or several values."""
        return list(map(_as_text, self.cells))

    @cached_property
    def values(self) -> list[str]:
        """The text of the cells that are not blank."""
        return [text for text in self.texts if text.strip()]

    @cached_property
    def distinct(self) -> int:
        """The number of distinct values, compared as labels are."""
        return len(set(map(label_key, self.values)))

    @property
    def has_few_values(self) -> bool:
        """Whether there are 2 to 20 distinct values, which repeat often enough to be classes."""
        return 1 < self.distinct <= max(2, min(20, len(self.values) / 3)) < len(self.values)

    @cached_property
    def has_classes(self) -> bool:
        """Whether the column looks like class labels: short values that repeat."""
        if not 1 < self.distinct < len(self.values) or self.is_technical:
            return False
        length = fmean(map(len, self.values))
        is_short = length < 40 or (length < 200 and self.distinct <= len(self.values) / 3)
        return is_short and not looks_like_free_text(self.distinct, len(self.values))

    @property
    def is_technical(self) -> bool:
        """Whether nearly all cells are dates, times, email addresses or links."""
        hits = sum(len(text) < 60 and bool(_NOT_PROSE.search(text)) for text in self.values)
        links = sum(text.startswith("http") and " " not in text for text in self.values)
        return max(hits, links) > 0.9 * len(self.values)

    @cached_property
    def mean_words(self) -> float:
        """The mean number of words in the cells that are not blank."""
        return fmean(map(count_words, self.values or [""]))

    @property
    def is_prose(self) -> bool:
        """Whether cells average three or more words, and are not classes, dates or links."""
        return self.mean_words >= 3 and not (self.has_classes or self.is_technical)

    @cached_property
    def is_templated(self) -> bool:
        """Whether most cells are chats with a template applied."""
        return 2 * sum(map(is_templated, self.values)) > len(self.values)

    @cached_property
    def chats(self) -> list[list[Message]]:
        """The first 50 filled cells parsed as chats, or an empty list if most are not chats."""
        cells = [cell for cell in self.cells if cell][:_SAMPLE_CHATS]
        chats = []
        for cell in cells:
            try:
                chats.append(parse_turns(cell))
            except CellError as problem:
                if "is not a chat" not in str(problem):  # reading the task will name the fault
                    chats.append([{"role": "user"}, {"role": "assistant"}])
        return [chat for chat in chats if chat] if 2 * len(chats) > len(cells) else []


@dataclass(frozen=True)
class Columns:
    """The columns that a task might use, with nested fields as columns of their own."""

    all: list[Column]

    @classmethod
    def of(cls, table: Table) -> "Columns":
        """Return a table's columns, from a sample of up to 2,000 rows.

        Nested fields become columns. Bookkeeping columns, such as predictions and annotators, are
        left out.

        Args:
            table: A file as it was read.
        """
        # A repeated name matters only if its column is used.
        table = replace(table, repeated=()).select(spread(range(len(table)), _SAMPLE_ROWS))
        names = []
        for name in table.columns:
            first_cell = next(filter(None, table.column(name, "text")), None)
            for path in _field_paths(name, first_cell):
                if not _BOOKKEEPING.intersection(name_words(path)):
                    names.append(path)
        table = table.with_nested(names)
        return cls([Column(name, table.column(name, "text")) for name in names])

    def named(self, names: Sequence[str]) -> list[Column]:
        """Return the columns whose normalised name is in `names`, in the order of `names`."""
        return [col for name in names for col in self.all if col.key == name_key(name)]

    def without(self, *columns: Column) -> "Columns":
        """Return a new `Columns` that lacks the given columns."""
        return Columns([col for col in self.all if all(col is not other for other in columns)])


def count_words(text: str) -> float:
    """Count a text's words. In scripts without spaces, two characters count as one word."""
    return len(text.split()) + sum(char >= "\u2e80" for char in text[:100]) / 2


def lacks_header(table: Table, known: Sequence[str]) -> bool:
    """Return whether a file's first row looks like data rather than column names.

    It does if one of its cells recurs in the same column, or is a sentence like the cells below.

    Args:
        table: The file, read with its first row as the header.
        known: Usual column names. If the row has one that does not recur as a value, it is a
            header.
    """
    columns = Columns.of(table)
    repeating = [c for c in columns.all if label_key(c.name) in map(label_key, c.values)]
    if columns.without(*repeating).named(known):
        return False
    return bool(repeating) or any(
        count_words(col.name) >= max(4, min(map(count_words, col.values)))
        and (not col.name.endswith("?") or any(text.endswith("?") for text in col.values))
        for col in columns.all
        if col.is_prose
    )


def _field_paths(name: str, cell: Any) -> Iterator[str]:
    """Yield a column's name, then the dotted path of each nested field in a sample `cell`.

    Only known wrapper columns, such as `data`, and annotation columns are expanded.
    """
    yield name
    is_annotation = name.split(".")[0] in _ANNOTATIONS
    if isinstance(cell, dict) and (is_annotation or name in _WRAPPERS):
        for key, item in cell.items():
            yield from _field_paths(f"{name}.{key}", item)
    elif is_annotation and isinstance(cell, list) and cell and isinstance(cell[0], dict):
        yield from _field_paths(f"{name}.0", cell[0])


def _as_text(cell: Any) -> str:
    """Return a cell as text, or "" if it holds a mapping or several values."""
    try:
        return parse_label(cell) if isinstance(cell, list) else cell_text(cell)
    except CellError:
        return ""
