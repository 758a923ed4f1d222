"""Carry out one run on a Ray worker, and move its files to and from the driver."""

import io
import pickle
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import ray
import torch
from ray.cloudpickle import CloudPickler

from curlora.data.saved_weights import ADAPTER_WEIGHTS
from curlora.experiment.runner.execution import PendingRuns, advance_run
from curlora.experiment.runner.resources import RunResources
from curlora.model.hardware import choose_device, choose_dtype, refuse_slow_dtype
from curlora.model.loading import quiet_libraries
from curlora.progress import Progress
from curlora.store.files import write_atomically
from curlora.store.folder import RunFolder

_UNSAFE_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack")  # never loaded


@dataclass(frozen=True)
class Shipment:
    """What a worker needs of an experiment, with copies of the local files that it names.

    It is pickled, as Ray does with everything that it sends to its own workers, and never stored.
    """

    id: str
    content: bytes
    files: dict[str, Any]
    """A reference in Ray's store to each file's bytes, by its place on the worker."""

    @classmethod
    def of(cls, content: object, paths: dict[Path, list[Path]]) -> "Shipment":
        """Pickle `content` for the workers, and put the files that `paths` lists in Ray's store.

        Each of `paths` that occurs in `content` is pickled as a placeholder, for `unpack` to
        resolve.
        """
        places = {path: f"{number}/{path.absolute().name}" for number, path in enumerate(paths)}
        files = {}
        for number, (path, candidates) in enumerate(paths.items()):
            for file in candidates:
                is_read = file.suffix not in _UNSAFE_WEIGHTS or file.name in ADAPTER_WEIGHTS
                if file.is_file() and is_read:
                    name = file.absolute().relative_to(path.absolute().parent)
                    files[f"{number}/{name.as_posix()}"] = ray.put(file.read_bytes())

        class Packer(CloudPickler):
            def persistent_id(self, value: object) -> str | None:
                """Return a shipped path's place on the worker, or None for any other value."""
                return places.get(value) if isinstance(value, Path) else None

        buffer = io.BytesIO()
        packer: Any = Packer
        packer(buffer).dump(content)
        return cls(uuid4().hex, buffer.getvalue(), files)

    def unpack(self, folder: Path) -> Any:
        """Write the shipped files under `folder`, and return the content with paths to them."""
        for name, reference in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(ray.get(reference))

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, place: str) -> Path:
                """Return the path of a shipped file's copy on this worker."""
                return folder / place

        return Unpacker(io.BytesIO(self.content)).load()


@dataclass(frozen=True)
class Changes:
    """The files of a run's folder that were written or removed, by relative path."""

    written: dict[str, bytes]
    removed: list[str]

    def apply(self, folder: Path) -> None:
        """Write the changed files into `folder`, and delete the removed ones."""
        # JSON files mark the other files as complete, and run.json the stages, so they go last.
        for name in sorted(self.written, key=lambda n: (n.endswith(".json"), n == "run.json")):
            write_atomically(folder / name, self.written[name])
        for name in self.removed:
            (folder / name).unlink(missing_ok=True)


class ChangedFiles:
    """Tracks which files of a folder have changed, so that only those are sent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[str, tuple[int, int]] = {}

    def changes(self) -> Changes:
        """Return the changes since the last call. The first call returns every file."""
        files = (file for file in self._folder.rglob("*") if file.is_file())
        stats = {file.relative_to(self._folder).as_posix(): file.stat() for file in files}
        before = self._seen
        self._seen = {name: (stat.st_ino, stat.st_mtime_ns) for name, stat in stats.items()}
        changed = (name for name, stamp in self._seen.items() if before.get(name) != stamp)
        written = {name: (self._folder / name).read_bytes() for name in changed}
        return Changes(written, [name for name in before if name not in self._seen])


# Ray gives a CPU worker run after run, and these keep the model loaded between them.
_unpacked: dict[str, tuple[TemporaryDirectory[str], PendingRuns]] = {}


def dtype_here(wanted: str, device: str) -> str:
    """Return the dtype that the setting `wanted` resolves to on this worker's `device`."""
    chosen_device = choose_device(device)
    refuse_slow_dtype(wanted, chosen_device)
    return choose_dtype(wanted, chosen_device)


def run_here(
    shipment: Shipment, index: int, so_far: Changes, device: str, threads: int
) -> Iterator[tuple[str | None, Changes]]:
    """Execute one run on this Ray worker, in a scratch folder.

    Args:
        shipment: The experiment and its files.
        index: The run's position among the pending runs.
        so_far: The files that the driver already has for this run, from which it resumes.
        device: The device to train on.
        threads: The number of CPU threads for torch.
    Yields:
        A progress message and the changed files: at the start, after each stage, and at the end,
        where the message is None.
    """
    yield "started", Changes({}, [])
    torch.set_num_threads(threads)
    pending = _pending_runs(shipment, device)
    run, planned = pending.runs[index]
    path = pending.folder.run_path(planned.id)
    info = planned.model_copy()
    shutil.rmtree(path, ignore_errors=True)
    so_far.apply(path)
    watcher = ChangedFiles(path)
    watcher.changes()
    with quiet_libraries():
        for number, _ in enumerate(advance_run(pending, run, info), start=1):
            yield f"stage {number} of {len(info.stages)} is done", watcher.changes()
    yield None, watcher.changes()
    for stage in pending.folder.stages(info)[1:]:  # stage 0 stays, for the next run to copy
        shutil.rmtree(stage.path, ignore_errors=True)


def _pending_runs(shipment: Shipment, device: str) -> PendingRuns:
    """Return a shipment's runs, unpacking it only once so that this worker keeps its model."""
    if shipment.id not in _unpacked:
        _unpacked.clear()
        scratch = TemporaryDirectory(prefix="curlora-")
        files, inputs, runs, settings = shipment.unpack(Path(scratch.name, "shipped"))
        resources = RunResources(files, inputs, device)
        # Only whole stages go back to the driver, so a checkpoint would be of no use.
        settings = settings.model_copy(update={"checkpoint_seconds": float("inf")})
        pending = PendingRuns(resources, runs, RunFolder(Path(scratch.name)), settings, Progress())
        _unpacked[shipment.id] = (scratch, pending)
    return _unpacked[shipment.id][1]
