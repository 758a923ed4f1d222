"""Rows as a file holds them, before they mean anything."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from curlora.errors import InputError, suggest


@dataclass(frozen=True)
class Table:
    origin: str
    columns: dict[str, list[Any]]
    lines: list[int] | None = None
    """Each row's line in the file, where the format has lines."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def column(self, name: str, setting: str) -> list[Any]:
        if name not in self.columns:
            raise InputError(
                f'{self.origin}: there is no column "{name}". {suggest(name, self.columns)} '
                f"The setting `{setting}` names it."
            )
        return self.columns[name]

    def where(self, row: int) -> str:
        place = f"line {self.lines[row]}" if self.lines else f"row {row + 1}"
        return f"{self.origin}, {place}"


def read_table(path: Path) -> Table:
    readers = {".parquet": _read_parquet, ".jsonl": _read_json_lines}
    if path.suffix not in readers:
        raise InputError(f"{path}: this kind of file cannot be read. Use {', '.join(readers)}.")
    try:
        return readers[path.suffix](path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}).") from None


def _read_parquet(path: Path) -> Table:
    from pyarrow.parquet import ParquetFile

    return Table(str(path), ParquetFile(path).read().to_pydict())


def _read_json_lines(path: Path) -> Table:
    lines = enumerate(path.read_text(encoding="utf-8").split("\n"), start=1)
    rows = {number: json.loads(line) for number, line in lines if line.strip()}
    names = dict.fromkeys(name for row in rows.values() for name in row)
    columns = {name: [row.get(name) for row in rows.values()] for name in names}
    return Table(str(path), columns, list(rows))
