"""Read a table's columns as a task's texts and labels, and skip or refuse incomplete rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from curlora.config import TaskConfig
from curlora.data.examples import Example, Split
from curlora.data.labels import read_classes, read_right_choices
from curlora.data.readers import Table, files
from curlora.data.tables import (
    Texts,
    cell_text,
    label_key,
    parse_answers,
    parse_chat,
    parse_choices,
)
from curlora.errors import InputError
from curlora.hashing import digest


@dataclass
class ParsedColumns:
    """A task's parsed rows, kept as columns to save memory until `split` selects some.

    Args:
        table: The source.
        texts: Each row's input texts.
        labels: Each row's label, or "".
        usable: The indices of the rows that were not skipped.
        notices: What was skipped or decided, to show to the user.
        groups: Each row's value in the `group` column, if the task has one.
        extras: The columns for `Example.choices`, `answers` and `roles`, where the task has them.
    """

    table: Table
    texts: list[Texts]
    labels: list[str]
    usable: Sequence[int]
    notices: list[str]
    groups: list[str] | None = None
    extras: dict[str, list[Texts]] = field(default_factory=dict)

    def split(self, rows: Sequence[int]) -> Split:
        """Build the examples for the given row indices."""
        return Split([self._example(row) for row in rows])

    def _example(self, row: int) -> Example:
        where = self.table.where(row)
        extras = {name: column[row] for name, column in self.extras.items()}
        for text in chain(self.texts[row], [self.labels[row]], *extras.values()):
            refuse_broken_text(text, self.table, row)
        group = digest(self.groups[row] or row)[:12] if self.groups else None
        return Example(str(row), self.texts[row], self.labels[row], where, group, **extras)


def read_labelled(
    task: TaskConfig, table: Table, known: Sequence[str], is_training: bool
) -> ParsedColumns:
    """Read the inputs and labels. `known` and `is_training` are as in `read_classes`."""
    rows = _read_inputs(task, table)
    if task.spec.generates:
        _read_answers(task, rows)
    else:
        _read_labels(task, rows, known, is_training)
    if task.group:
        rows.groups = table.read(task.group, "group", label_key)
    _skip_unlabelled(task, rows)
    _skip_empty_texts(task, rows, task.skip_empty)
    return rows


def read_unlabelled(task: TaskConfig, table: Table) -> ParsedColumns:
    """Read only the inputs, for prediction. An empty text is always an error."""
    rows = _read_inputs(task, table)
    rows.labels = [""] * len(table)
    _skip_empty_texts(task, rows, may_skip=False)
    return rows


def wanted_columns(task: TaskConfig) -> list[str]:
    """Return the columns that a task reads, with the label or answer last."""
    if task.messages:
        return [task.messages]
    answer = task.answer if task.spec.generates else task.label
    return [*task.text, *(task.choices or ()), answer]


def refuse_broken_text(text: str, table: Table, row: int) -> None:
    """Raise if a text is too long or has a lone surrogate. Only JSON and Python let these in."""
    if len(text) > files.MAX_CELL_CHARACTERS:
        raise files.cell_too_long(table.where(row))
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{table.where(row)}: a text holds {text[error.start]!a}, which is half of a character "
            "such as an emoji. Remove it."
        ) from None


def _read_inputs(task: TaskConfig, table: Table) -> ParsedColumns:
    if not len(table):
        raise InputError(f"{table.origin}: there are no rows. Give a file that has some.")
    rows = ParsedColumns(table, [], [], range(len(table)), list(table.notices))
    if task.messages:
        chats = table.read(task.messages, "messages", parse_chat)
        rows.extras["roles"], rows.texts, rows.labels = map(list, zip(*chats, strict=True))
    else:
        setting = "prompt" if task.prompt else "text"
        columns = [table.read(name, setting, cell_text) for name in task.text]
        rows.texts = list(zip(*columns, strict=True))
    if task.choices:
        rows.extras["choices"] = _read_choices(task.choices, table)
    return rows


def _read_choices(columns: list[str], table: Table) -> list[Texts]:
    """Read each row's choices from one column of lists, or from one column per choice."""
    if len(columns) == 1:
        choices = table.read(columns[0], "choices", parse_choices)
    else:
        cells = zip(*(table.read(name, "choices", cell_text) for name in columns), strict=True)
        choices = [_drop_trailing_blanks(options) for options in cells]
    for row, options in enumerate(choices):
        blanks = [number for number, option in enumerate(options) if not option.strip()]
        if blanks or len(options) < 2:
            column = columns[min([*blanks, len(options), len(columns) - 1])]
            problem = "has an empty choice" if blanks else "leaves fewer than two choices"
            raise table.error(row, column, f"{problem}. Fill it in, or delete the row.")
    return choices


