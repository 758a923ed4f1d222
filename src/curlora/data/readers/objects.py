"""Build tables from objects: parsed from JSON or JSON Lines, or given from Python."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from curlora.config import DataSource
from curlora.data.cells import MAX_DEPTH, is_too_deep
from curlora.data.old_reading import is_old_reading, pandas_rows
from curlora.data.readers.arrow import arrow_table, dataset_table, pick_split
from curlora.data.readers.files import File, refuse_large_table
from curlora.data.readers.grid import count_wanted
from curlora.data.tables import Table
from curlora.errors import InputError

_VALUE_START = re.compile(r"[^\s,]")
_DECODER = json.JSONDecoder(object_pairs_hook=lambda pairs: _unique_dict(pairs), strict=False)


class _RepeatedKeyError(ValueError):
    """A JSON object has the same key twice. The message is the key."""


def read_json(file: File, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    """Read a JSON or JSON Lines file into a table.

    The JSON may be a list of rows, or an object that holds them under a key, by id or by column.

    Args:
        file: The open file.
        source: The options for reading the file, which may name the `split`.
        role: If "train", a file with several splits defaults to its training split.
        wanted: The columns that will be used, which also name the values of rows that have no keys.
    """
    origin = str(file)
    if _is_json_lines(file):
        lines = enumerate(file.lines(), start=1)  # streamed, so the file is not held in memory
        rows = (row for n, line in lines for row in _decode_values(origin, line.rstrip(), n))
        table = _read_list(origin, rows, source, wanted)
    else:
        table = _read_document(file, source, role, wanted)
    return replace(table, notices=(*file.decoding.notices, *table.notices))


def python_table(origin: str, data: Any, wanted: Sequence[str]) -> Table:
    """Convert rows that were given from Python into a table.

    Args:
        origin: What messages call the rows.
        data: A `datasets` data set, a data frame, a mapping of columns or an iterable of rows.
        wanted: The columns that will be used, which also name the values of rows that have no keys.
    """
    # Types are recognised by their attributes, so that their libraries need not be imported.
    if hasattr(data, "column_names") and hasattr(data, "features"):
        return dataset_table(origin, data)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return _pandas_to_table(origin, data)
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        import pyarrow as pa

        return arrow_table(origin, pa.table(data))
    if isinstance(data, Mapping):
        return _columns_to_table(origin, data)
    if isinstance(data, set | frozenset | bytes) or not isinstance(data, Iterable):
        raise InputError(f"{origin}: give a list of rows or a data frame, not {type(data)}.")
    return _rows_to_table(origin, ((None, _to_builtin(row)) for row in data), wanted)


def _is_json_lines(file: File) -> bool:
    """Return whether a file's first two non-blank lines each start with { and end with }."""
    with file.open_text() as text:
        lines = list(islice(filter(str.strip, text.read(1 << 20).split("\n")), 2))
    return len(lines) == 2 and all(line.lstrip()[0] + line.rstrip()[-1] == "{}" for line in lines)


def _read_document(file: File, source: DataSource, role: str, wanted: Sequence[str]) -> Table:
    """Read a whole JSON file into a table, from a list, one object, or consecutive values."""
    origin = str(file)
    text = file.read_text().rstrip()
    start = len(text) - len(text.lstrip())
    if text.startswith("[", start):
        if not text.endswith("]"):
            last = text.count("\n") + 1
            raise InputError(f"{origin}, line {last}: the list does not end with ]. Is it cut off?")
        return _read_list(origin, _decode_values(origin, text[:-1], 1, start + 1), source, wanted)
    values = list(_decode_values(origin, text, 1))
    if len(values) == 1 and isinstance(values[0][1], dict) and file.suffix == ".json":
        return _read_object(origin, values[0][1], source, role, wanted)
    return _read_list(origin, iter(values), source, wanted)


def _read_list(
    origin: str, rows: Iterator[tuple[int | None, Any]], source: DataSource, wanted: Sequence[str]
) -> Table:
    """Build a table from (line, row) pairs. Raise if `split` is set, since a list has no splits."""
    if source.split:
        raise InputError(f"{origin}: is one table, so `split` has no effect. Remove it.")
    return _rows_to_table(origin, rows, wanted)


def _read_object(
    origin: str, document: dict[str, Any], source: DataSource, role: str, wanted: Sequence[str]
) -> Table:
    """Read a JSON object that holds the rows under a key, by their ids, or column by column."""
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    tables = [key for key in lists if isinstance(lists[key][0], dict) and key not in wanted]
    if tables:
        key = pick_split(origin, tables, source.split, role)
        table = _rows_to_table(f'{origin}, "{key}"', ((None, row) for row in document[key]), wanted)
        return replace(table, splits=tables)
    rows: list[Any] = [document]
    is_by_id = bool(document) and all(isinstance(value, dict) for value in document.values())
    if _is_pandas_layout(document, is_by_id, wanted):
        if not is_old_reading():
            raise InputError(
                f"{origin}: is in a layout that only pandas reads. Save it with "
                '`to_json(path, orient="records", lines=True)`.'
            )
        rows = pandas_rows(document)
    elif document and len(lists) == len(document) and not source.split:
        return _columns_to_table(origin, document)
    elif is_by_id:
        rows = list(document.values())
    return _read_list(origin, ((None, row) for row in rows), source, wanted)


