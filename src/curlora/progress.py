"""The interface through which long work reports its progress."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

Advance = Callable[[int], None]


def ignore(_: int) -> None:
    """An `Advance` that does nothing."""


class Progress:
    """Reports nothing. Subclasses show progress in a terminal or send it to trackers."""

    def say(self, message: str) -> None:
        """Print a line that stays on the screen."""

    @contextmanager
    def activity(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        """Show a bar of `total` units. Call what this yields with each amount finished."""
        yield ignore

    @contextmanager
    def run(self, name: str, settings: Mapping[str, Any]) -> Iterator[None]:
        """Attribute everything that is `measured` inside the context to this run."""
        yield

    def measured(self, step: int, values: Mapping[str, float]) -> None:
        """Log losses or scores, after `step` of the run's steps."""


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
