"""JSON Lines, and JSON in the shapes that tables are saved in."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from curlora.config import Source
from curlora.data.readers.arrow import arrow_table, dataset_table
from curlora.data.readers.base import Table, pick_split
from curlora.data.readers.delimited import matches
from curlora.data.readers.files import File, refuse_large_table
from curlora.errors import InputError

_SPACE = re.compile(r"\s*")
_SPACE_OR_COMMA = re.compile(r"[\s,]*")


class _RepeatedKeyError(ValueError):
    pass


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        names = [name for name, _ in pairs]
        raise _RepeatedKeyError(
            next(a for a, b in zip(names, [*row, None], strict=False) if a != b)
        )
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)


def read_json(file: File, source: Source, role: str, wanted: Sequence[str]) -> Table:
    origin = str(file)
    if _has_a_row_on_each_line(file):
        rows = (
            row
            for number, line in enumerate(file.lines(), start=1)
            for row in _values(origin, line.rstrip(), number)
        )
        table = _listed(origin, rows, source, wanted)
    else:
        table = _document(file, source, role, wanted)
    return replace(table, notices=(*file.decoding.notices, *table.notices))


def _has_a_row_on_each_line(file: File) -> bool:
    """Then the file need not be held in memory."""
    with file.open_text() as text:
        lines = list(islice(filter(str.strip, text.read(1 << 20).split("\n")), 2))
    return len(lines) == 2 and all(line.lstrip()[0] + line.rstrip()[-1] == "{}" for line in lines)


def _document(file: File, source: Source, role: str, wanted: Sequence[str]) -> Table:
    origin, text = str(file), file.read_text().rstrip()
    start = _after(_SPACE, text, 0)
    if text.startswith("[", start):
        if not text.endswith("]"):
            last = text.count("\n") + 1
            raise InputError(f"{origin}, line {last}: the list does not end with ]. Is it cut off?")
        return _listed(origin, _values(origin, text[:-1], 1, start + 1), source, wanted)
    values = list(_values(origin, text, 1))
    if len(values) == 1 and isinstance(values[0][1], dict) and file.suffix == ".json":
        return _object(origin, values[0][1], source, role, wanted)
    return _listed(origin, iter(values), source, wanted)


def _listed(
    origin: str, rows: Iterator[tuple[int | None, Any]], source: Source, wanted: Sequence[str]
) -> Table:
    if source.split:
        raise InputError(f"{origin}: is one table, so `split` has no effect. Remove it.")
    return rows_table(origin, rows, wanted)


def _object(
    origin: str, whole: dict[str, Any], source: Source, role: str, wanted: Sequence[str]
) -> Table:
    """One object that holds the rows, in one of pandas' layouts or under a key of its own."""
    lists = {key: it for key, it in whole.items() if isinstance(it, list) and it}
    tables = [key for key, it in lists.items() if isinstance(it[0], dict) and key not in wanted]
    if tables:
        key = pick_split(origin, tables, source.split, role)
        return rows_table(f'{origin}, "{key}"', ((None, row) for row in whole[key]), wanted)
    rows: list[Any] = [whole]
    if lists.keys() >= {"columns", "data"}:
        names = [str(name) for name in whole["columns"]]
        return rows_table(origin, ((None, row) for row in whole["data"]), names)
    if whole and len(lists) == len(whole) and not source.split:
        return columns_table(origin, whole)
    if whole and all(isinstance(it, dict) for it in whole.values()):
        rows = list(whole.values())
        if set(wanted) & whole.keys() or all(key.isdecimal() for key in rows[0]):
            keys = dict.fromkeys(key for column in rows for key in column)
            rows = [{name: column.get(key) for name, column in whole.items()} for key in keys]
    return _listed(origin, ((None, row) for row in rows), source, wanted)


def _values(origin: str, text: str, line: int, start: int = 0) -> Iterator[tuple[int, Any]]:
    """The values that follow each other in `text`, each with its line."""
    counted = 0
    while (start := _after(_SPACE_OR_COMMA, text, start)) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line += text.count("\n", counted, error.pos)
            raise InputError(
                f"{origin}, line {line}: this is not valid JSON ({error.msg}, character "
                f"{error.colno}). Look for a comment, a comma too many, or a missing quote."
            ) from None
        except _RepeatedKeyError as key:
            raise InputError(f'{origin}, line {line}: "{key}" is given twice. Keep one.') from None
        except (ValueError, RecursionError):
            raise InputError(
                f"{origin}, line {line}: has too long a number or too deep a nesting. Simplify it."
            ) from None
        yield line, value


def _after(pattern: re.Pattern[str], text: str, start: int) -> int:
    return found.end() if (found := pattern.match(text, start)) else start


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
