"""Put the names that users wrote into messages, and find a name that is not taken."""

from collections.abc import Sequence


def shorten(text: str) -> str:
    """Return `text` cut to at most 60 characters for a message, ending in "..." if it was cut."""
    return text if len(text) <= 60 else f"{text[:57]}..."


def format_names(names: list[str]) -> str:
    """Join names with commas for a message.

    Args:
        names: The first 12 are shown, each cut to 60 characters, and the rest are counted.
    """
    more = f" and {len(names) - 12:,} more" if len(names) > 12 else ""
    return ", ".join(map(shorten, names[:12])) + more


def unused_name(name: str, taken: Sequence[str]) -> str:
    """Return `name` or, if it is in `taken`, the first free one of `name-2`, `name-3` and so on."""
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name}-{number}"
    return candidate
