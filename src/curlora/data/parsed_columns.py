"""Hold a task's parsed rows, note which are skipped, and make examples of the others."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from curlora.data.cells import Texts
from curlora.data.chats import Chat
from curlora.data.examples import Example, Split
from curlora.data.readers import files
from curlora.data.tables import Table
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
        extras: The columns for `Example.choices` and `answers`, where the task has them.
        chats: Each row's chat, with the indices of the replies that each make an example.
    """

    table: Table
    texts: list[Texts]
    labels: list[str]
    usable: Sequence[int]
    notices: list[str]
    groups: list[str] | None = None
    extras: dict[str, list[Texts]] = field(default_factory=dict)
    chats: list[tuple[Chat, list[int]]] = field(default_factory=list)

    def without_text(self) -> list[int]:
        """Return the indices of the usable rows whose input texts are all blank."""
        return [row for row in self.usable if not "".join(self.texts[row]).strip()]

    def skip(self, rows: list[int], reason: str) -> None:
        """Remove the indices `rows` from `usable`, and add a notice that gives the `reason`.

        Raises `InputError` if no row would be left.
        """
        if not rows:
            return
        if len(rows) == len(self.usable):
            raise InputError(
                f"{self.table.origin}: every row has {reason}. Check the column names."
            )
        self.usable = sorted(set(self.usable).difference(rows))
        self.notices.append(
            f"{self.table.where(rows[0])}: skipped for having {reason}{more_rows(rows)}."
        )

    def split(self, rows: Sequence[int]) -> Split:
        """Return a `Split` with the examples of the rows at the indices `rows`."""
        return Split([example for row in rows for example in self._examples(row)])

    def _examples(self, row: int) -> list[Example]:
        """Return the examples made from one row: one, or one for each selected reply of a chat."""
        extras: Any = {name: column[row] for name, column in self.extras.items()}
        group = digest(self.groups[row] or row)[:12] if self.groups else None
        where = self.table.where(row)
        examples = [Example(str(row), self.texts[row], self.labels[row], where, group, **extras)]
        if self.chats:
            chat, replies = self.chats[row]
            examples = [chat.example(reply, examples[0], len(replies) > 1) for reply in replies]
        for example in examples:
            for text in (
                *example.texts,
                example.label,
                *example.choices,
                *example.answers,
                *example.roles,
                example.details,
            ):
                refuse_broken_text(text, self.table, row)
        return examples


def refuse_broken_text(text: str, table: Table, row: int) -> None:
    """Raise `InputError` if a text is too long or has a lone Unicode surrogate.

    Only rows from JSON or from Python can have these faults.

    Args:
        text: The text to check.
        table: The text's table, for the error message.
        row: The index of the text's row, for the error message.
    """
    if len(text) > files.MAX_CELL_CHARACTERS:
        raise files.cell_too_long(table.where(row))
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{table.where(row)}: a text holds {text[error.start]!a}, which is half of a character "
            "such as an emoji. Remove it."
        ) from None


def more_rows(rows: list[int]) -> str:
    """Return a message suffix that counts the `rows` after the first, or "" if there are none."""
    return f" (as in {len(rows) - 1:,} more of the rows)" if len(rows) > 1 else ""
