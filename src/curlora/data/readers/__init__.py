"""Detect the format of a file or folder, and read it into a `Table`."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from curlora.config import DataSource
from curlora.config.sources import FILE_SETTINGS
from curlora.data.readers.arrow import is_saved_dataset, read_parquet, read_saved_dataset
from curlora.data.readers.delimited import read_delimited
from curlora.data.readers.files import File, open_file
from curlora.data.readers.folders import read_folder, read_shards
from curlora.data.readers.objects import read_json
from curlora.data.readers.workbook import read_workbook
from curlora.data.tables import Table
from curlora.errors import InputError

_SETTINGS_BY_FORMAT = {
    "a folder": {"split"},
    "Parquet": set(),
    "a workbook": {"sheet", "header", "columns"},
    "JSON": {"encoding", "split"},
    "delimited text": {"encoding", "separator", "quotes", "header", "columns"},
    "plain text": {"encoding"},
}
_SIGNATURES = {b"PAR1": "Parquet", b"PK\x03\x04": "a workbook", b"\xd0\xcf\x11\xe0": "a workbook"}


def read_table(
    path: Path, source: DataSource | None = None, wanted: Sequence[str] = (), role: str = ""
) -> Table:
    """Read a file, a folder, or the files that match a pattern into a table.

    Args:
        path: The file, folder or pattern. A file may be gzipped.
        source: The options for reading it. What they leave unset is detected.
        wanted: The columns that will be used, which help to find the header and the sheet.
        role: If "train", a source with several splits defaults to its training split.
    """
    source = source or DataSource(path=path)
    if is_saved_dataset(path):
        refuse_unused_settings(source, "a folder")
        return read_saved_dataset(path, source.split, role)
    if path.is_dir():
        file_source = source.model_copy(update={"split": None})
        return read_folder(path, source, role, lambda file: read_table(file, file_source, wanted))
    shards = matching_files(path)
    if shards:
        return read_shards(path, shards, lambda file: read_table(file, source, wanted, role))
    with open_file(path, source.encoding) as file:
        kind = _detect_format(file)
        refuse_unused_settings(source, kind)
        if kind == "Parquet":
            return read_parquet(file)
        if kind == "a workbook":
            return read_workbook(file, source, wanted)
        if kind == "JSON":
            return read_json(file, source, role, wanted)
        if not (source.columns or source.header) and next(file.lines(), "").startswith("__label__"):
            raise InputError(
                f"{file}: is in fastText's format (`__label__x some text`), which is not read. "
                "Save it as CSV with the columns `text` and `label`."
            )
        return read_delimited(file, source, wanted)


def matching_files(path: Path) -> list[Path]:
    """Return the sorted, non-hidden files that match a `*` pattern in the last part of `path`.

    The result is empty if that part has no `*`, or if a file has exactly that name.
    """
    if "*" not in path.name or path.exists():
        return []
    pattern = "*".join(map(glob.escape, re.split(r"\*+", path.name)))
    return sorted(f for f in path.parent.glob(pattern) if f.is_file() and f.name[0] != ".")


def refuse_unused_settings(source: DataSource, kind: str) -> None:
    """Raise if the source has a setting that does not apply to the format `kind`."""
    for key in ("split", *FILE_SETTINGS):
        if getattr(source, key) is not None and key not in _SETTINGS_BY_FORMAT[kind]:
            raise InputError(f"{source.path}: is {kind}, so `{key}` has no effect. Remove it.")


def _detect_format(file: File) -> str:
    """Return a file's format, judging by content where possible, since files get renamed."""
    kind = _SIGNATURES.get(file.read_bytes(4))
    if kind:
        return kind
    with file.open_text() as text:
        start = text.read(4096).lstrip()
    if start.startswith("version https://git-lfs"):
        raise InputError(f"{file}: is a Git LFS pointer. Run `git lfs pull` to get the data.")
    if start.lower().startswith(("<!doctype html", "<html", "<?xml")):
        raise InputError(f"{file}: is a web page or XML. Save the rows as CSV or xlsx.")
    if start.startswith("```"):
        raise InputError(f"{file}: is wrapped in a Markdown fence. Remove the ``` lines.")
    if file.suffix in (".json", ".jsonl", ".ndjson") or start.startswith(('{"', '[{"')):
        return "JSON"
    return "delimited text"
