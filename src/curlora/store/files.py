"""Read and write the run folder's files: atomically, under a lock, as JSON or Parquet.

Each Parquet file stores a key, the hash of everything that its contents depend on. A reader that
asks for another key treats the file as missing.
"""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout
from pydantic import BaseModel

from curlora.errors import InputError, StorageError
from curlora.hashing import digest
from curlora.store.manifest import FORMAT, Manifest
from curlora.store.measurements import Drift, Predictions, Windows

Record = TypeVar("Record", bound=BaseModel)
_ByWindow = TypeVar("_ByWindow", Windows, Drift)

LOCK = ".curlora.lock"
_UNFINISHED = ".curlora.partial"
LEFTOVERS = f".*{_UNFINISHED}"
"""Matches what `write_atomically` leaves behind if it is killed."""


@contextmanager
def storing(path: Path) -> Iterator[None]:
    """Turn an `OSError` inside the context into a `StorageError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"{path}: cannot be written ({error.strerror or error}). Free some space or make the "
            "folder writable, then run the same command again. Earlier results are whole."
        ) from None


def write_atomically(path: Path, content: bytes | str, mode: int = 0o666) -> None:
    """Write a file so that it is either complete or unchanged, even if the process is killed.

    Args:
        path: The file. If it exists, it keeps its permissions.
        content: What it is to hold. Text is written as UTF-8.
        mode: The permissions of a new file, before the umask.
    """
    unfinished = path.with_name(f".{path.name}.{os.getpid()}{_UNFINISHED}")
    with storing(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(unfinished, "wb", opener=partial(os.open, mode=mode)) as file:
                if path.exists():
                    shutil.copymode(path, unfinished)
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(path)
        finally:
            with suppress(OSError):
                unfinished.unlink(missing_ok=True)


def write_json(path: Path, value: BaseModel) -> None:
    """Write `value` to `path` as JSON without a checksum, for results that are never read back."""
    write_atomically(path, value.model_dump_json(indent=1) + "\n")


def write_record(path: Path, record: BaseModel) -> None:
    """Write `record` to `path` as JSON, with a checksum that `read_record` verifies."""
    values = json.loads(record.model_dump_json())
    values["checksum"] = digest(values)
    write_atomically(path, json.dumps(values, indent=1, ensure_ascii=False) + "\n")


def read_record(path: Path, kind: type[Record]) -> Record | None:
    """Read the JSON file at `path` as the pydantic model `kind`, or return None if it is missing.

    Raises `InputError` if the file is damaged, or is a manifest in a newer format.
    """
    if not path.exists():
        return None
    try:
        values = dict(json.loads(path.read_bytes()))
        if kind is not Manifest or values["format"] <= FORMAT:
            _verify_checksum(values, kind)
            return kind.model_validate(values)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(path, str(error).partition("\n")[0]) from None
    raise InputError(
        f"{path.parent}: a newer curlora wrote this folder (format {values['format']}; this one "
        f"reads up to {FORMAT}). Upgrade curlora to open it."
    )


def _verify_checksum(values: dict[str, Any], kind: type[BaseModel]) -> None:
    """Remove the checksum from a record's `values`, and raise `ValueError` if it is wrong.

    A record without a checksum passes if all its keys are fields of `kind`.
    """
    if "checksum" in values:
        is_intact = values.pop("checksum") == digest(values)
    else:  # an earlier release wrote it, unless the damage is to the word "checksum"
        is_intact = values.keys() <= kind.model_fields.keys()
    if not is_intact:
        raise ValueError("its checksum does not match")


@contextmanager
def exclusive(folder: Path, lock_name: str = LOCK) -> Iterator[None]:
    """Hold the lock file `lock_name` in `folder`. Raise `InputError` if it is already held.

    The folder is created if needed. The operating system frees the lock when the process ends.
    """
    lock = FileLock(folder / lock_name, blocking=False)
    with storing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                f"{folder}: another curlora process is writing here. Wait for it, or use another "
                "--out."
            ) from None
    try:
        yield
    finally:
        lock.release()


def damaged(path: Path, reason: object, to_delete: str = "it") -> InputError:
    """Build the `InputError` for a stored file that cannot be read.

    Args:
        path: The file.
        reason: What is wrong with the file.
        to_delete: What the message tells the user to delete, if not just the file.
    """
    return InputError(
        f"{path}: is damaged ({reason}). Restore it from a copy, or delete {to_delete} and run the "
        "experiment again to redo that part."
    )


def write_columns(
    path: Path, columns: dict[str, Any], key: str, mode: int = 0o666, **notes: Any
) -> None:
    """Write a Parquet table atomically, with checksums.

    Args:
        path: The file.
        columns: The values of each column, by name.
        key: The hash that identifies the contents, which `read_table` compares.
        mode: The permissions of a new file, before the umask.
        **notes: Further JSON values to store in the table's metadata.
    """
    table = pa.table(columns)
    buffer = pa.BufferOutputStream()
    table = table.replace_schema_metadata({"curlora": json.dumps({"key": key, **notes})})
    table = table.replace_schema_metadata(
        table.schema.metadata | {b"footer": _metadata_checksum(table)}
    )
    pq.write_table(table, buffer, compression="zstd", write_page_checksum=True)
    write_atomically(path, buffer.getvalue().to_pybytes(), mode)


def read_table(path: Path, key: str | None) -> pa.Table | None:
    """Read the Parquet table at `path`. Return None if it is missing or has another `key`.

    A `key` of None accepts any table. Raises `InputError` if the file is damaged.
    """
    if not path.exists():
        return None
    try:
        table = pq.ParquetFile(path, page_checksum_verification=True).read(use_threads=False)
        if (table.schema.metadata or {}).get(b"footer") not in (None, _metadata_checksum(table)):
            raise ValueError("its checksum does not match")
        return table if key in (None, stored_key(table)) else None
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        raise damaged(path, error) from None


def _metadata_checksum(table: pa.Table) -> bytes:
    """Hash what Parquet's page checksums leave out: column names, our metadata and row count."""
    return digest(table.column_names, _notes(table), len(table)).encode()


