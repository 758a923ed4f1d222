"""Record a task in a run folder, and read it back: its description, its rows and their hashes."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from curlora.config.metric_names import metric_name
from curlora.config.saving import task_settings
from curlora.data.amendments import Amendment, amended_labels
from curlora.data.examples import AbsentSplit, Example, Split, TaskData
from curlora.store.files import read_table, write_columns
from curlora.store.folder import RunFolder
from curlora.store.manifest import SCORING_VERSION, SplitInfo, TaskInfo

_REMOVED = "(removed)"


def task_info(data: TaskData) -> TaskInfo:
    """Return the manifest's record of a loaded task: its settings, classes and splits."""
    task = data.task
    return TaskInfo(
        name=data.name,
        format=task.format,
        metric=metric_name(task),
        head=task.head_name if task.spec.has_head else None,
        classes=data.classes,
        train=None if task.watch else split_info(data.train),
        dev=split_info(data.dev) if data.dev else None,
        eval=split_info(data.eval),
        settings=task_settings(task),
        scoring_version=SCORING_VERSION,
        drops_turns=data.drops_turns,
    )


def amended_info(info: TaskInfo, data: TaskData) -> TaskInfo:
    """Return the record `info` of a task as it was read, with what amendments have made of it."""
    if not data.unamended:
        return info
    now = {
        "classes": [name for name in data.classes if name not in data.retired],
        "train": info.train and split_info(data.train),
        "dev": split_info(data.dev) if data.dev else None,
        "eval": split_info(data.eval),
        "amended": None,
    }
    return info.model_copy(update={"amended": info.model_copy(update=now)})


def split_info(split: Split) -> SplitInfo:
    """Return a split's size, its class counts and its digest."""
    return SplitInfo(rows=len(split), classes=split.counts, digest=split.digest)


def write_task(
    folder: RunFolder,
    data: TaskData,
    amendments: Sequence[Amendment],
    store_text: bool,
    place: Callable[[Path], Path] = Path,
) -> list[Path]:
    """Store the hashes of a task's rows and, with `store_text`, its held-out rows.

    Args:
        folder: The run folder.
        data: The task, as it was read.
        amendments: The folder's amendments. The text of a row that they removed is not stored.
        store_text: Whether the folder may hold text.
        place: Given a file's path, returns where to write it.
    Returns:
        The files that the task should not have, for the caller to delete.
    """
    unwanted = []
    has_head = data.task.spec.has_head
    for role, split in (("train", data.train), ("eval", data.eval), ("dev", data.dev)):
        # Once a file is gone, these still show overlaps, and which rows can be removed.
        if split and split.examples and (has_head or role == "train"):
            columns: dict[str, Any] = {}
            if has_head:
                columns = {"label": split.labels, "id": split.ids, "exact": split.exact_hashes}
            file = place(folder.inputs_file(data.name, f"{role}-hashes"))
            write_columns(file, {"hash": split.text_hashes, **columns}, split.digest)
        if role == "train":
            continue
        file = folder.inputs_file(data.name, role)
        if split and split.examples and store_text:
            labels = amended_labels(split, data.name, amendments, is_training=False)
            rows = [
                replace(row, texts=(_REMOVED,) * len(row.texts)) if label is None else row
                for row, label in zip(split.examples, labels, strict=True)
            ]
            write_rows(place(file), Split(rows), split.digest)
        else:
            unwanted.append(file)
    return unwanted


def read_split(folder: RunFolder, task: str, role: str, info: SplitInfo) -> Split:
    """Return a split as the folder has it: with its rows, or else as an `AbsentSplit`.

    Args:
        folder: The run folder.
        task: The task's name.
        role: "train", "eval" or "dev".
        info: The manifest's record of the split.
    """
    hashes = read_table(folder.inputs_file(task, f"{role}-hashes"), info.digest)
    columns = {} if hashes is None else hashes.to_pydict()
    path = folder.inputs_file(task, role)
    table = read_table(path, info.digest)
    if table is None:
        known = (columns.get(name, ()) for name in ("hash", "label", "id", "exact"))
        return AbsentSplit(info.classes, info.digest, info.rows, *known)
    examples = []
    for number, row in enumerate(table.to_pylist(), start=1):
        values = {key: tuple(v) if isinstance(v, list) else v for key, v in row.items()}
        examples.append(Example(**values, where=f"{path}, row {number}"))  # type: ignore[arg-type]
    split = Split(examples)
    if columns:  # a row that was removed has lost its text, from which these would be computed
        vars(split).update(digest=info.digest, text_hashes=columns["hash"])
    return split


def write_rows(file: Path, split: Split, key: str | None = None) -> None:
    """Store a split's rows under `key`, by default its digest, without their files' paths."""
    names = [field.name for field in fields(Example) if field.name != "where"]
    columns = {name: [getattr(row, name) for row in split.examples] for name in names}
    write_columns(file, columns, key or split.digest)
