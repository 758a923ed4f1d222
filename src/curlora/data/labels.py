"""From a label column to class names."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_lowercase
from typing import Any

from curlora.config import TaskConfig
from curlora.data.cells import (
    CellError,
    cell_structure,
    cell_text,
    label_key,
    label_spelling,
    listed,
    shortened,
)
from curlora.data.readers.base import Table
from curlora.data.readers.files import MAX_CLASSES
from curlora.errors import InputError

_HIDDEN = "-1"
"""What published test sets hold in place of their labels."""


@dataclass(frozen=True)
class Labels:
    names: list[str]
    """Each row's class, or "" where it has none."""
    notices: list[str]


def declared_classes(task: TaskConfig, inherited: Sequence[str] = ()) -> list[str]:
    """The classes that the task's settings list, if they do, spelled as its head has them."""
    classes = list(dict.fromkeys(task.classes or (task.labels or {}).values() or task.words or ()))
    by_key: dict[str, str] = {}
    for name in classes:
        if by_key.setdefault(label_key(name), name) != name:
            raise InputError(
                f'{task.name}: the classes "{by_key[label_key(name)]}" and "{name}" are spellings '
                "of one label. Rename one under `labels`."
            )
    spelled = {label_key(name): name for name in inherited}
    return [spelled.get(key, name) for key, name in by_key.items()]


def read_spellings(task: TaskConfig, table: Table) -> list[str]:
    texts = table.read(task.label, "label", cell_text)
    return list(map(lru_cache(maxsize=MAX_CLASSES)(label_spelling), texts))


def read_labels(task: TaskConfig, table: Table, known: Sequence[str], is_training: bool) -> Labels:
    """Each row's class, spelled as in `known` if it is there."""
    spellings = read_spellings(task, table)
    counts = Counter(filter(None, spellings))
    numbered = _numbered_classes(task, table)
    if list(counts) == [_HIDDEN] and _HIDDEN not in (*known, *numbered):
        raise InputError(
            f'{table.origin}: the column "{task.label}" is -1 in every row, which is how test sets '
            "hide their labels. Use a split that has them, such as `validation`."
        )
    if len(counts) > MAX_CLASSES or (is_training and not (numbered or declared_classes(task))):
        _refuse_free_text(task, table, counts, known)

    name_of = _namer(numbered)
    names = {spelling: name_of(spelling) for spelling, _ in counts.most_common()}
    if task.labels:
        _refuse_unnamed(task, table, spellings, names, known)
    agreed = _agreed_spellings(names.values(), known)
    notices = [
        f'{table.origin}: read the label "{name}" as "{agreed[name]}".'
        for name in agreed
        if agreed[name] != name and not numbered
    ]
    classes = {spelling: agreed[name] for spelling, name in names.items()} | {"": ""}
    by_row = [classes[spelling] for spelling in spellings]
    if is_training:
        notices += _lone_classes(table, by_row, {*known, *numbered.values()})
    return Labels(by_row, notices)


def _lone_classes(table: Table, names: list[str], expected: set[str]) -> list[str]:
    """A typing error, or a totals row, makes a class of its own."""
    counts = Counter(filter(None, names))
    lone = [name for name in counts if counts[name] == 1 and name not in expected]
    if not lone or counts.total() < 4 * len(counts):
        return []
    more = f" The same goes for {listed(lone[1:])}." if lone[1:] else ""
    return [f'{table.where(names.index(lone[0]))}: is the only row of the class "{lone[0]}".{more}']


def _agreed_spellings(commonest_first: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """One spelling for each class: the known one, or the lower-case one, or the commonest."""
    names = list(commonest_first)
    chosen: dict[str, str] = {}
    for name in (*reversed(known), *(name for name in names if name == name.lower()), *names):
        chosen.setdefault(label_key(name), name)
    return {name: chosen[label_key(name)] for name in names}


def _refuse_unnamed(
    task: TaskConfig,
    table: Table,
    spellings: list[str],
    names: dict[str, str],
    known: Sequence[str],
) -> None:
    named = {"", *map(label_key, (*(task.labels or {}).values(), *known))}
    unnamed = {spelling for spelling, name in names.items() if label_key(name) not in named}
    for row, spelling in enumerate(spellings if unnamed else ()):
        if spelling in unnamed:
            raise table.error(
                row,
                task.label,
                f'holds "{shortened(spelling)}", and `labels` only names '
                f"{listed(list(task.labels or ()))}. Correct it, or add it there.",
            )


def _numbered_classes(task: TaskConfig, table: Table) -> dict[str, str]:
    if task.labels:
        return {label_spelling(value): name for value, name in task.labels.items()}
    names = table.class_names.get(table.find(task.label, "label"), [])
    return {str(number): name for number, name in enumerate(names)}


def _namer(numbered: dict[str, str]) -> Callable[[str], str]:
    """From a value to its name. The cell may also hold that name already."""
    loosely = {label_key(name): name for name in numbered.values()}
    loosely |= {label_key(value): name for value, name in numbered.items()}
    if numbered:
        loosely.setdefault(_HIDDEN, "")
    return lambda value: numbered.get(value) or loosely.get(label_key(value), value)


def looks_like_free_text(distinct: int, rows: int) -> bool:
    """Classes repeat; ids, measurements and sentences hardly do."""
    return (distinct == rows >= 5) or (distinct > 20 and distinct > rows / 2)


def _refuse_free_text(
    task: TaskConfig, table: Table, counts: Counter[str], known: Sequence[str]
) -> None:
    seen = f'{table.origin}: the column "{task.label}" has {len(counts):,} different values'
    remedy = "Name the column of classes with `label`"
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"{seen}, and the limit is {MAX_CLASSES:,} classes. Is it an id or free text? {remedy}."
        )
    new = set(map(label_key, counts)) - set(map(label_key, known))
    if looks_like_free_text(len(new), counts.total()):
        raise InputError(
            f'{seen} in {counts.total():,} rows, such as "{shortened(next(iter(counts)))}", so it '
            f"looks like an id or free text. {remedy}, or list these under `classes`."
        )


def refuse_unknown_classes(
    task: TaskConfig, table: Table, names: list[str], rows: Sequence[int], classes: list[str]
) -> None:
    allowed = set(classes)
    for row in rows:
        if names[row] not in allowed:
            reason = "is not among the classes" if declared_classes(task) else "was never trained"
            raise table.error(
                row,
                task.label,
                f'holds "{shortened(names[row])}", which {reason} ({listed(classes)}). Correct '
                "it, or list every class under `classes`.",
            )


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


def read_right_choices(task: TaskConfig, table: Table, choices: list[Options]) -> Labels:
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
