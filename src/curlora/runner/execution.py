"""Carry out runs on this machine. One that fails does not stop the rest."""

import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from curlora.config import Run
from curlora.config.schema import ExperimentFile
from curlora.errors import InputError, StorageError
from curlora.model.tensors import DivergedError, is_out_of_memory
from curlora.progress import Progress, duration
from curlora.runner.protocol import Protocol
from curlora.runner.resources import RunResources
from curlora.store.files import write_atomically
from curlora.store.folder import RunFolder
from curlora.store.types import RunInfo


@dataclass(frozen=True)
class PendingRuns:
    """Runs that have yet to end, and all that they need."""

    bench: RunResources
    runs: Sequence[tuple[Run, RunInfo]]
    folder: RunFolder
    settings: ExperimentFile
    progress: Progress


class Executor:
    """Where runs are carried out: here, one after another."""

    def __init__(self, device: str) -> None:
        self.device = device

    def dtype(self, wanted: str) -> str:
        """The dtype that the runs will have, if this machine is not the one to decide it."""
        return wanted

    def environment(self) -> dict[str, str]:
        """What differs from this process, for the record."""
        return {}

    def execute(self, work: PendingRuns) -> Iterator[RunInfo]:
        """Yields each run as it ends."""
        slow_runs = sum(run.method.spec.changes_model for run, _ in work.runs)
        slow_seconds = []
        for number, (run, info) in enumerate(work.runs, start=1):
            started = time.perf_counter()
            for _ in advance_run(work, run, info):
                pass
            seconds = time.perf_counter() - started
            line = ending(info, number, len(work.runs), seconds)
            if run.method.spec.changes_model:
                slow_seconds.append(seconds)
                if left := slow_runs - len(slow_seconds):
                    line += (
                        f"; about {duration(left * sum(slow_seconds) / len(slow_seconds))} to go"
                    )
            work.progress.say(line)
            yield info


def advance_run(work: PendingRuns, run: Run, info: RunInfo) -> Iterator[None]:
    """Bring one run to its end, pausing after each stage. `info` records how it ended."""
    folder, progress = work.folder, work.progress
    error_file = folder.run_path(info.id) / "error.txt"
    error_file.unlink(missing_ok=True)
    try:
        with progress.run(info.id, {"seed": info.seed, **info.settings}):
            protocol = Protocol(work.bench, run, info, folder, work.settings, progress)
            yield from protocol.stage_by_stage()
        info.status = "done"
    except DivergedError as error:
        info.status, info.problem = "diverged", str(error)
    except StorageError:
        raise
    except Exception as error:
        info.status, info.problem = "failed", _reason(error, work.settings.store_text)
        frames = traceback.format_tb(error.__traceback__)
        words = traceback.format_exception_only(error) if work.settings.store_text else []
        write_atomically(error_file, "".join([*frames, *words]))
    folder.write_run_info(info)


def ending(info: RunInfo, number: int, runs: int, seconds: float) -> str:
    problem = f" ({info.problem})" if info.problem else ""
    return f"[{number}/{runs}] {info.title}: {info.status} in {duration(seconds)}{problem}"


def _reason(error: Exception, may_quote: bool) -> str:
    if isinstance(error, InputError):
        return str(error)
    if is_out_of_memory(error):
        return (
            "out of memory, even one row at a time. Set `model.gradient_checkpointing: true`, or "
            "lower `max_length` or the perplexity window"
        )
    message = ": " + str(error).strip().partition("\n")[0] if may_quote else ""
    return f"{type(error).__name__}{message}; the run's error.txt has the details"
