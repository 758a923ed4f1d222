"""The `Table` that every reader returns, and how its columns are found by name."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, TypeVar

from curlora.data.cells import CellError, normalize_text, parse_structure
from curlora.errors import InputError, suggest
from curlora.names import format_names

Value = TypeVar("Value")


@dataclass(frozen=True)
class Table:
    """The raw columns of a source, with each row's position for error messages.

    Args:
        origin: The file or data set, as messages name it.
        cells: Each column as a list, or as an Arrow array, which is several times smaller.
        lines: Each row's line number, if the format has lines.
        unit: The word for a line in messages: "row" for a workbook.
        class_names: The names that the data set gives to a column's numbered classes.
        repeated: The column names that occur more than once in the header.
        notices: What was skipped or decided while reading, to show to the user.
        hint: Advice to append to the error for a missing column.
        splits: The names of all the splits in the source, if this is one of them.
        blank_lines: The lines of the blank rows, which are not among the table's.
        locate: Maps a row's index to its position for messages. `where` calls this function if
            the rows were gathered from other tables or files.
    """

    origin: str
    cells: dict[str, Any]
    lines: Sequence[int] | None = None
    unit: str = "line"
    class_names: dict[str, list[str]] = field(default_factory=dict)
    repeated: Collection[str] = ()
    notices: tuple[str, ...] = ()
    hint: str = ""
    splits: Sequence[str] = ()
    blank_lines: Sequence[int] = ()
    locate: Callable[[int], str] | None = None

    def __len__(self) -> int:
        return len(next(iter(self.cells.values()), ()))

    @property
    def columns(self) -> list[str]:
        """The names of the columns, in order."""
        return list(self.cells)

    def read(self, name: str, setting: str, parse: Callable[[Any], Value]) -> list[Value]:
        """Return a column's parsed cells.

        Args:
            name: The column, matched as in `matching`.
            setting: The setting that names the column, for error messages.
            parse: Converts one cell, or raises `CellError`.
        """
        values: list[Value] = []
        try:
            for cell in self.column(name, setting):
                values.append(parse(cell))
        except CellError as problem:
            raise self.error(len(values), name, str(problem)) from None
        return values

    def column(self, name: str, setting: str) -> list[Any]:
        """Return a column's raw cells. `name` and `setting` are as in `find`."""
        return self.values(self.find(name, setting))

    def values(self, exact_name: str) -> list[Any]:
        """Return the raw cells of the column called exactly `exact_name`, as a Python list."""
        cells = self.cells[exact_name]
        return cells if isinstance(cells, list) else list(cells.to_pylist())

    def find(self, name: str, setting: str) -> str:
        """Return the exact name of the column that matches `name`.

        Raises `InputError` if no column matches, or several do.

        Args:
            name: The column, matched as in `matching`.
            setting: The setting that names the column, for error messages.
        """
        found = self.matching(name)
        if not found:
            offer = suggest(name, self.columns)
            if not offer.startswith("Did"):
                offer = f"Its columns are: {format_names(self.columns)}."
            raise InputError(
                f'{self.origin}: there is no column "{name}". {offer} The setting `{setting}` '
                f"names it.{self.hint}"
            )
        if len(found) > 1 or found[0] in self.repeated:
            raise InputError(
                f'{self.origin}: several columns are called "{name}", so `{setting}` is unclear. '
                "Rename all but one."
            )
        return found[0]

    def matching(self, name: str) -> list[str]:
        """Return the names of the columns that match.

        Args:
            name: Matched exactly if possible, and otherwise ignoring case and spacing.
        """
        if name in self.cells:
            return [name]
        return [column for column in self.cells if name_key(column) == name_key(name)]

    def with_nested(self, names: Sequence[str]) -> "Table":
        """Return a copy with a column for each nested field in `names`, such as `a.0.text`."""
        cells = dict(self.cells)
        for name in names:
            parts = [] if self.matching(name) else name.split(".")
            for count in range(1, len(parts)):  # a column's own name may have dots
                parent = ".".join(parts[:count])
                if self.matching(parent):
                    column = self.column(parent, name)
                    cells[name] = [reduce(_get_field, parts[count:], cell) for cell in column]
        return replace(self, cells=cells)

    def select(self, rows: Sequence[int | None]) -> "Table":
        """Return a table of the rows at the indices `rows`. An index of None gives a blank row."""
        columns = ((name, self.values(name)) for name in self.cells)
        cells = {name: [None if n is None else column[n] for n in rows] for name, column in columns}
        return replace(self, cells=cells, locate=lambda row: self.where(rows[row] or 0))

    def with_blank_rows(self) -> "Table":
        """Return a copy with the file's blank rows, which the reader skipped, put back in place."""
        if not self.blank_lines:
            return self
        rows: dict[int, int | None] = {line: row for row, line in enumerate(self.lines or ())}
        lines = sorted([*rows, *self.blank_lines])
        return replace(self.select(list(map(rows.get, lines))), lines=lines, locate=None)

    def where(self, row: int) -> str:
        """Return a row's position for messages, such as "a.csv, line 7".

        Args:
            row: The row's index, from 0.
        """
        if self.locate:
            return self.locate(row)
        place = f"{self.unit} {self.lines[row]}" if self.lines else f"row {row + 1}"
        return f"{self.origin}, {place}"

    def error(self, row: int, column: str, problem: str) -> InputError:
        """Return an `InputError` that names a cell's `row` and `column`, then the `problem`."""
        return InputError(f'{self.where(row)}: the column "{column}" {problem}')


def _get_field(cell: Any, key: str) -> Any:
    """Return the item at `key` in a cell that holds a mapping or a list, or None if absent."""
    cell = parse_structure(cell)
    if isinstance(cell, list) and re.fullmatch(r"-?\d{1,9}", key):
        return cell[int(key)] if -len(cell) <= int(key) < len(cell) else None
    return cell.get(key) if isinstance(cell, dict) else None


def name_key(name: str) -> str:
    """Return a column name normalised for matching, without differences of case or separators.

    "Ticket Text", " ticket text" and "ticket_text" all give the same key.
    """
    return re.sub(r"[ _-]+", " ", normalize_text(name).casefold())


def name_words(name: str) -> list[str]:
    """Split a name such as "answerKey", "Answer key" or "answer_key" into lower-case words."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
