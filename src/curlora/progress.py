"""How long work tells of itself. This base class stays silent."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

Advance = Callable[[int], None]


def ignore(_: int) -> None:
    """An `Advance` for work that nobody watches."""


class Progress:
    def say(self, message: str) -> None:
        """A line that stays on the screen."""

    @contextmanager
    def activity(self, title: str, total: int, done: int = 0) -> Iterator[Advance]:
        """One piece of work; call what this yields with each amount finished."""
        yield ignore

    @contextmanager
    def run(self, name: str, settings: Mapping[str, Any]) -> Iterator[None]:
        """One run, to which all that is `measured` meanwhile belongs."""
        yield

    def measured(self, step: int, values: Mapping[str, float]) -> None:
        """Losses or scores, after this many of the run's steps."""


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
