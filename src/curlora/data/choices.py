"""The options of multiple-choice rows, and which one is right."""

from collections.abc import Callable
from string import ascii_lowercase
from typing import Any

from curlora.data.cells import (
    CellError,
    cell_structure,
    cell_text,
    label_key,
    label_spelling,
    shortened,
)
from curlora.data.labels import Labels, read_spellings
from curlora.data.readers.base import Table
from curlora.experiment import Task

Options = tuple[str, ...]


def read_choices(columns: list[str], table: Table) -> list[Options]:
    if len(columns) == 1:
        choices = table.read(columns[0], "choices", _options_in)
    else:
        cells = zip(*(table.read(name, "choices", cell_text) for name in columns), strict=True)
        choices = [_without_empty_end(options) for options in cells]
    for row, options in enumerate(choices):
        blanks = [number for number, option in enumerate(options) if not option.strip()]
        if blanks or len(options) < 2:
            column = columns[min([*blanks, len(options), len(columns) - 1])]
            problem = "has an empty choice" if blanks else "leaves fewer than two choices"
            raise table.error(row, column, f"{problem}. Fill it in, or delete the row.")
    return choices


def _options_in(cell: Any) -> Options:
    options = cell_structure(cell)
    if isinstance(options, dict):
        options = options.get("text")  # as ARC and CommonsenseQA have them
    if not isinstance(options, list | tuple):
        raise CellError('is not a list. Write ["a", "b"], or name a column for each choice.')
    return tuple(map(cell_text, options))


def _without_empty_end(options: Options) -> Options:
    while options and not options[-1].strip():
        options = options[:-1]
    return options


def _by_text(label: str, options: Options) -> int:
    for same in (label_spelling, label_key):
        spelled = [same(option) for option in options]
        if same(label) in spelled:
            return spelled.index(same(label))
    return -1


def _by_letter(label: str, _: Options) -> int:
    letter = label.strip("().").lower()
    return ascii_lowercase.find(letter) if len(letter) == 1 else -1


def _by_number(first: int) -> Callable[[str, Options], int]:
    return lambda label, _: int(label) - first if label.isdecimal() and len(label) < 9 else -1


_READINGS = {
    "the choices' texts": _by_text,
    "letters": _by_letter,
    "numbers from 0": _by_number(0),
    "numbers from 1": _by_number(1),
}
_REMEDY = "`labels` can give each value a letter, like {1: A, 2: B}."


def read_right_choices(task: Task, table: Table, choices: list[Options]) -> Labels:
    """The whole column is read in one way, so that "2" never means two things."""
    labels, readings = read_spellings(task, table), _READINGS
    if task.labels:
        letters = {label_key(value): letter for value, letter in task.labels.items()}
        labels = [letters.get(label_key(label), label) for label in labels]
        readings = {"letters": _by_letter}
    fits = {}
    for way, position in readings.items():
        picked: list[str] = []
        for label, options in zip(labels, choices, strict=True):
            if label and not 0 <= (index := position(label, options)) < len(options):
                break
            picked.append(label and options[index])
        fits[way] = picked
    best = max(fits, key=lambda way: len(fits[way]))
    if (row := len(fits[best])) < len(labels):
        raise table.error(
            row,
            task.label,
            f'holds "{shortened(labels[row])}", which picks none of the {len(choices[row])} '
            f"choices when labels are {best}. Correct it. {_REMEDY}",
        )
    others = [way for way in fits if len(fits[way]) == len(labels) and fits[way] != fits[best]]
    notices = [
        f"{table.origin}: read the labels as {best}, though they could be {way}. {_REMEDY}"
        for way in others
    ]
    return Labels(fits[best], notices)
