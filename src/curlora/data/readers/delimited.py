"""Read rows of text cells (CSV, TSV and the like), detecting the separator, quotes and header."""

import csv
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, dropwhile, islice
from typing import Any

from curlora.config import DataSource
from curlora.data.cells import normalize_text
from curlora.data.readers import files
from curlora.data.readers.files import File, refuse_large_table
from curlora.data.tables import Table, name_key
from curlora.errors import InputError
from curlora.names import shorten

Record = tuple[int, list[str]]  # the number of a row's first line, and its cells

SAMPLE_ROWS = 200
_BATCH_CELLS = 300_000
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_QUOTES_REMEDY = "If quotes are ordinary text in this file, set `quotes: false`"


@dataclass
class _MultilineRows:
    """A record of the rows that span several lines, so that a quote never merges rows silently."""

    starts: list[int] = field(default_factory=list)
    # Rows with a separator on every line: the first line's number, the cells and the lines.
    suspects: list[tuple[int, list[str], list[str]]] = field(default_factory=list)


class _QuoteError(InputError):
    """The file cannot be parsed with quotes as cell delimiters."""


@dataclass(frozen=True)
class _Dialect:
    """How a file separates and quotes its cells."""

    separator: str
    quotes: bool = True
    spaced: bool = False  # whether a space follows each separator

    def parse(self, lines: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        """Return a CSV reader that splits `lines` into rows of cells in this dialect."""
        return csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )


def read_delimited(file: File, source: DataSource, wanted: Collection[str]) -> Table:
    """Read a CSV, TSV or similar file into a table, detecting its separator, quoting and header.

    A TSV whose quotes do not enclose cells is read with the quotes as ordinary text.

    Args:
        file: The open file.
        source: The options for reading the file. What they leave unset is detected.
        wanted: The columns that will be used, which help to find the separator and the header.
    """
    previous_limit = csv.field_size_limit(files.MAX_CELL_CHARACTERS)
    try:
        dialect, skipped = _detect_dialect(file, source, wanted)
        # Many tools write tabs and never quote. Then every line has as many as the header.
        may_be_unquoted = dialect.separator == "\t" and source.quotes is None
        try:
            table = _read_with_dialect(file, source, wanted, dialect, skipped)
            if not (may_be_unquoted and _has_bare_quotes(file) and _has_even_tabs(file, skipped)):
                return table
        except _QuoteError as problem:
            if not (may_be_unquoted and _has_even_tabs(file, skipped)):
                raise InputError(str(problem)) from None
        table = _read_with_dialect(file, source, wanted, replace(dialect, quotes=False), skipped)
        notice = f"{file}: its quotes do not enclose cells, so they were read as ordinary text."
        return replace(table, notices=(*table.notices, notice))
    finally:
        csv.field_size_limit(previous_limit)


def _detect_dialect(
    file: File, source: DataSource, wanted: Collection[str]
) -> tuple[_Dialect, int]:
    """Detect a file's separator and spacing. Return the dialect, and how many lines to skip.

    The separator that gives the most `wanted` column names wins, and then the one that gives the
    most rows as wide as the header.
    """
    skipped = (source.header or 1) - 1
    lines = [line[:20_000] for line in islice(file.lines(), skipped, skipped + SAMPLE_ROWS)]
    separators = list(_SEPARATORS)
    if file.suffix != ".csv":  # a tie goes to the first separator, so put the tab first
        separators.sort(key=lambda char: char != "\t")
    excel_hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None
    if excel_hint:
        separators = [excel_hint[1]]
        skipped += 1
        lines = lines[1:]

    def rows(dialect: _Dialect) -> list[list[str]]:
        return [cells for cells in dialect.parse(lines) if "".join(cells).strip()] or [[""]]

    def score(separator: str) -> tuple[int, int]:
        readings = [rows(_Dialect(separator, quotes)) for quotes in (True, False)]
        widths = [
            Counter(len(cells) for cells in reading if len(cells) > 1) for reading in readings
        ]
        if source.columns:
            return 0, max(count[len(source.columns)] for count in widths)
        header = readings[0][_find_header(readings[0], wanted)]
        return count_wanted(header, wanted), max(count[len(header)] for count in widths)

    separator = source.separator or max(separators, key=score)
    dialect = _Dialect(separator, source.quotes is not False)
    sample = rows(dialect)
    position = 0 if source.header or source.columns else _find_header(sample, wanted)
    if len(source.columns or sample[position]) == 1 and not source.separator:
        return replace(dialect, separator=_NO_SEPARATOR), skipped
    spaced = ["".join(cells[1:2]).startswith(" ") for cells in sample[position:]]
    return replace(dialect, spaced=spaced[0] and any(spaced[1:])), skipped


