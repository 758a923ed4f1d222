"""From a label column to class names."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from curlora.data.cells import cell_text, label_key, label_spelling, listed, shortened
from curlora.data.limits import MAX_CLASSES
from curlora.data.readers.base import Table
from curlora.errors import InputError
from curlora.experiment import Task

_HIDDEN = "-1"
"""What published test sets hold in place of their labels."""


@dataclass(frozen=True)
class Labels:
    names: list[str]
    """Each row's class, or "" where it has none."""
    notices: list[str]


def declared_classes(task: Task, inherited: Sequence[str] = ()) -> list[str]:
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


def read_spellings(task: Task, table: Table) -> list[str]:
    texts = table.read(task.label, "label", cell_text)
    return list(map(lru_cache(maxsize=MAX_CLASSES)(label_spelling), texts))


def read_labels(task: Task, table: Table, known: Sequence[str], is_training: bool) -> Labels:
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
    task: Task, table: Table, spellings: list[str], names: dict[str, str], known: Sequence[str]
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


def _numbered_classes(task: Task, table: Table) -> dict[str, str]:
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


def _refuse_free_text(task: Task, table: Table, counts: Counter[str], known: Sequence[str]) -> None:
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
    task: Task, table: Table, names: list[str], rows: Sequence[int], classes: list[str]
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
