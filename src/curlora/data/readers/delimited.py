"""Read rows of text cells (CSV, TSV and the like), detecting the separator and the quotes."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import dropwhile, islice

from curlora.config import DataSource
from curlora.data.readers import files
from curlora.data.readers.files import File
from curlora.data.readers.grid import SAMPLE_ROWS, Record, count_wanted, find_header, grid_table
from curlora.data.tables import Table
from curlora.errors import InputError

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
        header = readings[0][find_header(readings[0], wanted)]
        return count_wanted(header, wanted), max(count[len(header)] for count in widths)

    separator = source.separator or max(separators, key=score)
    dialect = _Dialect(separator, source.quotes is not False)
    sample = rows(dialect)
    position = 0 if source.header or source.columns else find_header(sample, wanted)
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
