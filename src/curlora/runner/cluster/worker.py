"""One run on a Ray worker, in a scratch folder whose changes go back after each stage."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from curlora.engine.loading import choose_device, choose_dtype, quiet_libraries
from curlora.progress import Progress
from curlora.records.folder import RunFolder
from curlora.runner.cluster.mirror import Changes, Watcher
from curlora.runner.cluster.shipment import Shipment
from curlora.runner.execution import Work, advance_run
from curlora.runner.workbench import Workbench

# Ray gives a worker run after run, and these keep the model loaded between them.
_unpacked: dict[str, tuple[TemporaryDirectory[str], Work]] = {}


def dtype_here(wanted: str, device: str) -> str:
    return choose_dtype(wanted, choose_device(device))


def run_here(
    shipment: Shipment, index: int, so_far: Changes, device: str, threads: int
) -> Iterator[tuple[str | None, Changes]]:
    """Yields what there is to tell, and to store: as the run starts, after each stage, and last."""
    yield "started", Changes({}, [])
    torch.set_num_threads(threads)
    work = _work(shipment, device)
    run, planned = work.runs[index]
    path, info = work.folder.run_path(planned.id), planned.model_copy()
    shutil.rmtree(path, ignore_errors=True)
    so_far.apply(path)
    watcher = Watcher(path)
    watcher.changes()
    with quiet_libraries():
        for number, _ in enumerate(advance_run(work, run, info), start=1):
            yield f"stage {number} of {len(info.stages)} is done", watcher.changes()
    yield None, watcher.changes()
    for stage in work.folder.stages(info)[1:]:  # stage 0 stays, for the next run to copy
        shutil.rmtree(stage.path, ignore_errors=True)


def _work(shipment: Shipment, device: str) -> Work:
    if shipment.id not in _unpacked:
        _unpacked.clear()
        scratch = TemporaryDirectory(prefix="curlora-")
        files, inputs, anchors, runs, settings = shipment.unpack(Path(scratch.name, "shipped"))
        bench = Workbench(files, inputs, device, anchors)
        # Only whole stages go back to the driver, so a checkpoint would be of no use.
        settings = settings.model_copy(update={"checkpoint_seconds": float("inf")})
        work = Work(bench, runs, RunFolder(Path(scratch.name)), settings, Progress())
        _unpacked[shipment.id] = (scratch, work)
    return _unpacked[shipment.id][1]
