"""Read a task's label column as class names, or as the right choice of each question."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from string import ascii_lowercase

from curlora.config import TaskConfig
from curlora.data.cells import (
    Texts,
    cell_text,
    label_key,
    normalize_label,
    parse_label,
    several_labels,
)
from curlora.data.old_reading import is_old_reading
from curlora.data.readers.files import MAX_CLASSES
from curlora.data.tables import Table
from curlora.errors import InputError
from curlora.names import format_names, shorten

_HIDDEN_LABEL = "-1"  # what published test sets hold in place of their labels
_LABEL_SEPARATOR = re.compile(r"\s*[,;|#]\s*")
_CHOICE_NOTATIONS = ("the choices' texts", "letters", "numbers from 0", "numbers from 1")
_CHOICE_REMEDY = "`labels` can give each value a letter, like {1: A, 2: B}."


def read_classes(
    task: TaskConfig, table: Table, known: Sequence[str], is_training: bool
) -> tuple[list[str], list[str]]:
    """Return each row's class ("" if it has none), and notices for the user.

    Args:
        task: Gives the label column, and may name or list the classes.
        table: The rows.
        known: Classes whose spelling is already settled.
        is_training: Whether these rows define the classes, and so are checked for unlikely ones.
    """
    spellings = _read_spellings(task, table)
    counts = Counter(filter(None, spellings))
    name_by_value = _declared_names(task, table)
    if list(counts) == [_HIDDEN_LABEL] and _HIDDEN_LABEL not in (*known, *name_by_value):
        raise InputError(
            f'{table.origin}: the column "{task.label}" is -1 in every row, which is how test sets '
            "hide their labels. Use a split that has them, such as `validation`."
        )
    if len(counts) > MAX_CLASSES or (is_training and not (name_by_value or declared_classes(task))):
        _refuse_free_text(task, table, counts, known)

    name_of = _name_lookup(name_by_value)
    names = {spelling: name_of(spelling) for spelling, _ in counts.most_common()}
    if task.labels:
        _refuse_unmapped_values(task, table, spellings, names, known)
    canonical = _canonical_spellings(list(names.values()), known)  # commonest first
    notices = [
        f'{table.origin}: read the label "{name}" as "{canonical[name]}".'
        for name in canonical
        if canonical[name] != name and not name_by_value
    ]
    classes = {spelling: canonical[name] for spelling, name in names.items()} | {"": ""}
    by_row = [classes[spelling] for spelling in spellings]
    if is_training:
        notices += _single_row_notices(table, by_row, {*known, *name_by_value.values()})
    return by_row, notices


def read_right_choices(
    task: TaskConfig, table: Table, choices: list[Texts]
) -> tuple[list[str], list[str]]:
    """Return the text of each row's right choice ("" if it has none), and notices for the user.

    The labels may be the choices' texts, letters, or numbers from 0 or from 1. Raises `InputError`
    if no notation fits every row, or if the labels are ambiguous.

    Args:
        task: Gives the label column, and may map its values to letters with `labels`.
        table: The rows.
        choices: Each row's options.
    """
    labels = _read_spellings(task, table)
    if task.labels:
        letters = {label_key(value): letter for value, letter in task.labels.items()}
        labels = [letters.get(label_key(label), label) for label in labels]
    # One notation must fit the whole column, so that "2" never means two things.
    notations = ("letters",) if task.labels else _CHOICE_NOTATIONS
    picks = {notation: list(_pick_choices(notation, labels, choices)) for notation in notations}
    best = max(picks, key=lambda notation: len(picks[notation]))
    row = len(picks[best])  # the first row that even the best notation cannot read
    if row < len(labels):
        raise table.error(
            row,
            task.label,
            f'holds "{shorten(labels[row])}", which picks none of the {len(choices[row])} '
            f"choices when labels are {best}. Correct it. {_CHOICE_REMEDY}",
        )
    rivals = [
        other
        for other, picked in picks.items()
        if len(picked) == len(labels) and picked != picks[best]
    ]
    # Labels that all equal one of their row's choices are surely the choices' texts. Any other
    # tie is ambiguous: numbers from 0 may happen to include no 0.
    if rivals and best != _CHOICE_NOTATIONS[0] and not is_old_reading():
        raise InputError(
            f'{table.origin}: the column "{task.label}" could be {best} or {rivals[0]}, which pick '
            f"other choices. Write letters in it. Or: {_CHOICE_REMEDY}"
        )
    return picks[best], [
        f"{table.origin}: read the labels as {best}, though they could be {other}. {_CHOICE_REMEDY}"
        for other in rivals
    ]


def declared_classes(task: TaskConfig, inherited: Sequence[str] = ()) -> list[str]:
    """Return the classes that a task's `classes`, `labels` or `words` setting lists.

    Args:
        task: The task's settings.
        inherited: The classes that the task's head has already. Their spelling is preferred.
    """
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


def looks_like_free_text(distinct: int, rows: int) -> bool:
    """Return whether a column's values repeat too rarely to be classes, as with ids or sentences.

    Args:
        distinct: The number of different values.
        rows: The number of rows.
    """
    return (distinct == rows >= 5) or (distinct > 20 and distinct > rows / 2)


def _read_spellings(task: TaskConfig, table: Table) -> list[str]:
    """Return each row's label after `normalize_label`, before spellings of a class are merged."""
    is_literal = task.reads_as_first_release or any(
        name.startswith("[") for name in (*declared_classes(task), *(task.labels or ()))
    )
    texts = table.read(task.label, "label", cell_text if is_literal else parse_label)
    if task.has_classes and not (is_literal or task.labels or declared_classes(task)):
        _refuse_joined_labels(task, table, texts)
    return list(map(lru_cache(maxsize=MAX_CLASSES)(normalize_label), texts))


