"""Excel and OpenDocument workbooks."""

import io
import re
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum

from curlora.config import Source
from curlora.data.cells import listed
from curlora.data.readers import files
from curlora.data.readers.base import Table
from curlora.data.readers.delimited import SAMPLE_ROWS, Record, grid_table, matches
from curlora.data.readers.files import File
from curlora.errors import InputError, suggest

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,3})(\d{1,7})"[^>/]*>')


def read_workbook(file: File, source: Source, wanted: Collection[str]) -> Table:
    sheets = filled_sheets(file, source.sheet)
    name = source.sheet or _the_sheet(file, sheets, wanted)
    origin = f'{file}, sheet "{name}"' if len(sheets) > 1 else str(file)
    table = grid_table(origin, _records(origin, sheets[name]), source, wanted, unit="row")
    if len(sheets) == 1:
        return table
    notice = f'{file}: read the sheet "{name}", the only one with the columns.'
    return replace(table, notices=(notice, *table.notices))


def filled_sheets(file: File, only: str | None = None) -> dict[str, Any]:
    content = io.BytesIO(file.read_bytes())
    try:
        if zipfile.is_zipfile(content):
            _refuse_large_workbook(file, zipfile.ZipFile(content))
        content.seek(0)
        book = CalamineWorkbook.from_filelike(content)
        names = [it.name for it in book.sheets_metadata if it.typ == SheetTypeEnum.WorkSheet]
        if only and only not in names:
            raise InputError(f'{file}: there is no sheet "{only}". {suggest(only, names)}')
        sheets = {name: book.get_sheet_by_name(name) for name in ([only] if only else names)}
    except (CalamineError, zipfile.BadZipFile, NotImplementedError, RuntimeError) as error:
        raise InputError(
            f"{file}: cannot be read as a workbook ({error}). Save it as xlsx with no password, "
            "or unpack it if it is an archive."
        ) from None
    if not (sheets := {name: sheet for name, sheet in sheets.items() if sheet.height}):
        raise InputError(f"{file}: there are no rows. Give a file that has some.")
    return sheets


def _refuse_large_workbook(file: File, archive: zipfile.ZipFile) -> None:
    """A sheet is loaded as a full rectangle, so one cell in a far corner costs gigabytes."""
    files.refuse_large_file(file, sum(member.file_size for member in archive.infolist()))
    for name in archive.namelist():
        if name.startswith("xl/worksheets/") and name.endswith(".xml"):
            column, row, tail = b"A", 1, b""
            with archive.open(name) as stream:
                while chunk := stream.read(1 << 20):
                    cells = _FILLED_CELL.findall(tail + chunk)
                    column = max({column, *(it for it, _ in cells)}, key=_column_number)
                    row, tail = max([row, *(int(it) for _, it in cells[-1:])]), chunk[-200:]
            if row * _column_number(column) > files.MAX_SHEET_CELLS:
                raise InputError(
                    f"{file}: a sheet reaches to column {column.decode()} and row {row:,}, and the "
                    f"limit is {files.MAX_SHEET_CELLS:,} cells. Clear the cells outside the table."
                )


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters)))


def _the_sheet(file: File, sheets: dict[str, Any], wanted: Collection[str]) -> str:
    def fit(sheet: Any) -> int:
        rows = islice(_records(str(file), sheet), SAMPLE_ROWS)
        return max(matches(cells, wanted) for _, cells in rows)

    fits = {name: fit(sheet) for name, sheet in sheets.items()}
    best = [name for name in fits if fits[name] == max(fits.values())]
    if len(best) > 1:
        raise InputError(f"{file}: has the sheets {listed(best)}. Name one with `sheet`.")
    return best[0]


def _records(origin: str, sheet: Any) -> Iterator[Record]:
    for number, row in enumerate(sheet.to_python(), start=sheet.start[0] + 1):
        cells = [_as_shown(cell) for cell in row]
        if max(map(len, cells)) > files.MAX_CELL_CHARACTERS:
            raise files.cell_too_long(f"{origin}, row {number}")
        yield number, cells


def _as_shown(cell: Any) -> str:
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return str(cell).replace("\r\n", "\n")
