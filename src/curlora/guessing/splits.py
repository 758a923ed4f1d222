"""Sort the files that `init` is given into tasks, so that no test row is trained on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from curlora.config import RowSource
from curlora.data.cells import label_key
from curlora.data.readers import matching_files, read_table
from curlora.data.readers.documents import is_plain_text
from curlora.data.sources import open_corpus
from curlora.data.split_names import ROLES, SHARD, split_role, without_split
from curlora.data.tables import Table
from curlora.errors import InputError
from curlora.guessing.columns import Columns, lacks_header
from curlora.guessing.layouts import KNOWN_NAMES

_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "fold", "data split", "dataset", "usage")


@dataclass(frozen=True)
class Part:
    """One split of a task.

    Args:
        path: Its file, folder or pattern.
        role: One of `ROLES`, or None if nothing names one.
        options: The source's other settings, such as `split` or `where`.
    """

    path: Path
    role: str | None
    options: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def table(self) -> Table:
        """The split's rows, read on first use. Raises `InputError` if they cannot be read."""
        source = RowSource(path=self.path, **self.options)
        return _as_corpus(source) or read_table(self.path, source, KNOWN_NAMES, "train")

    @property
    def is_for_training(self) -> bool:
        """Whether this is a training split, as one with no named role is taken to be."""
        return self.role in (None, "train")

    def __str__(self) -> str:
        wheres = (value for values in self.options.get("where", {}).values() for value in values)
        within = self.options.get("split") or next(wheres, None)
        return f"{self.path} ({within})" if within else str(self.path)


def group_into_tasks(paths: Sequence[Path]) -> list[tuple[str, list[Part]]]:
    """Group data files into tasks, and return each task's name and splits.

    Files such as news_train.csv and news_test.csv form one task. A task's splits are in the order
    train, dev, test.

    Args:
        paths: Files and folders, in the order to train them.
    """
    groups: dict[tuple[Path, str, int], list[Part]] = defaultdict(list)
    for path in _join_shards(paths):
        folder, name, role = _parse_path(path)
        parts = _divide_into_splits(Part(path, role))
        number = 0  # two files of one name and role are two tasks
        while _roles(groups.get((folder, name, number), [])) & _roles(parts):
            number += 1
        groups[folder, name, number] += parts
    # A bare test.csv goes with the one file beside it that has no test file of its own.
    for key in [key for key in groups if not key[1] and "train" not in _roles(groups[key])]:
        lone = [k for k in groups if k[0] == key[0] and _roles(groups[k]) == {"train"}]
        if len(lone) == 1:
            groups[lone[0]] += groups.pop(key)
    return [
        (name or folder.name or "task", sorted(parts, key=lambda p: ROLES.index(p.role or "train")))
        for (folder, name, _), parts in groups.items()
    ]


def split_column(table: Table) -> tuple[str, list[str]] | None:
    """Return the name and distinct values of the column that names each row's split, or None."""
    columns = Columns.of(table)
    for column in (*columns.named(_SPLIT_COLUMNS), *columns.all):
        roles = {split_role(value) for value in set(column.values) if len(value) < 30}
        is_bare = all(len(value) < 30 and not without_split(value) for value in set(column.values))
        if column.key in _SPLIT_COLUMNS:
            names_splits = bool(roles & {"dev", "test"})
        else:
            names_splits = is_bare and "train" in roles
        if names_splits:
            cells = table.with_nested([column.name]).column(column.name, "where")
            return column.name, list({label_key(cell): cell or "" for cell in cells}.values())
    return None


def _roles(parts: list[Part]) -> set[str]:
    """Return the split roles among `parts`, counting a part without a role as "train"."""
    return {part.role or "train" for part in parts}


def _join_shards(paths: Sequence[Path]) -> list[Path]:
    """Replace the shards of a file by one glob pattern, if it matches exactly those shards."""
    patterns = {path: path.with_name(SHARD.sub("*", path.name)) for path in paths if path.is_file()}
    given = {p: {path for path in patterns if patterns[path] == p} for p in patterns.values()}
    joined = {p for p in given if len(given[p]) > 1 and given[p] == set(matching_files(p))}
    return list(dict.fromkeys(patterns[p] if patterns.get(p) in joined else p for p in paths))


def _parse_path(path: Path) -> tuple[Path, str, str | None]:
    """Parse a data file's path into its task's folder, its task's name and its split role."""
    path = path.absolute()
    stem = path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem.replace("*", "")
    folder = path.parent
    role = split_role(stem)
    # Many a project lies in a folder called dev or test, so the name alone proves nothing.
    if split_role(folder.name) and not without_split(folder.name):
        siblings = {split_role(other.name) for other in folder.parent.iterdir() if other.is_dir()}
        if "train" in siblings and len(siblings - {None}) > 1:
            role = role or split_role(folder.name)
            folder = folder.parent
    return folder, without_split(stem), role


def _divide_into_splits(part: Part) -> list[Part]:
    """Return one `Part` for each split in a source, from its named splits or its split column.

    A source without splits is returned whole. A file without a header row is given the names
    column1, column2 and so on.
    """
    try:
        if part.table.hint and lacks_header(part.table, KNOWN_NAMES):
            names = [f"column{n + 1}" for n in range(len(part.table.columns))]
            part = replace(part, options={"columns": names})
        splits = part.table.splits
        if any(map(split_role, splits)):
            named = (name for name in splits if split_role(name))
            return [Part(part.path, split_role(n), part.options | {"split": n}) for n in named]
        found = split_column(part.table) if part.is_for_training else None
    except InputError:  # it is reported when the task is guessed
        return [part]
    if not found:
        return [part]
    column, split_names = found
    by_role = defaultdict(list)
    for value in split_names:
        by_role[split_role(str(value)) or "train"].append(value)
    return [
        Part(part.path, role, part.options | {"where": {column: values}})
        for role, values in by_role.items()
    ]


def _as_corpus(source: RowSource) -> Table | None:
    """Read a plain-text file as one row for each paragraph.

    Returns None if the source is not plain text, or is a table saved under such a file name.
    """
    if not (source.path and is_plain_text(source.path)):
        return None
    corpus = open_corpus(source)
    if not corpus:
        return None
    lines = [line for text in corpus.column("text", "text")[:200] for line in text.split("\n")]
    if not lines or lines[0].startswith(("__label__", "{", '[{"')):
        return None
    if len(lines) > 1 and all("\t" in line.strip() for line in lines[1:]):
        return None
    try:
        table = read_table(source.path, source, KNOWN_NAMES)
    except InputError:
        return corpus
    columns = Columns.of(table)
    is_table = len(table.columns) > 1 and any(
        column.key in KNOWN_NAMES or (column.has_few_values and column.mean_words < 3)
        for column in columns.all
        if len(column.values) > 0.9 * len(column.cells)
    )
    return None if is_table else corpus