def _drop_trailing_blanks(options: Texts) -> Texts:
    while options and not options[-1].strip():
        options = options[:-1]
    return options


def _read_answers(task: TaskConfig, rows: ParsedColumns) -> None:
    answers: list[Texts]
    if task.messages:
        answers = [(reply,) if reply.strip() else () for reply in rows.labels]
    else:
        answers = rows.table.read(task.answer, "answer", parse_answers)
    rows.extras["answers"] = answers
    rows.labels = [right[0] if right else "" for right in answers]


def _read_labels(
    task: TaskConfig, rows: ParsedColumns, known: Sequence[str], is_training: bool
) -> None:
    table = rows.table
    if table.find(task.label, "label") in (table.find(name, "text") for name in task.text):
        raise InputError(
            f'{table.origin}: the column "{task.label}" is both the text and the label, so the '
            "model would be shown its answers. Change `text` or `label`."
        )
    if task.choices:
        rows.labels, notices = read_right_choices(task, table, rows.extras["choices"])
    else:
        rows.labels, notices = read_classes(task, table, known, is_training)
    rows.notices += notices


def _skip_unlabelled(task: TaskConfig, rows: ParsedColumns) -> None:
    missing = [row for row in rows.usable if not rows.labels[row]]
    if missing and not task.skip_unlabelled:
        column = wanted_columns(task)[-1]
        if task.messages:
            problem = "does not end with the assistant's reply"
        elif task.has_classes and cell_text(rows.table.column(column, "label")[missing[0]]).strip():
            problem = "holds -1, which stands for no label"
        else:
            problem = "is empty"
        remedy = "Fill it in, or set `skip_unlabelled: true`."
        raise rows.table.error(missing[0], column, f"{problem}{_more_rows(missing)}. {remedy}")
    _skip(rows, missing, "no label")


def _skip_empty_texts(task: TaskConfig, rows: ParsedColumns, may_skip: bool) -> None:
    empty = [row for row in rows.usable if not "".join(rows.texts[row]).strip()]
    if empty and not may_skip:
        is_labelled = bool(rows.labels[empty[0]])
        remedy = "set `skip_empty: true`" if is_labelled else "delete the row"
        problem = f"is empty{_more_rows(empty)}. Fill it in, or {remedy}."
        raise rows.table.error(empty[0], wanted_columns(task)[0], problem)
    _skip(rows, empty, "no text")


def _more_rows(rows: list[int]) -> str:
    return f" (as in {len(rows) - 1:,} more of the rows)" if len(rows) > 1 else ""


def _skip(rows: ParsedColumns, skipped: list[int], reason: str) -> None:
    if not skipped:
        return
    if len(skipped) == len(rows.usable):
        raise InputError(f"{rows.table.origin}: every row has {reason}. Check the column names.")
    rows.usable = sorted(set(rows.usable).difference(skipped))
    rows.notices.append(
        f"{rows.table.where(skipped[0])}: skipped for having {reason}{_more_rows(skipped)}."
    )