def _refuse_joined_labels(task: TaskConfig, table: Table, texts: list[str]) -> None:
    """Raise `InputError` if a cell such as "a|b" seems to hold several labels.

    A cell seems to if each of its parts also occurs alone, or if the parts occur in another order.
    """
    cells = {text: _LABEL_SEPARATOR.split(text.strip().casefold()) for text in set(texts)}
    alone = {parts[0] for parts in cells.values() if len(parts) == 1} - {""}
    joined = {text: tuple(parts) for text, parts in cells.items() if len(set(parts) - {""}) > 1}
    if all(re.fullmatch(r"\d+,5", text) for text in joined):  # half stars, with a decimal comma
        return
    orders = Counter(map(frozenset, set(joined.values())))
    several = {
        text
        for text, parts in joined.items()
        if alone.issuperset(parts) or orders[frozenset(parts)] > 1
    }
    if not several:
        return
    for row, text in enumerate(texts):
        if text in several:
            problem = several_labels(_LABEL_SEPARATOR.split(text.strip()))
            escape = f'If "{shorten(text)}" is one class, list the classes under `classes`.'
            raise table.error(row, task.label, f"{problem} {escape}")


def _single_row_notices(table: Table, names: list[str], expected: set[str]) -> list[str]:
    """Return a notice about classes with a single row, which are often typos or a totals row.

    Classes in `expected` are not reported, nor is any if classes average fewer than four rows.
    """
    counts = Counter(filter(None, names))
    lone = [name for name in counts if counts[name] == 1 and name not in expected]
    if not lone or counts.total() < 4 * len(counts):
        return []
    more = f" The same goes for {format_names(lone[1:])}." if len(lone) > 1 else ""
    return [f'{table.where(names.index(lone[0]))}: is the only row of the class "{lone[0]}".{more}']


