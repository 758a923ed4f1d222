"""Carry out runs on this machine, one after another. One that fails does not stop the rest."""

import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from curlora.config import Run
from curlora.config.schema import ExperimentFile
from curlora.config.user_code.tracebacks import error_place, users_traceback
from curlora.errors import InputError, LostProcessError, StorageError
from curlora.experiment.runner.protocol import run_protocol
from curlora.experiment.runner.resources import RunResources
from curlora.experiment.runner.trained import Trained
from curlora.model.hardware import choose_device, refuse_slow_dtype
from curlora.model.tensors import DivergedError, is_out_of_memory
from curlora.progress import Progress, duration
from curlora.runtime import runtime
from curlora.store import ownership
from curlora.store.files import write_atomically
from curlora.store.folder import RunFolder
from curlora.store.run_records import RunInfo
from curlora.store.writer import RunWriter


@dataclass(frozen=True)
class PendingRuns:
    """The runs that have yet to end, and everything that they need."""

    resources: RunResources
    runs: Sequence[tuple[Run, RunInfo]]
    folder: RunFolder
    settings: ExperimentFile
    progress: Progress


class Executor:
    """Carries out runs on this machine. `RayExecutor` overrides it for a cluster."""

    def __init__(self, device: str) -> None:
        self.device = device

    def dtype(self, wanted: str) -> str:
        """Return the `dtype` setting to use, raising `InputError` if it is too slow on the device.

        Here `wanted` is returned unchanged. A cluster's executor resolves it on a worker.
        """
        refuse_slow_dtype(wanted, choose_device(self.device))
        return wanted

    def environment(self) -> dict[str, str]:
        """Return entries that override the manifest's environment. A local executor has none."""
        return {}

    def execute(self, pending: PendingRuns) -> Iterator[RunInfo]:
        """Execute the pending runs one after another, and yield each run's record as it ends."""
        slow_runs = sum(run.method.spec.changes_model for run, _ in pending.runs)
        slow_seconds = []
        for number, (run, info) in enumerate(pending.runs, start=1):
            started = time.perf_counter()
            for _ in advance_run(pending, run, info):
                pass
            seconds = time.perf_counter() - started
            line = status_line(info, number, len(pending.runs), seconds)
            if run.method.spec.changes_model:
                slow_seconds.append(seconds)
                left = slow_runs - len(slow_seconds)
                if left:
                    seconds_left = left * sum(slow_seconds) / len(slow_seconds)
                    line += f"; about {duration(seconds_left)} to go"
            pending.progress.say(line)
            yield info


def advance_run(pending: PendingRuns, run: Run, info: RunInfo) -> Iterator[int]:
    """Train and evaluate one run, yielding each stage's number as it finishes.

    Args:
        pending: The shared model, data, folder and settings.
        run: The method, seed and task order.
        info: The run's plan. Its status is set to done, diverged or failed, and is saved. A
            failure's traceback goes to error.txt. Only storage errors and lost processes are
            raised.
    """
    resources, folder, settings = pending.resources, pending.folder, pending.settings
    progress = pending.progress
    error_file = folder.error_file(info.id)
    once = runtime().once
    once(partial(ownership.delete, folder, [error_file]))
    try:
        with (
            runtime().failing_together(),
            progress.run(info.id, {"seed": info.seed, **info.settings}),
        ):
            evaluator = resources.evaluator(run.method, progress)
            writer = RunWriter(
                folder,
                info,
                settings.store_text,
                settings.keep_weights,
                progress,
                resources.evaluations,
            )
            with Trained(
                resources, run, evaluator.tasks, writer, settings.checkpoint_seconds
            ) as weights:
                yield from run_protocol(info, weights, evaluator, writer)
        info.status = "done"
    except DivergedError as error:
        info.status, info.problem = "diverged", str(error)
    except (StorageError, LostProcessError):
        raise
    except Exception as error:
        info.status, info.problem = "failed", _failure_reason(error, settings.store_text)
        if run.method.users_classes and error_place(error):
            info.problem = f"{error_place(error)}: {info.problem}"
            progress.say(users_traceback(error))
        frames = [*traceback.format_tb(error.__traceback__), getattr(error, "remote_frames", "")]
        message = traceback.format_exception_only(error) if settings.store_text else []
        once(partial(write_atomically, error_file, "".join([*frames, *message])))
    once(partial(folder.write_run_info, info))


def status_line(info: RunInfo, number: int, runs: int, seconds: float) -> str:
    """Return the progress line for the `number`th of `runs` runs, which ended after `seconds`."""
    problem = f" ({info.problem})" if info.problem else ""
    return f"[{number}/{runs}] {info.title}: {info.status} in {duration(seconds)}{problem}"


def _failure_reason(error: Exception, may_quote: bool) -> str:
    """Return a short explanation of the error that made a run fail.

    An unexpected error's message may contain users' text, so it is included only if `may_quote`.
    """
    if isinstance(error, InputError):
        return str(error)
    if is_out_of_memory(error):
        return (
            "out of memory, even one row at a time. Set `model.gradient_checkpointing: true`, or "
            "lower `max_length` or the perplexity window"
        )
    message = ": " + str(error).strip().partition("\n")[0] if may_quote else ""
    return f"{type(error).__name__}{message}; the run's error.txt has the details"
