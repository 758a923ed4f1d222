"""Rows as Python objects: lists, data frames, and what JSON parses to."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from curlora.data.limits import refuse_large_table
from curlora.data.readers.arrow import arrow_table, dataset_table
from curlora.data.readers.base import Table
from curlora.data.readers.grid import matches
from curlora.errors import InputError


def given_table(origin: str, data: Any, wanted: Sequence[str]) -> Table:
    """Frames are known by what they can do, so that none of their libraries is imported."""
    if hasattr(data, "column_names") and hasattr(data, "features"):
        return dataset_table(origin, data)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return _pandas_table(origin, data)
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        import pyarrow as pa

        return arrow_table(origin, pa.table(data))
    if isinstance(data, Mapping):
        return columns_table(origin, data)
    if isinstance(data, set | frozenset | bytes) or not isinstance(data, Iterable):
        raise InputError(f"{origin}: give a list of rows or a data frame, not {type(data)}.")
    return rows_table(origin, ((None, _plain(row)) for row in data), wanted)


def rows_table(origin: str, rows: Iterable[tuple[int | None, Any]], wanted: Sequence[str]) -> Table:
    """From each row's line, if it has one, and its mapping, list of cells or single text."""
    cells: dict[str, list[Any]] = {}
    names, lines, count = wanted, [], 0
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
            column.append(_plain(row.get(name)))
        if line:
            lines.append(line)
    # A line that holds several rows does not say which is meant.
    has_lines = len(set(lines)) == count
    return Table(origin, {str(k): v for k, v in cells.items()}, lines if has_lines else None)


def _is_header(row: Any, wanted: Sequence[str]) -> bool:
    if not (isinstance(row, list) and row and all(isinstance(cell, str) for cell in row)):
        return False
    return matches(row, wanted) >= min(2, len(wanted))


def columns_table(origin: str, columns: Mapping[Any, Any]) -> Table:
    cells = {str(name): _plain(column) for name, column in columns.items()}
    lengths = {len(column) if isinstance(column, list) else -1 for column in cells.values()}
    if len(lengths) > 1 or -1 in lengths:
        raise InputError(f"{origin}: each column should be a list, and all of one length.")
    return Table(origin, {name: list(map(_plain, column)) for name, column in cells.items()})


def _pandas_table(origin: str, frame: Any) -> Table:
    names = [str(name) for name in frame.columns]
    values = frame.astype(object).where(frame.notna(), None)
    cells = {name: list(map(_plain, values.iloc[:, place])) for place, name in enumerate(names)}
    return Table(origin, cells, repeated={name for name in names if names.count(name) > 1})


def _plain(value: Any) -> Any:
    """Without NumPy's arrays and scalars, which data frames leave in their cells."""
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
