"""The errors that reach users as a message instead of a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

WHERE_PATHS_START = (
    "Paths are relative to the experiment file or, if there is none, to the working folder."
)


class InputError(ValueError):
    """Something the user gave is wrong. The message says what, where, and how to fix it."""


class StorageError(OSError):
    """A result could not be written. What was stored before is intact."""


class LostProcessError(Exception):
    """Another of torchrun's processes has ended. What was stored before is intact."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of `choices`, or lists them if none is near."""
    options = list(choices)
    nearest = get_close_matches(word, options, n=1)
    if nearest:
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(options)}."
