"""Carry out runs on this machine. One that fails does not stop the rest."""

import time
import traceback
from collections.abc import Callable, Sequence

from curlora.engine.failures import DivergedError, is_out_of_memory
from curlora.errors import InputError, StorageError
from curlora.experiment import CONTROLS, Run
from curlora.experiment.schema import ExperimentFile
from curlora.progress import Progress, duration
from curlora.records.atomic import write_atomically
from curlora.records.folder import RunFolder
from curlora.records.types import RunInfo
from curlora.runner.protocol import Protocol
from curlora.runner.workbench import Workbench


def execute_runs(
    bench: Workbench,
    runs: Sequence[tuple[Run, RunInfo]],
    folder: RunFolder,
    settings: ExperimentFile,
    progress: Progress,
    after_run: Callable[[RunInfo], None],
) -> None:
    slow_runs = sum(run.method.adapter not in CONTROLS for run, _ in runs)
    slow_seconds = []
    for number, (run, info) in enumerate(runs, start=1):
        started = time.perf_counter()
        execute_run(bench, run, info, folder, settings, progress)
        seconds = time.perf_counter() - started
        line = f"[{number}/{len(runs)}] {title(info)}: {info.status} in {duration(seconds)}"
        if info.problem:
            line += f" ({info.problem})"
        if run.method.adapter not in CONTROLS:
            slow_seconds.append(seconds)
            if left := slow_runs - len(slow_seconds):
                line += f"; about {duration(left * sum(slow_seconds) / len(slow_seconds))} to go"
        progress.say(line)
        after_run(info)


def execute_run(
    bench: Workbench,
    run: Run,
    info: RunInfo,
    folder: RunFolder,
    settings: ExperimentFile,
    progress: Progress,
) -> None:
    """Bring one run to its end, and record in `info` and the folder how it ended."""
    error_file = folder.run_path(info.id) / "error.txt"
    error_file.unlink(missing_ok=True)
    try:
        with bench.learner(run.method, run.seed) as learner:
            weights = learner.adapter.parameters().values()
            info.trainable_parameters = sum(weight.numel() for weight in weights)
            folder.write_run_info(info)
            stages = folder.stages(info)
            Protocol(bench, learner, run.method, stages, settings, progress, title(info)).run()
        info.status = "done"
    except DivergedError as error:
        info.status, info.problem = "diverged", str(error)
    except StorageError:
        raise
    except Exception as error:
        info.status, info.problem = "failed", _reason(error)
        write_atomically(error_file, traceback.format_exc())
    folder.write_run_info(info)


def title(info: RunInfo) -> str:
    return f"{info.method}, seed {info.seed}" + (f", order {info.order}" if info.order else "")


def _reason(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if is_out_of_memory(error):
        return (
            "out of memory, even one row at a time. Set `model.gradient_checkpointing: true`, or "
            "lower `max_length` or the perplexity window"
        )
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message}; the run's error.txt has the details"
