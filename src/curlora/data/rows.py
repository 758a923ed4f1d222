"""A table read as a task's rows. They stay columns until some are chosen, to keep memory low."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from curlora.config import TaskConfig
from curlora.data.cells import answers_in, cell_text, chat_in, label_key
from curlora.data.examples import Example, Split
from curlora.data.labels import Labels, read_choices, read_labels, read_right_choices
from curlora.data.readers import files
from curlora.data.readers.base import Table
from curlora.errors import InputError
from curlora.hashing import digest

Strings = tuple[str, ...]


@dataclass
class Rows:
    table: Table
    texts: list[Strings]
    labels: list[str]
    usable: Sequence[int]
    """The rows that were not skipped."""
    notices: list[str]
    groups: list[str] | None = None
    extras: dict[str, list[Strings]] = field(default_factory=dict)
    """The columns of an example's `choices`, `answers` and `roles`, where the task has them."""

    def split(self, rows: Sequence[int]) -> Split:
        return Split([self._example(row) for row in rows])

    def _example(self, row: int) -> Example:
        where = self.table.where(row)
        extras = {name: column[row] for name, column in self.extras.items()}
        for text in chain(self.texts[row], [self.labels[row]], *extras.values()):
            refuse_broken_text(text, self.table, row)
        group = digest(self.groups[row] or row)[:12] if self.groups else None
        return Example(str(row), self.texts[row], self.labels[row], where, group, **extras)


def wanted_columns(task: TaskConfig) -> list[str]:
    if task.messages:
        return [task.messages]
    answer = task.answer if task.spec.generates else task.label
    return [*task.text, *(task.choices or ()), answer]


def read_unlabelled(task: TaskConfig, table: Table) -> Rows:
    rows = _read_inputs(task, table)
    rows.labels = [""] * len(table)
    _skip_empty_texts(task, rows, may_skip=False)
    return rows


def read_labelled(task: TaskConfig, table: Table, known: Sequence[str], is_training: bool) -> Rows:
    """`known` are the classes whose spelling is settled."""
    rows = _read_inputs(task, table)
    if task.spec.generates:
        _read_answers(task, rows)
    else:
        labels = _read_labels(task, rows, known, is_training)
        rows.labels = labels.names
        rows.notices += labels.notices
    if task.group:
        rows.groups = table.read(task.group, "group", label_key)
    _skip_unlabelled(task, rows)
    _skip_empty_texts(task, rows, task.skip_empty)
    return rows


def _read_inputs(task: TaskConfig, table: Table) -> Rows:
    if not len(table):
        raise InputError(f"{table.origin}: there are no rows. Give a file that has some.")
    rows = Rows(table, [], [], range(len(table)), list(table.notices))
    if task.messages:
        chats = table.read(task.messages, "messages", chat_in)
        rows.texts = [chat.texts for chat in chats]
        rows.labels = [chat.reply for chat in chats]
        rows.extras["roles"] = [chat.roles for chat in chats]
    else:
        setting = "prompt" if task.prompt else "text"
        columns = [table.read(name, setting, cell_text) for name in task.text]
        rows.texts = list(zip(*columns, strict=True))
    if task.choices:
        rows.extras["choices"] = read_choices(task.choices, table)
    return rows


def _read_answers(task: TaskConfig, rows: Rows) -> None:
    answers: list[Strings]
    if task.messages:
        answers = [(reply,) if reply.strip() else () for reply in rows.labels]
    else:
        answers = rows.table.read(task.answer, "answer", answers_in)
    rows.extras["answers"] = answers
    rows.labels = [right[0] if right else "" for right in answers]


def _read_labels(task: TaskConfig, rows: Rows, known: Sequence[str], is_training: bool) -> Labels:
    table = rows.table
    if table.find(task.label, "label") in (table.find(name, "text") for name in task.text):
        raise InputError(
            f'{table.origin}: the column "{task.label}" is both the text and the label, so the '
            "model would be shown its answers. Change `text` or `label`."
        )
    if task.choices:
        return read_right_choices(task, table, rows.extras["choices"])
    return read_labels(task, table, known, is_training)


def _skip_unlabelled(task: TaskConfig, rows: Rows) -> None:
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
        raise rows.table.error(missing[0], column, f"{problem}{_and_others(missing)}. {remedy}")
    _skip(rows, missing, "no label")


def _skip_empty_texts(task: TaskConfig, rows: Rows, may_skip: bool) -> None:
    empty = [row for row in rows.usable if not "".join(rows.texts[row]).strip()]
    if empty and not may_skip:
        is_labelled = bool(rows.labels[empty[0]])
        remedy = "set `skip_empty: true`" if is_labelled else "delete the row"
        problem = f"is empty{_and_others(empty)}. Fill it in, or {remedy}."
        raise rows.table.error(empty[0], wanted_columns(task)[0], problem)
    _skip(rows, empty, "no text")


def _and_others(rows: list[int]) -> str:
    return f" (as in {len(rows) - 1:,} more of the rows)" if len(rows) > 1 else ""


def _skip(rows: Rows, skipped: list[int], reason: str) -> None:
    if not skipped:
        return
    if len(skipped) == len(rows.usable):
        raise InputError(f"{rows.table.origin}: every row has {reason}. Check the column names.")
    rows.usable = sorted(set(rows.usable).difference(skipped))
    rows.notices.append(
        f"{rows.table.where(skipped[0])}: skipped for having {reason}{_and_others(skipped)}."
    )


def refuse_broken_text(text: str, table: Table, row: int) -> None:
    """JSON and Python can hold what the other readers never let through."""
    if len(text) > files.MAX_CELL_CHARACTERS:
        raise files.cell_too_long(table.where(row))
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{table.where(row)}: a text holds {text[error.start]!a}, which is half of a character "
            "such as an emoji. Remove it."
        ) from None
