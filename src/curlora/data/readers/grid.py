"""Build a table from the rows of a CSV file or a worksheet, and find its header."""

from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from curlora.config import DataSource
from curlora.data.cells import normalize_text
from curlora.data.readers.files import refuse_large_table
from curlora.data.tables import Table, name_key
from curlora.errors import InputError
from curlora.names import shorten

Record = tuple[int, list[str]]  # the number of a row's first line, and its cells

SAMPLE_ROWS = 200
_BATCH_CELLS = 300_000


def _count_filled(cells: Sequence[str]) -> int:
    """Return the number of cells that are not blank."""
    return sum(1 for cell in cells if cell.strip())


def count_wanted(cells: Sequence[str], wanted: Collection[str]) -> int:
    """Return how many of the `wanted` column names are among `cells`."""
    return len({name_key(cell) for cell in cells if len(cell) < 200} & set(map(name_key, wanted)))


def find_header(rows: Sequence[list[str]], wanted: Collection[str]) -> int:
    """Return the index of the likeliest header: the first row with the most `wanted` names.

    Among equals, a row with at least the usual number of non-blank cells is preferred.
    """
    counts = Counter(map(_count_filled, rows))
    usual = max(counts, key=lambda count: (counts[count], count))

    def rank(position: int) -> tuple[int, bool]:
        cells = rows[position]
        has_unnamed_index = not cells[0].strip() and _count_filled(cells) > 1  # as pandas writes it
        return count_wanted(cells, wanted), _count_filled(cells) + has_unnamed_index >= usual

    return max(range(len(rows)), key=rank)


def grid_table(
    origin: str,
    records: Iterable[Record],
    source: DataSource,
    wanted: Collection[str],
    unit: str = "line",
) -> Table:
    """Build a table from rows of text cells, finding the header and skipping blank rows.

    Args:
        origin: The file or sheet, as messages name it.
        records: Each row's line number and cells.
        source: May give the `header` line, or the `columns` of a file without a header.
        wanted: The columns that will be used, which help to find the header.
        unit: The word for a line in messages: "row" for a workbook.
    """
    blanks: list[Record] = []

    def filled() -> Iterator[Record]:
        for record in records:
            if record[0] >= (source.header or 0):
                if any(map(str.strip, record[1])):
                    yield record
                else:
                    blanks.append(record)

    rows = filled()
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{origin}: there are no rows. Give a file that has some.")
    notices = []
    hint = ""
    line = 0  # the header's line number, if there is a header
    if source.columns:
        header = source.columns
    else:
        position = 0 if source.header else find_header([row[1] for row in sample], wanted)
        line, header = sample[position]
        hint = (
            f" The names were read from {unit} {line}: set `header` to another {unit}, or "
            "`columns` if there is no header."
        )
        if position:
            notices.append(
                f'{origin}: the header is {unit} {line}. Skipped what is above it, from "'
                f'{shorten(" ".join(sample[0][1]).strip())}".'
            )
        sample = sample[position + 1 :]
    refuse_large_table(origin, columns=len(header))

    body = _Body(origin, header, [cells for _, cells in sample])
    columns = body.columns(chain(sample, rows))
    if body.repeats:
        listed = ", ".join(map(str, body.repeats[:5])) + (", ..." if len(body.repeats) > 5 else "")
        notices.append(f"{origin}: skipped the header where it is repeated ({unit} {listed}).")
    cells, repeated = _name_columns(header, columns)
    # A line with nothing on it is a row only if there is one column, and more rows follow.
    last = body.lines[-1] if body.lines and len(header) == 1 else 0
    blank_lines = [n for n, cells in blanks if n > line and (cells or n < last)]
    table = Table(origin, cells, body.lines, unit, repeated=repeated, blank_lines=blank_lines)
    return replace(table, notices=tuple(notices), hint=hint)


def _name_columns(header: list[str], columns: list[Any]) -> tuple[dict[str, Any], set[str]]:
    """Return the columns under unique names, and the names that the header repeats."""
    cells: dict[str, Any] = {}
    repeated = set()
    for number, (written, column) in enumerate(zip(header, columns, strict=True), start=1):
        name = normalize_text(written) or f"column {number}"
        if name in cells:
            repeated.add(name)
            name = f"{name} (column {number})"
        cells[name] = column
    return cells, repeated


class _Body:
    """Collects the rows below a header into columns, skipping repeats of the header."""

    def __init__(self, origin: str, header: list[str], sample: list[list[str]]) -> None:
        self._origin = origin
        self._header = header
        self._width = len(header)
        self._usual_width = max(Counter(map(len, sample)).most_common(1), default=(0,))[0]
        self._may_end_empty = any(len(row) == len(header) and not row[-1] for row in sample)
        self.lines = array("q")
        self.repeats: list[int] = []

    def columns(self, records: Iterable[Record]) -> list[Any]:
        """Return the columns: lists for a small table, Arrow arrays for a large one."""
        rows = self._padded_rows(records)
        width = self._width
        # One flat list, since keeping a list for each row keeps the garbage collector busy.
        size = _BATCH_CELLS // width * width
        cells = chain.from_iterable(rows)
        batch = list(islice(cells, size))
        if len(batch) < size:
            return [batch[place::width] for place in range(width)]

        import pyarrow as pa

        chunks: list[list[Any]] = [[] for _ in range(width)]
        while batch:
            refuse_large_table(self._origin, rows=len(self.lines))
            for place, column in enumerate(chunks):
                column.append(pa.array(batch[place::width], pa.large_string()))
            batch = list(islice(cells, size))
        return [pa.chunked_array(column) for column in chunks]

    def _padded_rows(self, records: Iterable[Record]) -> Iterator[list[str]]:
        """Yield each row padded or cut to the header's width, and record its line number.

        A row that repeats the header is skipped, and noted in `repeats`.
        """
        for line, cells in records:
            if len(cells) != self._width:
                self._refuse_shifted(line, cells)
                cells = (cells + [""] * self._width)[: self._width]
            if cells == self._header and self._width > 1:
                self.repeats.append(line)
            else:
                self.lines.append(line)
                yield cells

    def _refuse_shifted(self, line: int, cells: list[str]) -> None:
        """Raise `InputError` if a row has more cells than the header.

        Empty extra cells are allowed as padding, unless an unquoted separator may have pushed an
        empty last column there.
        """
        extra = cells[self._width :]
        may_be_shifted = self._may_end_empty and len(cells) != self._usual_width
        if _count_filled(extra) or (extra and may_be_shifted):
            raise InputError(
                f"{self._origin}, line {line}: has {len(cells)} cells, and there are "
                f"{self._width} columns. Put quotes around a text that holds the separator, or "
                "set `separator`, `header` or `columns`."
            )