def _read_with_dialect(
    file: File, source: DataSource, wanted: Collection[str], dialect: _Dialect, skipped: int
) -> Table:
    """Read a file into a table with a given dialect, after the first `skipped` lines.

    Unless the source sets `quotes`, rows that span several lines are checked and get a notice.
    """
    multiline = _MultilineRows()
    table = grid_table(str(file), _parse_records(file, dialect, skipped, multiline), source, wanted)
    notices = [*file.decoding.notices, *table.notices]
    if source.quotes is None and multiline.starts:
        _refuse_merged_rows(table, dialect.separator, multiline)
        notices.append(
            f"{file}, line {multiline.starts[0]}: a quoted cell runs over several lines (rows that "
            f"have one: {len(multiline.starts):,}). If that is right, `quotes: true` hides this."
        )
    return replace(table, notices=tuple(notices))


def _parse_records(
    file: File, dialect: _Dialect, skipped: int, multiline: _MultilineRows
) -> Iterator[Record]:
    """Yield the file's rows, and note those that span several lines in `multiline`."""
    pending: list[str] = []

    def recorded_lines() -> Iterator[str]:
        for text in islice(file.lines(), skipped, None):
            pending.append(text)
            yield text

    line = skipped + 1
    separator = dialect.separator
    try:
        for cells in dialect.parse(recorded_lines(), strict=True):
            if len(pending) > 1:
                multiline.starts.append(line)
                if all(separator in text for text in pending if text.strip()):
                    multiline.suspects.append((line, cells, pending[:]))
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
            f"{_QUOTES_REMEDY}."
        ) from None


def _refuse_merged_rows(table: Table, separator: str, multiline: _MultilineRows) -> None:
    """Raise if two stray quotes, though valid CSV, enclose lines that each look like a row."""
    width = len(table.columns)
    column_samples = (column[:10_000] for column in table.cells.values())
    known_values = [
        set(sample if isinstance(sample, list) else sample.to_pylist()) - {""}
        for sample in column_samples
    ]
    for line, cells, texts in multiline.suspects:
        enclosed = [text.rstrip("\n").split(separator) for text in texts if text.strip()]
        if len(enclosed) < 2 or any(len(row) < width for row in enclosed):
            continue
        merged = next(place for place, cell in enumerate(cells) if "\n" in cell)
        # The (column, text) of each cell that the quote hid, if the lines are really rows.
        swallowed = [(n, row[n - width]) for row in enclosed[:-1] for n in range(merged + 1, width)]
        swallowed += [(n, row[n]) for row in enclosed[1:] for n in range(min(merged, width))]
        # Prose has commas on every line too, but not a label or id after them.
        is_even = separator == "\t" and all(len(row) == width for row in enclosed)
        if is_even or any(cell in known_values[place] for place, cell in swallowed):
            raise InputError(
                f"{table.origin}, line {line}: a quote joins lines {line} to "
                f"{line + len(texts) - 1} into one row, though each looks like a row of its own. "
                f"{_QUOTES_REMEDY}; if this is one row, set `quotes: true`."
            )


def _has_bare_quotes(file: File) -> bool:
    """Return whether some TSV cells start with a quote, while others have a quote only later on.

    A writer that quotes its cells would have enclosed the latter too.
    """
    cells = (cell for line in file.lines() if '"' in line for cell in line.split("\t"))
    return len({cell.startswith('"') for cell in cells if '"' in cell}) == 2


def _has_even_tabs(file: File, skipped: int) -> bool:
    """Return whether all non-blank lines have the same number of tabs, and at least one.

    The first `skipped` lines, and any title lines without tabs after them, are ignored.
    """
    tabs = (line.count("\t") for line in islice(file.lines(), skipped, None) if line.strip())
    return len(set(dropwhile(lambda count: not count, tabs))) == 1  # a title has no tabs


def _count_filled(cells: Sequence[str]) -> int:
    """Return the number of cells that are not blank."""
    return sum(1 for cell in cells if cell.strip())


def count_wanted(cells: Sequence[str], wanted: Collection[str]) -> int:
    """Return how many of the `wanted` column names are among `cells`."""
    return len({name_key(cell) for cell in cells if len(cell) < 200} & set(map(name_key, wanted)))


def _find_header(rows: Sequence[list[str]], wanted: Collection[str]) -> int:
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
        position = 0 if source.header else _find_header([row[1] for row in sample], wanted)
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
