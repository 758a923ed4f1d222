"""Read Arrow-based sources: Parquet files, and data sets of the `datasets` library."""

import io
import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from curlora.data.readers.files import File, refuse_large_file, refuse_large_table
from curlora.data.split_names import split_role
from curlora.data.tables import Table
from curlora.errors import InputError, suggest
from curlora.names import format_names


def read_parquet(file: File) -> Table:
    """Read a Parquet file into a table, checking its size before repeated texts are expanded."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    readable = io.BytesIO(file.read_bytes()) if file.is_gzipped else file.path
    try:
        with ParquetFile(readable) as stored:
            metadata, schema = stored.metadata, stored.schema_arrow
        refuse_large_table(file, metadata.num_rows, metadata.num_columns)
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        refuse_large_file(file, sum(group.total_byte_size for group in groups))
        # A repeated text is stored once, so a small file can hold far more than it declares.
        texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        with ParquetFile(readable, read_dictionary=texts) as stored:
            table = stored.read()
        refuse_large_file(file, sum(map(_expanded_size, table.columns)))
        return arrow_table(str(file), table.cast(schema))
    except (pa.ArrowException, OSError) as error:
        reason = str(error).splitlines()[0]
        message = f"{file}: is not a whole Parquet file ({reason}). Copy it again."
        raise InputError(message) from None


def read_saved_dataset(folder: Path, split: str | None, role: str) -> Table:
    """Read a data set that `datasets` wrote with `save_to_disk` into a table.

    Args:
        folder: The saved `Dataset` or `DatasetDict`.
        split: The split to read, or None for the default.
        role: If "train", a data set with several splits defaults to its training split.
    """
    from datasets import load_from_disk

    try:
        saved = load_from_disk(str(folder))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder}: cannot be loaded ({error}). Save it again.") from None
    if isinstance(saved, dict):
        name = pick_split(str(folder), list(saved), split, role)
        return replace(dataset_table(str(folder / name), saved[name]), splits=list(saved))
    if split:
        raise InputError(f"{folder}: is one table, so `split` has no effect. Remove it.")
    return dataset_table(str(folder), saved)


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `folder` holds a data set that `datasets` wrote with `save_to_disk`."""
    return (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()


def dataset_table(origin: str, dataset: Any) -> Table:
    """Convert a `datasets.Dataset` to a table named `origin`, keeping its ClassLabel names."""
    refuse_large_table(origin, len(dataset))
    names = {name: kind.names for name, kind in dataset.features.items() if hasattr(kind, "names")}
    table = dataset.with_format("arrow")[:]
    refuse_large_file(origin, table.nbytes)
    return arrow_table(origin, table, names)


def arrow_table(origin: str, table: Any, class_names: dict[str, list[str]] | None = None) -> Table:
    """Wrap a PyArrow table as a `Table`, without copying its columns.

    Args:
        origin: The file or data set, as messages name it.
        table: The PyArrow table.
        class_names: The class names of each numbered column. By default, those in the schema's
            metadata.
    """
    refuse_large_table(origin, table.num_rows, table.num_columns)
    names = table.column_names
    return Table(
        origin,
        dict(zip(names, table.columns, strict=True)),
        class_names=_stored_class_names(table.schema) if class_names is None else class_names,
        repeated={name for name in names if names.count(name) > 1},
    )


def pick_split(origin: str, splits: Collection[str], wanted: str | None, role: str) -> str:
    """Return the name of the split to read. Raise `InputError` if it is missing or ambiguous.

    Args:
        origin: The file or data set, for error messages.
        splits: The names of the available splits.
        wanted: The split that the user named, or None. A lone split is the default.
        role: If "train", the default among several splits is the training split.
    """
    if wanted is None and len(splits) == 1:
        return next(iter(splits))
    if wanted in splits:
        return str(wanted)
    training = [name for name in splits if split_role(name) == role == "train"]
    if not wanted and ("train" in training or len(training) == 1):
        return min(training, key=len)
    if wanted:
        raise InputError(f'{origin}: there is no split "{wanted}". {suggest(wanted, splits)}')
    raise InputError(
        f"{origin}: has the splits {format_names(list(splits))}. Name one with `split`."
    )


def _stored_class_names(schema: Any) -> dict[str, list[str]]:
    """Return the class names of each ClassLabel column, from the Arrow schema's metadata."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: kind["names"] for name, kind in features.items() if "names" in kind}
    except (TypeError, KeyError, ValueError):
        return {}


def _expanded_size(column: Any) -> int:
    """Return a column's size in bytes once its dictionary-encoded texts are expanded."""
    import pyarrow as pa
    import pyarrow.compute as pc

    size = column.nbytes
    if pa.types.is_dictionary(column.type) and pa.types.is_string(column.type.value_type):
        for chunk in column.chunks:
            size += pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
    return int(size)