def stored_key(table: pa.Table) -> str:
    """Return the key that `write_columns` stored in the table's metadata."""
    return str(_notes(table)["key"])


def _notes(table: pa.Table) -> Any:
    """Return the key and the notes that `write_columns` stored in the table's metadata."""
    return json.loads(table.schema.metadata[b"curlora"])


def as_arrays(table: pa.Table) -> dict[str, np.ndarray]:
    """Return the table's columns as NumPy arrays, by name."""
    return {name: table[name].to_numpy() for name in table.column_names}


def write_predictions(path: Path, rows: Predictions, key: str, mode: int = 0o666) -> None:
    """Write a task's predictions as a Parquet table, with one row for each example.

    Args:
        path: The file.
        rows: The predictions and their scores.
        key: The hash that identifies the evaluation.
        mode: The permissions of a new file, before the umask.
    """
    columns = {
        "example": rows.examples,
        "prediction": rows.predictions,
        "gold": rows.gold,
        "score": rows.scores,
        **rows.measures,
    }
    if rows.groups is not None:
        columns["group"] = rows.groups
    if rows.probabilities is not None:
        flat = pa.array(rows.probabilities.ravel(), pa.float32())
        columns["probabilities"] = pa.FixedSizeListArray.from_arrays(
            flat, rows.probabilities.shape[1]
        )
    write_columns(path, columns, key, mode, classes=rows.classes, measures=list(rows.measures))


def as_predictions(table: pa.Table) -> Predictions:
    """Convert a table that `write_predictions` wrote back into `Predictions`."""
    notes = _notes(table)
    probabilities = None
    if "probabilities" in table.column_names:
        flat = table["probabilities"].combine_chunks().flatten()
        probabilities = flat.to_numpy().reshape(len(table), -1)
    return Predictions(
        examples=table["example"].to_pylist(),
        predictions=table["prediction"].to_pylist(),
        gold=table["gold"].to_pylist(),
        scores=table["score"].to_numpy(),
        groups=table["group"].to_pylist() if "group" in table.column_names else None,
        classes=notes["classes"],
        probabilities=probabilities,
        measures={name: table[name].to_numpy() for name in notes["measures"]},
    )


def write_windows(path: Path, windows: Windows | Drift, key: str, mode: int = 0o666) -> None:
    """Write perplexity or drift measurements as a Parquet table, one row per window or prompt.

    Args:
        path: The file.
        windows: The measurements. Fields that are None are left out.
        key: The hash that identifies the evaluation.
        mode: The permissions of a new file, before the umask.
    """
    columns = {name: part.tolist() for name, part in vars(windows).items() if part is not None}
    write_columns(path, columns, key, mode)


def as_windows(table: pa.Table, kind: type[_ByWindow]) -> _ByWindow:
    """Convert a table that `write_windows` wrote back into `kind`: `Windows` or `Drift`."""
    names = (field.name for field in fields(kind) if field.name in table.column_names)
    arrays = {}
    for name in names:
        dtype = object if name == "answer" else None
        arrays[name] = np.array(table[name].to_pylist(), dtype=dtype)
    return kind(**arrays)
