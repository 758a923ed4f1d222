"""Write to the terminal: users' text as plain text, progress bars, and predictions."""

import csv
import io
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from curlora.progress import Advance, Progress, duration
from curlora.render.escaping import escape_control_characters, escape_formula, printable
from curlora.runtime import runtime

_PIPED_WIDTH = 120
_SECONDS_BETWEEN_LINES = 20


def stdout() -> Console:
    """Return a console on stdout, with no markup, that escapes what it cannot encode."""
    return _console_for(sys.stdout)


def terminal_progress() -> Progress:
    """Return a progress display on stderr: bars in a terminal, and plain lines in a log."""
    if runtime().rank:  # only rank 0 shows progress
        return Progress()
    console = _console_for(sys.stderr)
    return BarProgress(console) if console.is_interactive else LineProgress(console)


def _console_for(stream: TextIO) -> Console:
    """Return a console on `stream` that ignores markup and escapes what it cannot encode."""
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    width = None if stream.isatty() or "COLUMNS" in os.environ else _PIPED_WIDTH
    return _PlainConsole(file=stream, markup=False, emoji=False, highlight=False, width=width)


class _PlainConsole(Console):
    """A Rich console that prints control characters as escapes, so a terminal cannot obey them."""

    def render_str(self, text: str, **options: Any) -> Text:
        """Return a string as Rich text, with its control characters written as escapes.

        Rich calls this for every string that is printed, including those in tables.
        """
        return super().render_str(escape_control_characters(text), **options)


class LineProgress(Progress):
    """Shows progress in a log, as a line every 20 seconds and the time taken at the end."""

    def __init__(self, console: Console) -> None:
        self._console = console

    def say(self, message: str) -> None:
        """Print a message that stays on the screen."""
        self._console.print(message, soft_wrap=not self._console.is_terminal)

    @contextmanager
    def activity(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        """Yield a function to call with each amount of work finished, and print progress as lines.

        Args:
            title: The work's name, which starts each line.
            total: The number of units of work.
            done: The number of units that are already finished.
        """
        started = printed_at = time.monotonic()
        first = done

        def advance(amount: int) -> None:
            nonlocal done, printed_at
            done += amount
            now = time.monotonic()
            if now - printed_at >= _SECONDS_BETWEEN_LINES and first < done < total:
                left = (now - started) * (total - done) / (done - first)
                self.say(f"{title}: {done / total:.0%}, {duration(left)} left")
                printed_at = now

        yield advance
        seconds = time.monotonic() - started
        if seconds >= 1:
            self.say(f"{title}: took {duration(seconds)}")


class BarProgress(LineProgress):
    """Shows progress in a terminal, as a bar that disappears when the work ends."""

    @contextmanager
    def activity(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        """Show a progress bar, and yield a function to call with each amount of work finished.

        Args:
            title: The text beside the bar.
            total: The number of units of work.
            done: The number of units that are already finished.
        """
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeRemainingColumn(compact=True),
            bars.TextColumn("left"),
        )
        with bars.Progress(
            *columns,
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=300,
        ) as display:
            bar = display.add_task(printable(title), total=total, completed=done)
            yield lambda amount: display.advance(bar, amount)


def print_predictions(rows: list[tuple[str, dict[str, float]]], form: str) -> None:
    """Write predictions and their class probabilities to stdout, as CSV or JSON Lines.

    Args:
        rows: Each row's prediction and its class probabilities, which are empty for generated text.
        form: "csv" or "jsonl".
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # This is data, whatever the console's encoding.
    if form == "jsonl":
        for number, (prediction, by_class) in enumerate(rows, start=1):
            print(json.dumps({"row": number, "prediction": prediction, "probabilities": by_class}))
        return
    first = next((by_class for _, by_class in rows if by_class), {})  # a blank row has none
    classes = list(first) if len(first) > 1 else []
    header = ["row", "prediction"]
    if first:
        header.append("probability")
    header += [f"p({escape_control_characters(name)})" for name in classes]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(header)
    for number, (prediction, by_class) in enumerate(rows, start=1):
        likeliest = prediction or max(by_class, key=by_class.__getitem__, default="")
        names = [likeliest, *classes] if first else []
        shown = [f"{by_class[name]:.6f}" if by_class else "" for name in names]
        writer.writerow([number, escape_formula(escape_control_characters(prediction)), *shown])
