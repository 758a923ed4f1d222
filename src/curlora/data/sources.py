"""Open a source as a table: a file, a built-in or Hub data set, or rows given from Python."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from curlora.config import DataSource, RowSource
from curlora.config.builtin import BUILTIN
from curlora.data.benchmarks import with_prompts
from curlora.data.cells import cell_text, label_key
from curlora.data.hub import HubError, fetch_file, read_hub_dataset
from curlora.data.readers import matching_files, read_table, refuse_unused_settings
from curlora.data.readers.documents import is_plain_text, read_paragraphs, refuse_templated_text
from curlora.data.readers.files import File, open_file
from curlora.data.readers.folders import read_shards
from curlora.data.readers.objects import python_table
from curlora.data.tables import Table
from curlora.data.templated import is_templated
from curlora.errors import WHERE_PATHS_START, InputError, suggest
from curlora.names import format_names

# The built-in data sets as their publishers distribute them: each split's unpacked file, the
# options for reading it, and the Hub's names for the columns that are called otherwise there.
_GLUE_FOLDERS = {"mrpc": "MRPC", "sst2": "SST-2", "rte": "RTE", "cola": "CoLA"}
_PUBLISHED_FILES = {
    **{(name, "train"): f"{folder}/train.tsv" for name, folder in _GLUE_FOLDERS.items()},
    **{(name, "validation"): f"{folder}/dev.tsv" for name, folder in _GLUE_FOLDERS.items()},
    ("sentiment140", "train"): "training.1600000.processed.noemoticon.csv",
    ("sentiment140", "test"): "testdata.manual.2009.06.14.csv",
    ("wikitext2", "train"): "wiki.train.raw",
    ("wikitext2", "validation"): "wiki.valid.raw",
    ("wikitext2", "test"): "wiki.test.raw",
}
_GLUE_OPTIONS = {"separator": "\t", "quotes": False}
_TWEET_COLUMNS = ["sentiment", "id", "date", "query", "user", "text"]
_PUBLISHED_OPTIONS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("mrpc", "sst2", "rte"), _GLUE_OPTIONS),
    "cola": {**_GLUE_OPTIONS, "columns": ["source", "label", "mark", "sentence"]},
    "sentiment140": {"encoding": "latin-1", "columns": _TWEET_COLUMNS},
}
_HUB_COLUMNS = {"mrpc": {"Quality": "label", "#1 String": "sentence1", "#2 String": "sentence2"}}


class MissingFileError(InputError):
    """A source's file is missing or cannot be downloaded, or its rows were not stored."""


def open_source(
    source: DataSource, owner: str, role: str, data_dir: Path | None, wanted: Sequence[str]
) -> Table:
    """Read a source into a table.

    Args:
        source: Where the rows are, and how to read them.
        owner: The name of the task or text, for error messages.
        role: The owner's setting that holds the source: "train", "eval" or "source".
        data_dir: The folder of built-in data sets, or None for the Hub.
        wanted: The columns that will be used.
    """
    if source.path:
        table = read_table(require_path(source.path), source, wanted, role)
    elif source.builtin:
        table = _open_builtin(source.builtin, source.split, role, data_dir)
    elif source.hub:
        try:
            table = read_hub_dataset(source.hub, source, role)
        except HubError as reason:
            raise MissingFileError(
                f"{owner}.{role}: could not download {source.hub} ({reason}). Check `hub`, or "
                "give a local copy as `path`."
            ) from None
    elif source.rows and source.rows.data is not None:
        table = python_table(f"{owner}.{role}", source.rows.data, wanted)
    else:
        raise MissingFileError(
            f"{owner}.{role}: these rows were given from Python, and were not stored. Give them "
            "again, or name a file."
        )
    return table.with_nested(wanted)


def open_corpus(source: DataSource) -> Table | None:
    """Read a source's plain text files into a table with a row for each paragraph.

    Returns None if the source is not a plain text file or pattern, or has settings meant for a
    table.
    """
    path = require_path(source.path) if source.path else None
    is_table = any(key in source.given() for key in ("separator", "header", "columns", "where"))
    if not path or path.is_dir() or not is_plain_text(path) or is_table:
        return None
    refuse_unused_settings(source, "plain text")
    files = matching_files(path) or [path]
    return read_shards(path, files, lambda file: read_paragraphs(file, source.encoding))


def keep_matching(table: Table, source: RowSource) -> Table:
    """Return the rows of `table` that pass the source's `where` filter.

    Raises `InputError` if a value in `where` never occurs, or if no row passes.
    """
    if not source.where:
        return table
    kept: Sequence[int] = range(len(table))
    for column, values in source.where.items():
        cells = table.read(column, "where", label_key)
        allowed = set(map(label_key, values))
        for value in values:
            if label_key(value) not in cells:
                seen = format_names(list(dict.fromkeys(table.read(column, "where", cell_text))))
                raise InputError(
                    f'{table.origin}: the column "{column}" is never "{value}", only {seen}. '
                    "Correct `where`."
                )
        kept = [row for row in kept if cells[row] in allowed]
    if not kept:
        raise InputError(f"{table.origin}: no row has all that `where` asks for. Correct it.")
    asked = " and ".join(f"{c} is {' or '.join(map(str, v))}" for c, v in source.where.items())
    notice = (
        f"{table.origin}: kept the {len(kept):,} rows where {asked}, and left out "
        f"{len(table) - len(kept):,}."
    )
    return replace(table.select(kept), notices=(*table.notices, notice))


