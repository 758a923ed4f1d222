"""From a source in the experiment to its table."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from curlora.config import Source
from curlora.config.builtin import BUILTIN
from curlora.data.cells import cell_text
from curlora.data.hub import HubError, fetch_file, read_hub_dataset
from curlora.data.readers import Table, read_table
from curlora.data.readers.files import opened
from curlora.data.readers.json_rows import given_table
from curlora.errors import WHERE_PATHS_START, InputError, suggest


class MissingFileError(InputError):
    """A source's rows are not there."""


def open_source(
    source: Source, owner: str, role: str, data_dir: Path | None, wanted: Sequence[str]
) -> Table:
    """`role` is what the source is to its `owner`: `train`, `eval` or `source`."""
    return _open(source, owner, role, data_dir, wanted).with_nested(wanted)


def _open(
    source: Source, owner: str, role: str, data_dir: Path | None, wanted: Sequence[str]
) -> Table:
    if source.path:
        return read_table(existing(source.path), source, wanted, role)
    if source.builtin:
        return _builtin(source.builtin, source.split, role, data_dir)
    if source.hub:
        try:
            return read_hub_dataset(source.hub, source, role)
        except HubError as reason:
            raise MissingFileError(
                f"{owner}.{role}: could not download {source.hub} ({reason}). Check `hub`, or "
                "give a local copy as `path`."
            ) from None
    if not source.rows or source.rows.data is None:
        raise MissingFileError(
            f"{owner}.{role}: these rows were given from Python, and were not stored. Give them "
            "again, or name a file."
        )
    return given_table(f"{owner}.{role}", source.rows.data, wanted)


def open_unlabelled(rows_or_path: Any, columns: Sequence[str]) -> Table:
    if not isinstance(rows_or_path, str | PathLike):
        return given_table("the rows", rows_or_path, columns).with_nested(columns)
    path = Path(rows_or_path).expanduser()
    if len(columns) == 1 and path.name.lower().removesuffix(".gz").endswith(".txt"):
        with opened(path) as file:
            lines = {n: line.rstrip("\n") for n, line in enumerate(file.lines(), 1) if line.strip()}
        return Table(str(path), {columns[0]: list(lines.values())}, list(lines))
    return read_table(path, wanted=columns).with_nested(columns)


def existing(path: Path) -> Path:
    try:
        if path.exists():
            return path
        beside = [it.name for it in path.parent.glob("*") if it.suffix == path.suffix]
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    offer = suggest(path.name, beside)
    raise MissingFileError(
        f"{path}: there is no such file. "
        + (offer if offer.startswith("Did") else WHERE_PATHS_START)
    )


def _builtin(name: str, split: str | None, role: str, data_dir: Path | None) -> Table:
    if name not in BUILTIN:
        raise InputError(f'"{name}" is not a built-in data set. {suggest(name, BUILTIN)}')
    data = BUILTIN[name]
    split = split or data.task.get(role, {}).get("split") or data.splits[0]
    if split not in data.splits:
        raise InputError(f'{name} has no split "{split}". {suggest(split, data.splits)}')
    table = _from_folder(name, split, data_dir) if data_dir else _from_hub(name, split)
    if data.text_from and "text" not in table.columns:
        parts = zip(*(table.read(part, "text", cell_text) for part in data.text_from), strict=True)
        texts = ["\n".join(map(str.strip, row)) for row in parts]
        return replace(table, cells=table.cells | {"text": texts})
    return table


def _from_folder(name: str, split: str, data_dir: Path) -> Table:
    expected = data_dir / name / f"{split}.parquet"
    if expected.is_file():
        return read_table(expected)
    if download := find_download(name, split, data_dir):
        return read_download(name, download)
    other = download_name(name, split)
    raise MissingFileError(
        f"{expected}: there is no such file{f', nor is there a {other}' if other else ''}. Put it "
        "there, or leave out --data-dir (and CURLORA_DATA_DIR) to download from the Hub."
    )


def _from_hub(name: str, split: str) -> Table:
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


@dataclass(frozen=True)
class Download:
    files: dict[str, str]
    """Each split's file, as it is called once unpacked."""
    options: dict[str, Any] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    """The Hub's name for each of the publisher's columns, where it differs."""


def _glue(folder: str, renamed: dict[str, str] | None = None, **options: Any) -> Download:
    files = {"train": f"{folder}/train.tsv", "validation": f"{folder}/dev.tsv"}
    return Download(files, {"separator": "\t", "quotes": False, **options}, renamed or {})


DOWNLOADS = {
    "mrpc": _glue("MRPC", {"Quality": "label", "#1 String": "sentence1", "#2 String": "sentence2"}),
    "sst2": _glue("SST-2"),
    "rte": _glue("RTE"),
    "cola": _glue("CoLA", columns=["source", "label", "mark", "sentence"]),
    "sentiment140": Download(
        {
            "train": "training.1600000.processed.noemoticon.csv",
            "test": "testdata.manual.2009.06.14.csv",
        },
        {"encoding": "latin-1", "columns": ["sentiment", "id", "date", "query", "user", "text"]},
    ),
    "wikitext2": Download(
        {"train": "wiki.train.raw", "validation": "wiki.valid.raw", "test": "wiki.test.raw"}
    ),
}


def download_name(name: str, split: str) -> str | None:
    return DOWNLOADS[name].files.get(split) if name in DOWNLOADS else None


def find_download(name: str, split: str, data_dir: Path) -> Path | None:
    """In `data_dir`, or in the folder that an archive was unpacked to there."""
    file = download_name(name, split)
    if not file:
        return None
    places = [data_dir / file, *sorted(data_dir.glob(f"*/{file}"))]
    return next((place for place in places if place.is_file()), None)


def read_download(name: str, path: Path) -> Table:
    if path.suffix == ".raw":
        with opened(path) as file:  # on the Hub, a row is a line, and a blank one is ""
            return Table(str(path), {"text": [it if it.strip() else "" for it in file.lines()]})
    download = DOWNLOADS[name]
    table = read_table(path, Source(path=path, **download.options))
    cells = {download.renamed.get(column, column): it for column, it in table.cells.items()}
    return replace(table, cells=cells)
