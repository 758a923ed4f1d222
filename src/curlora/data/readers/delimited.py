"""CSV, TSV and their relatives. A quote never merges rows without a word."""

import csv
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, dropwhile, islice
from typing import Any

from curlora.config import Source
from curlora.data.cells import name_key, shortened, tidy
from curlora.data.readers import files
from curlora.data.readers.base import Table
from curlora.data.readers.files import File, refuse_large_table
from curlora.errors import InputError

Record = tuple[int, list[str]]
"""A row's first line, and its cells."""
SAMPLE_ROWS = 200
_BATCH_CELLS = 300_000

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_AS_TEXT = "If quotes are ordinary text in this file, set `quotes: false`"


@dataclass
class _LongRows:
    """The rows that run over several lines."""

    starts: list[int] = field(default_factory=list)
    suspects: list[tuple[int, list[str], list[str]]] = field(default_factory=list)
    """Those with a separator on every line: the first line's number, the cells and the lines."""


class _QuoteError(InputError):
    """The quotes cannot be enclosing cells."""


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quotes: bool = True
    spaced: bool = False
    """Whether the file puts a space after its separators."""

    def parse(self, lines: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )


def read_delimited(file: File, source: Source, wanted: Collection[str]) -> Table:
    previous_limit = csv.field_size_limit(files.MAX_CELL_CHARACTERS)
    try:
        dialect, skipped = _detect(file, source, wanted)
        # Many tools write tabs and never quote. Then every line has as many as the header.
        may_be_plain = dialect.separator == "\t" and source.quotes is None
        try:
            table = _read(file, source, wanted, dialect, skipped)
            if not (may_be_plain and _quotes_look_typed(file) and _has_even_tabs(file, skipped)):
                return table
        except _QuoteError as problem:
            if not (may_be_plain and _has_even_tabs(file, skipped)):
                raise InputError(str(problem)) from None
        table = _read(file, source, wanted, replace(dialect, quotes=False), skipped)
        notice = f"{file}: its quotes do not enclose cells, so they were read as ordinary text."
        return replace(table, notices=(*table.notices, notice))
    finally:
        csv.field_size_limit(previous_limit)


def _detect(file: File, source: Source, wanted: Collection[str]) -> tuple[_Dialect, int]:
    """The dialect, and how many lines come before the table."""
    skipped = (source.header or 1) - 1
    lines = [line[:20_000] for line in islice(file.lines(), skipped, skipped + SAMPLE_ROWS)]
    separators = sorted(_SEPARATORS, key=lambda it: it != "\t" or file.suffix == ".csv")
    if lines and (hinted := _EXCEL_HINT.fullmatch(lines[0])):
        separators, skipped, lines = [hinted[1]], skipped + 1, lines[1:]

    def rows(dialect: _Dialect) -> list[list[str]]:
        return [cells for cells in dialect.parse(lines) if "".join(cells).strip()] or [[""]]

    def fit(separator: str) -> tuple[int, int]:
        readings = [rows(_Dialect(separator, quotes)) for quotes in (True, False)]
        widths = [Counter(len(cells) for cells in reading if cells[1:]) for reading in readings]
        if source.columns:
            return 0, max(count[len(source.columns)] for count in widths)
        header = readings[0][header_position(readings[0], wanted)]
        return matches(header, wanted), max(count[len(header)] for count in widths)

    separator = source.separator or max(separators, key=fit)
    dialect = _Dialect(separator, source.quotes is not False)
    sample = rows(dialect)
    position = 0 if source.header or source.columns else header_position(sample, wanted)
    if len(source.columns or sample[position]) == 1 and not source.separator:
        return replace(dialect, separator=_NO_SEPARATOR), skipped
    spaced = ["".join(cells[1:2]).startswith(" ") for cells in sample[position:]]
    return replace(dialect, spaced=spaced[0] and any(spaced[1:])), skipped


def _read(
    file: File, source: Source, wanted: Collection[str], dialect: _Dialect, skipped: int
) -> Table:
    long_rows = _LongRows()
    table = grid_table(str(file), _records(file, dialect, skipped, long_rows), source, wanted)
    notices = [*file.decoding.notices, *table.notices]
    if source.quotes is None and long_rows.starts:
        _refuse_merged_rows(table, dialect.separator, long_rows)
        notices.append(
            f"{file}, line {long_rows.starts[0]}: a quoted cell runs over several lines (rows that "
            f"have one: {len(long_rows.starts):,}). If that is right, `quotes: true` hides this."
        )
    return replace(table, notices=tuple(notices))


def _records(file: File, dialect: _Dialect, skipped: int, long_rows: _LongRows) -> Iterator[Record]:
    pending: list[str] = []

    def remembered() -> Iterator[str]:
        for text in islice(file.lines(), skipped, None):
            pending.append(text)
            yield text

    line, separator = skipped + 1, dialect.separator
    try:
        for cells in dialect.parse(remembered(), strict=True):
            if len(pending) > 1:
                long_rows.starts.append(line)
                if all(separator in text for text in pending if text.strip()):
                    long_rows.suspects.append((line, cells, pending[:]))
            yield line, cells
            line += len(pending)
            pending.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise files.cell_too_long(f"{file}, line {line}") from None
        last = line + len(pending) - 1
        is_open = "end of data" in str(error)
        fault = "is never closed" if is_open else f"goes on after its closing quote on line {last}"
        raise _QuoteError(
            f'{file}, line {line}: a quoted cell {fault}. Write a quote inside quotes as "". '
            f"{_AS_TEXT}."
        ) from None


def _refuse_merged_rows(table: Table, separator: str, long_rows: _LongRows) -> None:
    """Two stray quotes are valid CSV. They show in that each enclosed line is a whole row."""
    width = len(table.columns)
    known = [set(_first_cells(column)) - {""} for column in table.cells.values()]
    for line, cells, texts in long_rows.suspects:
        hidden = [text.rstrip("\n").split(separator) for text in texts if text.strip()]
        if len(hidden) < 2 or any(len(row) < width for row in hidden):
            continue
        merged = next(place for place, cell in enumerate(cells) if "\n" in cell)
        swallowed = [(n, row[n - width]) for row in hidden[:-1] for n in range(merged + 1, width)]
        swallowed += [(n, row[n]) for row in hidden[1:] for n in range(min(merged, width))]
        # Prose has commas on every line too, but not a label or id after them.
        is_even = separator == "\t" and all(len(row) == width for row in hidden)
        if is_even or any(cell in known[place] for place, cell in swallowed):
            raise InputError(
                f"{table.origin}, line {line}: a quote joins lines {line} to "
                f"{line + len(texts) - 1} into one row, though each looks like a row of its own. "
                f"{_AS_TEXT}; if this is one row, set `quotes: true`."
            )


def _first_cells(column: list[str]) -> list[str]:
    start = column[:10_000]
    return start if isinstance(start, list) else start.to_pylist()


def _quotes_look_typed(file: File) -> bool:
    """A cell starts with a quote, and another has one that a quoting writer would have escaped."""
    cells = (cell for line in file.lines() if '"' in line for cell in line.split("\t"))
    return len({cell.startswith('"') for cell in cells if '"' in cell}) == 2


def _has_even_tabs(file: File, skipped: int) -> bool:
    tabs = (line.count("\t") for line in islice(file.lines(), skipped, None) if line.strip())
    return len(set(dropwhile(lambda count: not count, tabs))) == 1  # a title has no tabs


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
