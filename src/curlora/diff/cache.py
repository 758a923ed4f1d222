"""Keep replies and drift between commands, so that no model is asked the same thing twice.

Only results on the built-in rows go to the cache that all commands share. Results on a user's
rows hold that user's text, so they are kept in the diff's own folder, and are deleted with it.
A check's scores are never cached, so an edited check counts at once.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from huggingface_hub import constants
from torch import Tensor

from curlora.checkpoints.snapshots import Snapshot
from curlora.diff.folder import cache_folder
from curlora.errors import InputError, StorageError
from curlora.runtime import in_first_process, runtime
from curlora.store import files, ownership
from curlora.store.folder import RunFolder
from curlora.store.measurements import Drift, Predictions
from curlora.targets.target import Reply
from curlora.targets.weights import WeightReport

_Value = TypeVar("_Value")
_PRIVATE = 0o600  # a fine-tune's answer to any prompt may quote what it was trained on
_KEY = re.compile("[0-9a-f]{32}")


@dataclass(frozen=True)
class FileFormat(Generic[_Value]):
    """How one kind of result is stored.

    Args:
        suffix: The file's extension.
        write: Is given the file, the result, its key and the file's permissions.
        read: Is given the file and the key. Returns None unless the file holds that result.
    """

    suffix: str
    write: Callable[[Path, _Value, str, int], None]
    read: Callable[[Path, str], _Value | None]


class Cache:
    """Stores results under their keys. A damaged file only costs the time to measure again.

    Args:
        folder: The diff's folder. Without it, results on the user's rows are not kept.
    """

    def __init__(self, folder: RunFolder | None = None) -> None:
        self._folder = folder
        self._own_folder = cache_folder(folder) if folder else None
        self._shared_folder = Path(constants.HF_ASSETS_CACHE, "curlora")
        self._used: set[Path] = set()

    def fetch(
        self, key: str, is_shared: bool, kind: FileFormat[_Value], compute: Callable[[], _Value]
    ) -> _Value:
        """Return the stored result, or compute and store it.

        Args:
            key: A hash of everything that the result depends on.
            is_shared: Whether the request holds none of the user's text.
            kind: How the result is stored.
            compute: Computes the result. Under torchrun, every process calls it together.
        """
        stored = self.find(key, is_shared, kind)
        if stored is not None:
            return stored
        file = self._file(key, is_shared, kind.suffix)
        if file and self._folder and not is_shared:
            runtime().once(partial(ownership.claim, self._folder, [file]))
        value = compute()
        if file:
            with suppress(StorageError):
                runtime().once(partial(kind.write, file, value, key, _PRIVATE))
        return value

    def find(self, key: str, is_shared: bool, kind: FileFormat[_Value]) -> _Value | None:
        """Return the stored result, or None. `fetch` explains the arguments."""
        file = self._file(key, is_shared, kind.suffix)
        if file:
            self._used.add(file)
            with suppress(InputError, OSError):
                return runtime().once(partial(kind.read, file, key))
        return None

    def _file(self, key: str, is_shared: bool, suffix: str) -> Path | None:
        """Return where a result is kept, or None if it is not to be kept."""
        if is_shared:
            return self._shared_folder / f"built-in-{key}{suffix}"
        return self._own_folder / f"{key}{suffix}" if self._own_folder else None

    @in_first_process
    def delete_unused_files(self) -> None:
        """Delete the results in the diff's own folder that this command did not need.

        This also deletes what earlier releases left in the shared cache, since that included
        answers to users' own rows.
        """
        for folder in filter(None, (self._own_folder, self._shared_folder)):
            found = [file for file in folder.glob("*") if _KEY.fullmatch(file.stem)]
            with suppress(StorageError):
                ownership.delete(RunFolder(folder), set(found) - self._used)


def _write_replies(file: Path, replies: list[Reply], key: str, mode: int) -> None:
    rows = [json.dumps(asdict(reply)) for reply in replies]
    files.write_columns(file, {"reply": rows}, key, mode)


def _read_replies(file: Path, key: str) -> list[Reply] | None:
    table = files.read_table(file, key)
    if table is None:
        return None
    return [Reply(**json.loads(row)) for row in table["reply"].to_pylist()]


def _write_report(file: Path, report: WeightReport, key: str, mode: int) -> None:
    files.write_columns(file, {"report": [json.dumps(asdict(report))]}, key, mode)


def _read_report(file: Path, key: str) -> WeightReport | None:
    table = files.read_table(file, key)
    return None if table is None else WeightReport(**json.loads(table["report"][0].as_py()))


def _read_drift(file: Path, key: str) -> Drift | None:
    table = files.read_table(file, key)
    return None if table is None else files.as_windows(table, Drift)


def _read_predictions(file: Path, key: str) -> Predictions | None:
    table = files.read_table(file, key)
    return None if table is None else files.as_predictions(table)


def _write_states(file: Path, states: Tensor, key: str, mode: int) -> None:
    Snapshot({"hidden": states}, {"key": key}).write(file, mode)


def _read_states(file: Path, key: str) -> Tensor | None:
    stored = Snapshot.read(file)
    return stored.tensors["hidden"] if stored.notes.get("key") == key else None


REPLIES = FileFormat(".parquet", _write_replies, _read_replies)
WEIGHT_REPORT = FileFormat(".parquet", _write_report, _read_report)
DRIFT = FileFormat(".parquet", files.write_windows, _read_drift)
PREDICTIONS = FileFormat(".parquet", files.write_predictions, _read_predictions)
HIDDEN_STATES = FileFormat(".safetensors", _write_states, _read_states)
