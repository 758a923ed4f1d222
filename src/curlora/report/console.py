"""Consoles that treat users' text as text, and survive any encoding."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from rich import progress as bars
from rich.console import Console

from curlora.progress import Advance, Progress, duration

_PIPED_WIDTH = 120


def console_for(stream: TextIO) -> Console:
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    width = None if stream.isatty() or "COLUMNS" in os.environ else _PIPED_WIDTH
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=width)


def stdout() -> Console:
    return console_for(sys.stdout)


def stderr() -> Console:
    return console_for(sys.stderr)


_SECONDS_BETWEEN_LINES = 20


def terminal_progress() -> Progress:
    console = stderr()
    return Bars(console) if console.is_interactive else Lines(console)


class Lines(Progress):
    def __init__(self, console: Console) -> None:
        self._console = console

    def say(self, message: str) -> None:
        self._console.print(message, soft_wrap=not self._console.is_terminal)

    @contextmanager
    def activity(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        started = told = time.monotonic()
        first = done

        def advance(amount: int) -> None:
            nonlocal done, told
            done, now = done + amount, time.monotonic()
            if now - told >= _SECONDS_BETWEEN_LINES and first < done < total:
                left = (now - started) * (total - done) / (done - first)
                self.say(f"{title}: {done / total:.0%}, {duration(left)} left")
                told = now

        yield advance
        if (seconds := time.monotonic() - started) >= 1:
            self.say(f"{title}: took {duration(seconds)}")


class Bars(Lines):
    @contextmanager
    def activity(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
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
            bar = display.add_task(title, total=total, completed=done)
            yield lambda amount: display.advance(bar, amount)
