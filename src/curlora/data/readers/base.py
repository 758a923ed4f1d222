"""Rows as their source holds them, before they mean anything."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, TypeVar

from curlora.data.cells import CellError, listed, name_key
from curlora.errors import InputError, suggest

Value = TypeVar("Value")


@dataclass(frozen=True)
class Table:
    origin: str
    cells: dict[str, Any]
    """Each column as a list, or as an Arrow array, which is several times smaller."""
    lines: Sequence[int] | None = None
    """Each row's line in the file, where the format has lines."""
    unit: str = "line"
    """What the file's own program calls a line."""
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """For a column of numbered classes, the names that its data set gives them."""
    repeated: Collection[str] = ()
    """The names that the header has more than once."""
    notices: tuple[str, ...] = ()
    hint: str = ""
    """What else may explain a missing column."""

    def __len__(self) -> int:
        return len(next(iter(self.cells.values()), ()))

    @property
    def columns(self) -> list[str]:
        return list(self.cells)

    def matching(self, name: str) -> list[str]:
        """The columns that `name` may mean: the exact one, or those in other case and spacing."""
        if name in self.cells:
            return [name]
        return [column for column in self.cells if name_key(column) == name_key(name)]

    def find(self, name: str, setting: str) -> str:
        found = self.matching(name)
        if not found:
            offer = suggest(name, self.columns)
            if not offer.startswith("Did"):
                offer = f"Its columns are: {listed(self.columns)}."
            raise InputError(
                f'{self.origin}: there is no column "{name}". {offer} The setting `{setting}` '
                f"names it.{self.hint}"
            )
        if len(found) > 1 or found[0] in self.repeated:
            raise InputError(
                f'{self.origin}: several columns are called "{name}", so `{setting}` is unclear. '
                "Rename all but one."
            )
        return found[0]

    def column(self, name: str, setting: str) -> list[Any]:
        cells = self.cells[self.find(name, setting)]
        return cells if isinstance(cells, list) else list(cells.to_pylist())

    def read(self, name: str, setting: str, meaning: Callable[[Any], Value]) -> list[Value]:
        """A column's cells through `meaning`, whose complaints get their place."""
        values: list[Value] = []
        try:
            for cell in self.column(name, setting):
                values.append(meaning(cell))
        except CellError as problem:
            raise self.error(len(values), name, str(problem)) from None
        return values

    def with_nested(self, names: Sequence[str]) -> "Table":
        """With a column for each name like `data.text` that leads into a column of mappings."""
        cells = dict(self.cells)
        for name in names:
            parent, *keys = name.split(".")
            if keys and not self.matching(name) and self.matching(parent):
                cells[name] = [reduce(_inside, keys, it) for it in self.column(parent, name)]
        return replace(self, cells=cells)

    def where(self, row: int) -> str:
        place = f"{self.unit} {self.lines[row]}" if self.lines else f"row {row + 1}"
        return f"{self.origin}, {place}"

    def error(self, row: int, column: str, problem: str) -> InputError:
        return InputError(f'{self.where(row)}: the column "{column}" {problem}')


def _inside(cell: Any, key: str) -> Any:
    return cell.get(key) if isinstance(cell, dict) else None


def pick_split(origin: str, splits: Collection[str], wanted: str | None, role: str) -> str:
    """A source with several splits is only read without `split` for training."""
    if wanted is None and len(splits) == 1:
        return next(iter(splits))
    if (wanted or (role == "train" and role)) in splits:
        return wanted or role
    if wanted:
        raise InputError(f'{origin}: there is no split "{wanted}". {suggest(wanted, splits)}')
    raise InputError(f"{origin}: has the splits {listed(list(splits))}. Name one with `split`.")
