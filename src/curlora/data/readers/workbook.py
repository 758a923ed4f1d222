"""Read Excel and OpenDocument workbooks."""

import io
import re
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from curlora.config import DataSource
from curlora.data.readers import files
from curlora.data.readers.files import File
from curlora.data.readers.grid import SAMPLE_ROWS, Record, count_wanted, grid_table
from curlora.data.tables import Table
from curlora.errors import InputError, suggest
from curlora.names import format_names

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,3})(\d{1,7})"[^>/]*>')


def read_workbook(file: File, source: DataSource, wanted: Collection[str]) -> Table:
    """Read one sheet of an Excel or OpenDocument workbook into a table.

    Args:
        file: The open workbook.
        source: The options for reading the file, which may name the `sheet`.
        wanted: The columns that will be used. By default, the sheet with most of them is read.
    """
    sheets = _load_sheets(file, source.sheet)
    name = source.sheet or _pick_sheet(file, sheets, wanted)
    origin = f'{file}, sheet "{name}"' if len(sheets) > 1 else str(file)
    table = grid_table(origin, _records(origin, sheets[name]), source, wanted, unit="row")
    if len(sheets) == 1:
        return table
    notice = f'{file}: read the sheet "{name}", the only one with the columns.'
    return replace(table, notices=(notice, *table.notices))


def _load_sheets(file: File, only: str | None = None) -> dict[str, Any]:
    """Return the non-empty worksheets by name, or just the one called `only`."""
    content = io.BytesIO(file.read_bytes())
    try:
        if zipfile.is_zipfile(content):
            _refuse_large_workbook(file, zipfile.ZipFile(content))
        content.seek(0)
        book = CalamineWorkbook.from_filelike(content)
        names = [meta.name for meta in book.sheets_metadata if meta.typ == SheetTypeEnum.WorkSheet]
        if only and only not in names:
            raise InputError(f'{file}: there is no sheet "{only}". {suggest(only, names)}')
        sheets = {name: book.get_sheet_by_name(name) for name in ([only] if only else names)}
    except (CalamineError, zipfile.BadZipFile, NotImplementedError, RuntimeError) as error:
        raise InputError(
            f"{file}: cannot be read as a workbook ({error}). Save it as xlsx with no password, "
            "or unpack it if it is an archive."
        ) from None
    sheets = {name: sheet for name, sheet in sheets.items() if sheet.height}
    if not sheets:
        raise InputError(f"{file}: there are no rows. Give a file that has some.")
    return sheets


def _refuse_large_workbook(file: File, archive: zipfile.ZipFile) -> None:
    """Raise `InputError` if a workbook's unpacked size or a sheet's extent exceeds the limits.

    This runs before loading: a sheet loads as a full rectangle, so one far cell costs gigabytes.
    """
    files.refuse_large_file(file, sum(member.file_size for member in archive.infolist()))
    for name in archive.namelist():
        if name.startswith("xl/worksheets/") and name.endswith(".xml"):
            column, row = b"A", 1
            tail = b""  # the end of the previous chunk, since a cell's tag may span two chunks
            with archive.open(name) as stream:
                while chunk := stream.read(1 << 20):
                    cells = _FILLED_CELL.findall(tail + chunk)
                    column = max({column, *(letters for letters, _ in cells)}, key=_column_number)
                    if cells:
                        _, last_row = cells[-1]
                        row = max(row, int(last_row))
                    tail = chunk[-200:]
            if row * _column_number(column) > files.MAX_SHEET_CELLS:
                raise InputError(
                    f"{file}: a sheet reaches to column {column.decode()} and row {row:,}, and the "
                    f"limit is {files.MAX_SHEET_CELLS:,} cells. Clear the cells outside the table."
                )


def _column_number(letters: bytes) -> int:
    """Convert a spreadsheet column's letters to its number: 1 for A, and 27 for AA."""
    return sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))


def _pick_sheet(file: File, sheets: dict[str, Any], wanted: Collection[str]) -> str:
    """Return the name of the sheet with the most `wanted` columns. Raise `InputError` on a tie."""

    def best_match(sheet: Any) -> int:
        rows = islice(_records(str(file), sheet), SAMPLE_ROWS)
        return max(count_wanted(cells, wanted) for _, cells in rows)

    matches = {name: best_match(sheet) for name, sheet in sheets.items()}
    best = [name for name in matches if matches[name] == max(matches.values())]
    if len(best) > 1:
        raise InputError(f"{file}: has the sheets {format_names(best)}. Name one with `sheet`.")
    return best[0]


def _records(origin: str, sheet: Any) -> Iterator[Record]:
    """Yield each row of a sheet as its row number and its cells' texts."""
    for number, row in enumerate(sheet.to_python(), start=sheet.start[0] + 1):
        cells = [_display_text(cell) for cell in row]
        if max(map(len, cells)) > files.MAX_CELL_CHARACTERS:
            raise files.cell_too_long(f"{origin}, row {number}")
        yield number, cells


def _display_text(cell: Any) -> str:
    """Return a cell's value as a spreadsheet shows it, such as "TRUE", or "3" for 3.0."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell).replace("\r\n", "\n")
