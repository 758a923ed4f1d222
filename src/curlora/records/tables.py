"""Records as Parquet files. Each carries the key of the work that made it."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from curlora.errors import InputError
from curlora.records.atomic import write_atomically
from curlora.records.types import Predictions, Windows


def damaged(path: Path, reason: object) -> InputError:
    return InputError(
        f"{path}: is damaged ({reason}). Restore it from a copy, or delete it and run the "
        "experiment again to redo that part."
    )


def write_columns(path: Path, columns: dict[str, Any], key: str, **notes: Any) -> None:
    metadata = {"curlora": json.dumps({"key": key, **notes})}
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.table(columns, metadata=metadata), buffer, compression="zstd")
    write_atomically(path, buffer.getvalue().to_pybytes())


def read_table(path: Path, key: str | None) -> pa.Table | None:
    """The table at `path`, or None if there is none for `key`."""
    if not path.exists():
        return None
    try:
        table = pq.ParquetFile(path).read(use_threads=False)
        return table if key in (None, _notes(table)["key"]) else None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from None


def _notes(table: pa.Table) -> Any:
    return json.loads(table.schema.metadata[b"curlora"])


def as_arrays(table: pa.Table) -> dict[str, np.ndarray]:
    return {name: table[name].to_numpy() for name in table.column_names}


def write_predictions(path: Path, rows: Predictions, key: str) -> None:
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
    write_columns(path, columns, key, classes=rows.classes, measures=list(rows.measures))


def as_predictions(table: pa.Table) -> Predictions:
    notes, probabilities = _notes(table), None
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


def write_windows(path: Path, windows: Windows, key: str) -> None:
    write_columns(path, {"log_likelihood": windows.log_likelihood, "tokens": windows.tokens}, key)


def as_windows(table: pa.Table) -> Windows:
    return Windows(table["log_likelihood"].to_numpy(), table["tokens"].to_numpy())
