"""The built-in data sets in the files that their publishers hand out."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from curlora.data.readers.files import opened
from curlora.data.table import Table, read_table
from curlora.experiment import Source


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