def _is_pandas_layout(document: dict[str, Any], is_by_id: bool, wanted: Sequence[str]) -> bool:
    """Return whether a JSON object is what pandas writes for `orient` "split" or "columns"."""
    if all(isinstance(document.get(key), list) for key in ("columns", "data")):
        return True
    if not is_by_id:
        return False
    first = next(iter(document.values()))
    return bool(set(wanted) & document.keys()) or all(key.isdecimal() for key in first)


def _decode_values(origin: str, text: str, line: int, start: int = 0) -> Iterator[tuple[int, Any]]:
    """Yield the line number and value of each consecutive JSON value in `text`.

    `line` is the number of the first line of `text`, and `start` is the index to decode from.
    Invalid JSON raises `InputError`.
    """
    counted_until = 0
    while found := _VALUE_START.search(text, start):
        start = found.start()
        line += text.count("\n", counted_until, start)
        counted_until = start
        try:
            value, start = _DECODER.raw_decode(text, start)
            brackets = text.count("[", counted_until, start) + text.count("{", counted_until, start)
            if brackets > MAX_DEPTH and is_too_deep(value):
                raise RecursionError
        except json.JSONDecodeError as error:
            line += text.count("\n", counted_until, error.pos)
            raise InputError(
                f"{origin}, line {line}: this is not valid JSON ({error.msg}, character "
                f"{error.colno}). Look for a comment, a comma too many, or a missing quote."
            ) from None
        except _RepeatedKeyError as key:
            raise InputError(f'{origin}, line {line}: "{key}" is given twice. Keep one.') from None
        except (ValueError, RecursionError):
            raise InputError(
                f"{origin}, line {line}: has too long a number or too deep a nesting (the limit "
                f"is {MAX_DEPTH} levels). Simplify it."
            ) from None
        yield line, value


def _unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict from a JSON object's pairs. Raise `_RepeatedKeyError` if a key occurs twice."""
    row: dict[str, Any] = {}
    for name, value in pairs:
        if name in row:
            raise _RepeatedKeyError(name)
        row[name] = value
    return row


def _rows_to_table(
    origin: str, rows: Iterable[tuple[int | None, Any]], wanted: Sequence[str]
) -> Table:
    """Build a table from (line or None, row) pairs. A row is a mapping, a list or one text."""
    cells: dict[str, list[Any]] = {}
    names = wanted
    lines = []
    count = 0
    for line, row in rows:
        if not count and names is wanted and _is_header(row, wanted):
            names = row
            continue
        count += 1
        if isinstance(row, str | None):
            row = {next(iter(names), "text"): row}
        elif isinstance(row, list) and len(row) == len(names):
            row = dict(zip(names, row, strict=True))
        elif not isinstance(row, Mapping):
            place = f"line {line}" if line else f"row {count}"
            raise InputError(f'{origin}, {place}: is not a row. Write {{"column": value, ...}}.')
        for name in row:
            if name not in cells:
                cells[name] = [None] * (count - 1)
        refuse_large_table(origin, count, len(cells))
        for name, column in cells.items():
            column.append(_to_builtin(row.get(name)))
        if line:
            lines.append(line)
    # If a line holds several rows, its number would not identify one in messages.
    has_lines = len(set(lines)) == count
    return Table(origin, {str(k): v for k, v in cells.items()}, lines if has_lines else None)


def _is_header(row: Any, wanted: Sequence[str]) -> bool:
    """Return whether `row` is a list of strings that has two `wanted` column names, or them all."""
    if not (isinstance(row, list) and row and all(isinstance(cell, str) for cell in row)):
        return False
    return count_wanted(row, wanted) >= min(2, len(wanted))


def _columns_to_table(origin: str, columns: Mapping[Any, Any]) -> Table:
    """Build a table from a mapping of column names to lists, which must be of equal length."""
    cells = {str(name): _to_builtin(column) for name, column in columns.items()}
    lengths = {len(column) if isinstance(column, list) else -1 for column in cells.values()}
    if len(lengths) > 1 or -1 in lengths:
        raise InputError(f"{origin}: each column should be a list, and all of one length.")
    return Table(origin, {name: list(map(_to_builtin, column)) for name, column in cells.items()})


def _pandas_to_table(origin: str, frame: Any) -> Table:
    """Convert a pandas data frame to a table, with None for its missing values."""
    names = [str(name) for name in frame.columns]
    values = frame.astype(object).where(frame.notna(), None)
    cells = {name: list(map(_to_builtin, values.iloc[:, i])) for i, name in enumerate(names)}
    return Table(origin, cells, repeated={name for name in names if names.count(name) > 1})


def _to_builtin(value: Any, depth: int = 0) -> Any:
    """Convert the NumPy arrays and scalars in a data frame's cell to Python lists and values."""
    if isinstance(value, str):
        return value
    if depth > MAX_DEPTH:
        raise InputError(f"A row is nested more than {MAX_DEPTH} levels deep. Simplify it.")
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_builtin(item, depth + 1) for key, item in value.items()}
    is_list = isinstance(value, list | tuple)
    return [_to_builtin(item, depth + 1) for item in value] if is_list else value