def open_unlabelled(source: DataSource, columns: Sequence[str]) -> Table:
    """Read the rows to predict into a table, keeping blank rows so that the output lines up.

    Args:
        source: A file with the options for reading it, or rows from Python.
        columns: The task's input columns. With only one, each line of a .txt file is a row.
    """
    path = source.path
    if source.rows:
        return python_table("the rows", source.rows.data, columns).with_nested(columns)
    assert path
    is_lines = len(columns) == 1 and source.given().keys() <= {"path", "encoding"}
    if is_lines and File(path).suffix == ".txt" and not matching_files(path):
        with open_file(path, source.encoding) as file:
            lines = file.read_text().rstrip().split("\n")
            if not all(map(is_templated, filter(None, lines))):  # a chat on each line is no problem
                refuse_templated_text(path, "\n".join(lines))
            numbers = range(1, len(lines) + 1)
            notices = tuple(file.decoding.notices)
        return Table(str(path), {columns[0]: lines}, numbers, notices=notices)
    return read_table(path, source, columns).with_blank_rows().with_nested(columns)


def require_path(path: Path) -> Path:
    """Return `path` if it exists, or is a pattern that matches some files.

    Otherwise raises `MissingFileError`, suggesting a similar name in the same folder.
    """
    try:
        if path.exists() or matching_files(path):
            return path
        siblings = [file.name for file in path.parent.glob("*") if file.suffix == path.suffix]
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    offer = suggest(path.name, siblings)
    advice = offer if offer.startswith("Did") else WHERE_PATHS_START
    raise MissingFileError(f"{path}: there is no such file. {advice}")


def _open_builtin(name: str, split: str | None, role: str, data_dir: Path | None) -> Table:
    """Read a split of a built-in data set from `data_dir` or the Hub, and add derived columns.

    Without `split`, the data set's default split for `role` is read.
    """
    if name not in BUILTIN:
        raise InputError(f'"{name}" is not a built-in data set. {suggest(name, BUILTIN)}')
    data = BUILTIN[name]
    split = split or data.task.get(role, {}).get("split") or data.splits[0]
    if split not in data.splits:
        raise InputError(f'{name} has no split "{split}". {suggest(split, data.splits)}')

    def read(part: str) -> Table:
        return _read_from_folder(name, part, data_dir) if data_dir else _read_from_hub(name, part)

    table = with_prompts(name, read(split), lambda: read("train"))
    if data.text_from and "text" not in table.columns:
        parts = zip(*(table.read(part, "text", cell_text) for part in data.text_from), strict=True)
        texts = ["\n".join(map(str.strip, row)) for row in parts]
        return replace(table, cells=table.cells | {"text": texts})
    return table


def _read_from_folder(name: str, split: str, data_dir: Path) -> Table:
    """Read a built-in data set's split from `data_dir`, as Parquet or as the publisher's file."""
    expected = data_dir / name / f"{split}.parquet"
    if expected.is_file():
        return read_table(expected)
    other = _PUBLISHED_FILES.get((name, split))
    if other:
        # The publisher's archive may have been unpacked into a subfolder.
        for path in (data_dir / other, *sorted(data_dir.glob(f"*/{other}"))):
            if path.is_file():
                return _read_published(name, path)
    raise MissingFileError(
        f"{expected}: there is no such file{f', nor is there a {other}' if other else ''}. Put it "
        "there, or leave out --data-dir (and CURLORA_DATA_DIR) to download from the Hub."
    )


def _read_published(name: str, path: Path) -> Table:
    """Read a publisher's file into the same columns and rows as the Hub's copy."""
    if path.suffix == ".raw":
        with open_file(path) as file:  # on the Hub, a row is a line, and a blank one is ""
            texts = [line if line.strip() else "" for line in file.lines()]
        return Table(str(path), {"text": texts})
    table = read_table(path, DataSource(path=path, **_PUBLISHED_OPTIONS[name]))
    renamed = _HUB_COLUMNS.get(name, {})
    return replace(table, cells={renamed.get(old, old): table.cells[old] for old in table.columns})


def _read_from_hub(name: str, split: str) -> Table:
    """Download a built-in data set's split from the Hub, and return it as a table."""
    data = BUILTIN[name]
    try:
        file = data.file.format(split=split)
        path = fetch_file(data.repo, file, revision=data.revision, repo_type="dataset")
    except HubError as reason:
        raise MissingFileError(
            f"{name}: could not download {data.repo} ({reason}). To use a local copy, pass "
            f"--data-dir with a folder that holds {Path(name, f'{split}.parquet')}."
        ) from None
    return replace(read_table(path), origin=f"{data.repo}, {file}")
