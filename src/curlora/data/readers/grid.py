"""From the cells of a text file or a sheet to named columns."""

from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from curlora.data.cells import name_key, shortened, tidy
from curlora.data.limits import refuse_large_table
from curlora.data.readers.base import Table
from curlora.errors import InputError
from curlora.experiment import Source

Record = tuple[int, list[str]]
"""A row's first line, and its cells."""

SAMPLE_ROWS = 200
_BATCH_CELLS = 300_000


def filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def matches(cells: Sequence[str], wanted: Collection[str]) -> int:
    return len({name_key(cell) for cell in cells if len(cell) < 200} & set(map(name_key, wanted)))


def header_position(rows: Sequence[list[str]], wanted: Collection[str]) -> int:
    """The first row with most of the wanted names, or else the first as full as a usual row."""
    counts = Counter(map(filled, rows))
    usual = max(counts, key=lambda count: (counts[count], count))

    def rank(position: int) -> tuple[int, bool]:
        cells = rows[position]
        has_unnamed_index = not cells[0].strip() and filled(cells) > 1  # as pandas writes it
        return matches(cells, wanted), filled(cells) + has_unnamed_index >= usual

    return max(range(len(rows)), key=rank)


def grid_table(
    origin: str,
    records: Iterable[Record],
    source: Source,
    wanted: Collection[str],
    unit: str = "line",
) -> Table:
    first_line = source.header or 0
    rows = (row for row in records if row[0] >= first_line and any(map(str.strip, row[1])))
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{origin}: there are no rows. Give a file that has some.")
    notices, hint = [], ""
    if source.columns:
        header = source.columns
    else:
        position = 0 if source.header else header_position([row[1] for row in sample], wanted)
        line, header = sample[position]
        hint = (
            f" The names were read from {unit} {line}: set `header` to another {unit}, or "
            "`columns` if there is no header."
        )
        if position:
            notices.append(
                f'{origin}: the header is {unit} {line}. Skipped what is above it, from "'
                f'{shortened(" ".join(sample[0][1]).strip())}".'
            )
        sample = sample[position + 1 :]
    refuse_large_table(origin, columns=len(header))

    body = _Body(origin, header, [cells for _, cells in sample])
    columns = body.columns(chain(sample, rows))
    if body.repeats:
        listed = ", ".join(map(str, body.repeats[:5])) + (", ..." if body.repeats[5:] else "")
        notices.append(f"{origin}: skipped the header where it is repeated ({unit} {listed}).")
    cells, repeated = _named(header, columns)
    return Table(
        origin, cells, body.lines, unit, repeated=repeated, notices=tuple(notices), hint=hint
    )


def _named(header: list[str], columns: list[Any]) -> tuple[dict[str, Any], set[str]]:
    cells: dict[str, Any] = {}
    repeated = set()
    for number, (written, column) in enumerate(zip(header, columns, strict=True), start=1):
        name = tidy(written) or f"column {number}"
        if name in cells:
            repeated.add(name)
            name = f"{name} (column {number})"
        cells[name] = column
    return cells, repeated


class _Body:
    """The rows below a header."""

    def __init__(self, origin: str, header: list[str], sample: list[list[str]]) -> None:
        self._origin, self._header, self._width = origin, header, len(header)
        self._usual_width = max(Counter(map(len, sample)).most_common(1), default=(0,))[0]
        self._may_end_empty = any(len(row) == len(header) and not row[-1] for row in sample)
        self.lines = array("q")
        self.repeats: list[int] = []

    def columns(self, records: Iterable[Record]) -> list[Any]:
        """Lists for a small table; Arrow arrays for a large one."""
        rows, width = self._even_rows(records), self._width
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

    def _even_rows(self, records: Iterable[Record]) -> Iterator[list[str]]:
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
        """Empty cells past the last column are padding, unless one may have been pushed there."""
        extra = cells[self._width :]
        if filled(extra) or (extra and self._may_end_empty and len(cells) != self._usual_width):
            raise InputError(
                f"{self._origin}, line {line}: has {len(cells)} cells, and there are "
                f"{self._width} columns. Put quotes around a text that holds the separator, or "
                "set `separator`, `header` or `columns`."
            )