def _canonical_spellings(names: list[str], known: Sequence[str]) -> dict[str, str]:
    """Map each of `names` to the one spelling that is used for its class.

    The spelling in `known` is preferred, then a lower-case spelling, then the first in `names`.
    """
    chosen: dict[str, str] = {}
    lower_case = [name for name in names if name == name.lower()]
    for name in (*reversed(known), *lower_case, *names):
        chosen.setdefault(label_key(name), name)
    return {name: chosen[label_key(name)] for name in names}


def _refuse_unmapped_values(
    task: TaskConfig, table: Table, values: list[str], names: dict[str, str], known: Sequence[str]
) -> None:
    """Raise at the first row whose value the `labels` setting does not name."""
    named = {"", *map(label_key, (*(task.labels or {}).values(), *known))}
    unnamed = {value for value, name in names.items() if label_key(name) not in named}
    if unnamed:
        row = next(row for row, value in enumerate(values) if value in unnamed)
        labels = format_names(list(task.labels or ()))
        problem = f'holds "{shorten(values[row])}", and `labels` only names {labels}.'
        raise table.error(row, task.label, f"{problem} Correct it, or add it there.")


def _declared_names(task: TaskConfig, table: Table) -> dict[str, str]:
    """Map label values to class names, from `labels` or else from the data set's metadata."""
    if task.labels:
        return {normalize_label(value): name for value, name in task.labels.items()}
    names = table.class_names.get(table.find(task.label, "label"), [])
    return {str(number): name for number, name in enumerate(names)}


def _name_lookup(name_by_value: dict[str, str]) -> Callable[[str], str]:
    """Return a function that maps a label cell to its class name, ignoring spelling differences.

    The cell may hold a key of `name_by_value`, or the name itself. If there are declared names, an
    undeclared -1 maps to "" (no label). Any other cell is returned unchanged.
    """
    name_by_key = {label_key(name): name for name in name_by_value.values()}
    name_by_key |= {label_key(value): name for value, name in name_by_value.items()}
    if name_by_value:
        name_by_key.setdefault(_HIDDEN_LABEL, "")
    return lambda value: name_by_value.get(value) or name_by_key.get(label_key(value), value)


def _refuse_free_text(
    task: TaskConfig, table: Table, counts: Counter[str], known: Sequence[str]
) -> None:
    """Raise `InputError` if the label column has too many distinct values to be classes."""
    seen = f'{table.origin}: the column "{task.label}" has {len(counts):,} different values'
    remedy = "Name the column of classes with `label`"
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"{seen}, and the limit is {MAX_CLASSES:,} classes. Is it an id or free text? {remedy}."
        )
    new = set(map(label_key, counts)) - set(map(label_key, known))
    if looks_like_free_text(len(new), counts.total()):
        raise InputError(
            f'{seen} in {counts.total():,} rows, such as "{shorten(next(iter(counts)))}", so it '
            f"looks like an id or free text. {remedy}, or list these under `classes`."
        )


def _pick_choices(notation: str, labels: list[str], choices: list[Texts]) -> Iterator[str]:
    """Yield the text of each row's right choice, reading the labels in `notation`.

    An unlabelled row yields "". Stops at the first label that selects no choice.
    """
    for label, options in zip(labels, choices, strict=True):
        if not label:
            yield ""
            continue
        index = _choice_index(notation, label, options)
        if not 0 <= index < len(options):
            return
        yield options[index]


def _choice_index(notation: str, label: str, options: Texts) -> int:
    """Return the index of the option that `label` selects in `notation`, or -1 if unreadable.

    The index of a letter or a number may be beyond the end of `options`.
    """
    if notation == "letters":
        letter = label.strip("().").lower()
        return ascii_lowercase.find(letter) if len(letter) == 1 else -1
    if notation.startswith("numbers"):
        first = 1 if notation == "numbers from 1" else 0
        return int(label) - first if label.isdecimal() and len(label) < 9 else -1
    for normalize in (normalize_label, label_key):
        spelled = [normalize(option) for option in options]
        if normalize(label) in spelled:
            return spelled.index(normalize(label))
    return -1
