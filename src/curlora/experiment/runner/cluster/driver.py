"""Hand runs to Ray, and store what comes back. Ray decides where and when each one runs."""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from curlora.config.schema import MIXED
from curlora.config.user_code.files import files_beside
from curlora.errors import InputError
from curlora.experiment.runner.cluster.worker import ChangedFiles, Shipment, dtype_here, run_here
from curlora.experiment.runner.execution import Executor, PendingRuns, status_line
from curlora.store.run_records import RunInfo

_ATTEMPTS = 4


class RayExecutor(Executor):
    """Executes each run as a Ray task, and resubmits a run whose worker is lost.

    Args:
        device: The value of `--device`, which applies to the workers.
        cpus: The CPUs that each run gets.
        gpus: The GPUs that each run gets.
    """

    def __init__(self, device: str, cpus: int, gpus: float) -> None:
        super().__init__("cpu")  # here the model is only checked
        self._worker_device = "cpu" if device == "auto" and not gpus else device
        self._cpus = cpus
        self._task_options: dict[str, Any] = {
            "num_cpus": cpus,
            "num_gpus": gpus,
            "max_retries": 0,
            # A reused worker would keep its model, and its first GPU, which Ray counts as free.
            "max_calls": 1 if gpus else 0,
        }
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if not any(
            offer.get("CPU", 0) >= cpus and offer.get("GPU", 0) >= gpus for offer in node_resources
        ):
            raise InputError(
                f"--ray: no machine in the cluster has {cpus} CPUs and {gpus:g} GPUs. Lower "
                "--cpus-per-run or --gpus-per-run, or add a machine."
            )

    def dtype(self, wanted: str) -> str:
        """Return the dtype for the setting `wanted`, asking a worker if its hardware decides."""
        if wanted != MIXED and (wanted != "auto" or self._worker_device == "cpu"):
            return wanted
        try:
            return str(ray.get(self._remote(dtype_here).remote(wanted, self._worker_device)))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def environment(self) -> dict[str, str]:
        """Return the workers' device and thread count, for the manifest."""
        return {"device": f"{self._worker_device}, through Ray", "threads": str(self._cpus)}

    def execute(self, pending: PendingRuns) -> Iterator[RunInfo]:
        """Submit the pending runs to Ray, and yield each run's record as it ends.

        Each finished stage is written to the run folder as it arrives. A run whose worker is lost
        resumes on another, and fails after four attempts.
        """
        resources = pending.resources
        content = (resources.files, resources.inputs, pending.runs, pending.settings)
        shipment = ray.put(Shipment.of(content, _paths_to_ship(pending)))
        # A worker waits for a stage to arrive here before it starts on the next.
        task = self._remote(run_here).options(_generator_backpressure_num_objects=1)

        def submit(index: int) -> Any:
            """Start the run with this index on a worker, sending the files that it has so far."""
            so_far = ChangedFiles(pending.folder.run_path(pending.runs[index][1].id)).changes()
            return task.remote(shipment, index, so_far, self._worker_device, self._cpus)

        running = {submit(index): index for index in range(len(pending.runs))}
        lost_workers: Counter[int] = Counter()
        started: dict[int, float] = {}
        while running:
            stream: Any = ray.wait(list(running), num_returns=1)[0][0]
            index = running[stream]
            info = pending.runs[index][1]
            started.setdefault(index, time.perf_counter())
            try:
                arrived: Any = ray.get(next(stream))
                message, changes = arrived
                changes.apply(pending.folder.run_path(info.id))
                if message:
                    pending.progress.say(f"{info.title}: {message}")
                continue
            except StopIteration:
                info = pending.folder.run_info(info.id) or info
            except RayError as error:
                lost_workers[index] += 1
                if lost_workers[index] < _ATTEMPTS:
                    pending.progress.say(
                        f"{info.title}: its worker was lost, so another takes over."
                    )
                    running[submit(index)] = running.pop(stream)
                    continue
                reason = str(error).strip().splitlines()[-1]
                info.status, info.problem = "failed", f"{_ATTEMPTS} workers gave out: {reason}"
                pending.folder.write_run_info(info)
            del running[stream]
            ended = len(pending.runs) - len(running)
            seconds = time.perf_counter() - started[index]
            pending.progress.say(status_line(info, ended, len(pending.runs), seconds))
            yield info

    def _remote(self, function: Any) -> Any:
        """Wrap a function as a Ray task that requests one run's CPUs and GPUs."""
        return ray.remote(**self._task_options)(function)


def _paths_to_ship(pending: PendingRuns) -> dict[Path, list[Path]]:
    """Return the local paths that workers need, each with the files to send for it.

    Those are the model, any `start_from`, and users' code with the files that it imports.
    """
    methods = [run.method for run, _ in pending.runs]
    folders = {pending.resources.files.folder, *(method.start_from for method in methods)}
    code = {
        *(each.file for method in methods for each in method.users_classes),
        *(task.metric_function[0] for task in pending.settings.tasks if task.metric_function),
    }
    shipped = {folder: list(folder.iterdir()) for folder in folders if folder}
    return shipped | {file: [file, *files_beside(file).values()] for file in code if file}
