"""`{sweep: [a, b]}` in place of a value."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from curlora.experiment.document import Document, Key

Choice = dict[Key, Any]
"""One value for each sweep."""


def find_sweeps(document: Document) -> dict[Key, list[Any]]:
    sweeps = dict(_sweeps(document.values, ()))
    for key, values in sweeps.items():
        if not (key[0] in ("methods", "training") or (key[0] == "tasks" and "training" in key)):
            raise document.error(
                key, "only a method's settings and training settings can sweep. Give one value."
            )
        if not isinstance(values, list) or not values:
            raise document.error(key, "a sweep needs a list of values, like `{sweep: [8, 16]}`.")
        if any(value in values[:index] for index, value in enumerate(values)):
            raise document.error(key, "the sweep has a value twice. Remove one.")
    return sweeps


def _sweeps(value: Any, at: Key) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict) and list(value) == ["sweep"] and at:
        yield at, value["sweep"]
    elif isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _sweeps(item, (*at, part))


def choices(sweeps: dict[Key, list[Any]]) -> Iterator[Choice]:
    return (dict(zip(sweeps, values, strict=True)) for values in product(*sweeps.values()))


def chosen(value: Any, choice: Choice, at: Key = ()) -> Any:
    """`value`, found at the key `at`, with each sweep replaced by its chosen value."""
    if at in choice:
        return choice[at]
    if not any(key[: len(at)] == at for key in choice):
        return value
    if isinstance(value, dict):
        return {part: chosen(item, choice, (*at, part)) for part, item in value.items()}
    return [chosen(item, choice, (*at, index)) for index, item in enumerate(value)]
