"""The command line. Exit codes: 0 done, 1 a run failed, 2 bad input, 3 a check failed.

Commands import what they need when they run, so that `--help` answers at once.
"""

import signal
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

from typer import Exit, Option, Typer

from curlora.cli.experiments import add, check, evaluate, init, run, schema
from curlora.cli.fine_tunes import diff, repair
from curlora.cli.results import export, gate, predict, report, score
from curlora.errors import InputError, StorageError
from curlora.report.escaping import spelled_out

app = Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    diff,
    repair,
    run,
    add,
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
    """Ctrl-C or SIGTERM, with the signal's number."""


def _stop(number: int, _: object) -> NoReturn:
    raise _Stopped(number)


def main(arguments: Sequence[str] | None = None) -> None:
    previous = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        app(arguments, prog_name="curlora")
    except InputError as error:
        _leave(f"error: {error}", 2)
    except StorageError as error:
        _leave(f"error: {error}", 1)
    except _Stopped as stopped:
        _leave("Stopped. Run the same command to go on from here.", 128 + stopped.args[0])
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _leave(message: str, code: int) -> NoReturn:
    print(spelled_out(message), file=sys.stderr)
    raise SystemExit(code)
