"""The command line. Exit codes: 0 done, 1 a run failed, 2 bad input, 3 a check failed.

Commands import what they need when they run, so that `--help` answers at once.
"""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Exit, Option, Typer

from curlora.cli.experiments import add, amend, check, evaluate, init, run, schema
from curlora.cli.fine_tunes import diff, repair
from curlora.cli.results import export, gate, predict, report, score
from curlora.errors import InputError, LostProcessError, StorageError
from curlora.render.escaping import escape_control_characters

app = Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    diff,
    repair,
    run,
    add,
    amend,
    check,
    init,
    schema,
    report,
    score,
    evaluate,
    predict,
    export,
    gate,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("curlora-continual-eval"))
        raise Exit


@app.callback()
def _root(
    _: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Measure what a language model learns and forgets as it is fine-tuned task after task."""


class _Stopped(BaseException):
    """Raised on Ctrl-C or SIGTERM. Its argument is the signal's number."""


def _raise_stopped(number: int, _: object) -> NoReturn:
    raise _Stopped(number)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and turn expected errors and signals into messages and exit codes.

    Args:
        arguments: The command-line arguments. By default those in `sys.argv`.
    """
    if arguments is None:  # so the process is ours
        _collect_garbage_less_often()
    rank = _torchrun_rank()
    previous = {
        number: signal.signal(number, _raise_stopped) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        with _join_process_group(rank, sys.argv[1:] if arguments is None else arguments):
            app(arguments, prog_name="curlora")
    except SystemExit as exit_request:
        if exit_request.code == 2 and not rank:
            _mark_refused(sys.argv[1:] if arguments is None else arguments)
        raise
    except LostProcessError as error:
        _exit_with_message(f"error: {error}", 1)
    except (InputError, StorageError) as error:
        if rank:  # the first process has it too, and torchrun must not stop that one early
            raise SystemExit from None
        _exit_with_message(f"error: {error}", 2 if isinstance(error, InputError) else 1)
    except _Stopped as stopped:
        if rank:
            raise SystemExit(128 + stopped.args[0]) from None
        _exit_with_message(
            "Stopped. Run the same command to go on from here.", 128 + stopped.args[0]
        )
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _collect_garbage_less_often() -> None:
    """Spare Python's full passes over the objects of torch and Transformers, which all stay alive.

    There would be six while they are imported and more on exit, which take two seconds in all.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 200)
    atexit.register(gc.freeze)


def _mark_refused(arguments: Sequence[str]) -> None:
    """Record in the `--out` folder that the command's options could not be parsed.

    This keeps `gate` from passing the folder's older results.
    """
    from curlora.store.folder import RunFolder
    from curlora.store.last_command import record_refusal

    if not arguments or arguments[0] not in ("diff", "run", "add", "evaluate", "score"):
        return
    words = [part for word in arguments for part in word.split("=", 1)]
    for option, value in pairwise(words):
        if option == "--out":
            record_refusal(RunFolder(Path(value).expanduser()))


def _torchrun_rank() -> int | None:
    """Return this process's rank, if torchrun started it as one of several."""
    variable = "TORCHELASTIC_RUN_ID"
    if variable not in os.environ or os.environ["WORLD_SIZE"] == "1":
        return None
    import psutil

    # A command started by one rank of a training script inherits the variable, but runs alone.
    with suppress(psutil.Error):
        if variable not in psutil.Process(os.getppid()).environ():
            return int(os.environ["RANK"])
    print("torchrun did not start this command itself, so it works alone.", file=sys.stderr)
    return None


def _join_process_group(rank: int | None, arguments: Sequence[str]) -> AbstractContextManager[None]:
    """Return a context that joins torchrun's process group, for `run`, `diff` and `evaluate`.

    Without torchrun the context does nothing. For other commands, every rank but 0 exits here.
    """
    if rank is not None and {"run", "diff", "evaluate"}.intersection(arguments[:1]):
        from curlora.model.distributed import joined

        return joined()
    if rank:  # the first process carries out any other command alone
        raise SystemExit
    return nullcontext()


def _exit_with_message(message: str, code: int) -> NoReturn:
    print(escape_control_characters(message), file=sys.stderr)
    raise SystemExit(code)
