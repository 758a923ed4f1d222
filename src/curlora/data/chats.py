"""Read each row of a table as a chat, from its columns of messages, system prompts and tools."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from curlora.config import TaskConfig
from curlora.data.cells import CellError, cell_text, parse_structure
from curlora.data.examples import Example, Message
from curlora.data.messages import parse_first_release_chat, parse_tools, parse_turns, text_message
from curlora.data.old_reading import is_old_reading
from curlora.data.roles import KNOWN_ROLES, unknown_role
from curlora.data.tables import Table, name_key
from curlora.data.templated import (
    TemplateFamily,
    find_markup,
    first_templated,
    is_templated,
    parse_templated,
    reply_message,
    strip_end_tokens,
)
from curlora.data.tool_calls import calls_text
from curlora.errors import InputError

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
TOOL_COLUMNS = ("tools", "functions")

_MEDIA = ("image", "images", "audio", "audios", "video", "videos")


@dataclass(frozen=True, slots=True)
class Chat:
    """One row's messages, and the tools that the model may call.

    Args:
        messages: The turns. Besides the keys that a template reads, a reply may have `weight: 0`,
            which excludes it from training, and `accepted`, the tool calls that count as right.
        tools: The schemas of the tools.
        markup: The family of the chat template that the file had applied, or None.
    """

    messages: list[Message]
    tools: list[Any]
    markup: TemplateFamily | None = None

    @property
    def replies(self) -> list[int]:
        """The indices of the assistant's turns that are not empty and do not have `weight: 0`."""
        return [
            index
            for index, turn in enumerate(self.messages)
            if turn["role"] == "assistant" and "weight" not in turn
            if turn["content"].strip() or "tool_calls" in turn
        ]

    @property
    def end(self) -> int:
        """The index of the last message if it is the assistant's, or else the message count."""
        if self.messages and self.messages[-1]["role"] == "assistant":
            return len(self.messages) - 1
        return len(self.messages)

    def texts(self, reply: int) -> tuple[str, ...]:
        """Return the content of each message before the index `reply`."""
        return tuple(turn["content"] for turn in self.messages[:reply])

    def example(self, reply: int, row: Example, is_one_of_several: bool) -> Example:
        """Return an example with one reply as the answer, and the earlier turns as the input.

        Args:
            reply: The reply's index.
            row: Gives the id, position and group. Its label is empty if it is only to be predicted.
            is_one_of_several: Whether the row makes other examples too, so that the id needs the
                reply's index.
        """
        answers = self._answers(self.messages[reply]) if row.label else ()
        return replace(
            row,
            id=f"{row.id}.{reply}" if is_one_of_several else row.id,
            texts=self.texts(reply),
            roles=tuple(turn["role"] for turn in self.messages[:reply]),
            label=answers[0] if answers else "",
            answers=answers,
            details=self._details(reply),
        )

    @staticmethod
    def _answers(turn: Message) -> tuple[str, ...]:
        """Return a reply's reference answers: its text, or its made and accepted calls as JSON."""
        if "tool_calls" not in turn:
            return (turn["content"],)
        made = calls_text([call["function"] for call in turn["tool_calls"]])
        return (made, calls_text(turn["accepted"])) if "accepted" in turn else (made,)

    def _details(self, reply: int) -> str:
        """Return `Example.details` for the turns up to and including `reply`."""
        details: dict[str, Any] = {"tools": self.tools} if self.tools else {}
        if self.markup:
            details["template"] = self.markup.name
        for index, turn in enumerate(self.messages[: reply + 1]):
            has_calls = index == reply and "tool_calls" in turn  # its label is then not its text
            unused = ["role", "weight", "accepted"]
            if not has_calls:
                unused.append("content")
            fields = {key: value for key, value in turn.items() if key not in unused}
            if fields:
                details[str(index)] = fields
        return json.dumps(details, ensure_ascii=False, default=str) if details else ""


def read_chats(task: TaskConfig, table: Table, has_replies: bool) -> list[Chat]:
    """Read each row's chat from the task's `messages`, with any system and tools columns.

    Args:
        task: Names the columns.
        table: The rows.
        has_replies: False for rows to predict, which may lack the last of several columns.
    """
    columns = task.message_columns
    if task.reads_as_first_release:
        return [
            Chat(turns, [])
            for turns in table.read(columns[0], "messages", parse_first_release_chat)
        ]
    roles = ["system" if _is_system_column(name) else "user" for name in columns[:-1]]
    parts = list(zip(columns, [*roles, "assistant" if roles else None], strict=True))
    if not has_replies and roles and not table.matching(columns[-1]):
        parts.pop()
    for known in _MEDIA:
        for media_column in table.matching(known):
            table.read(media_column, "messages", _refuse_media)
    cells = [table.read(name, "messages", partial(parse_turns, role=role)) for name, role in parts]
    markups = _undo_template(table, parts, cells)
    chats = [_join_columns(row) for row in zip(*cells, strict=True)]
    if has_replies and not is_old_reading():
        _refuse_unknown_final_roles(table, chats)
    system_column = _first_column(table, SYSTEM_COLUMNS)
    if system_column:
        system_prompts = table.read(system_column, "messages", cell_text)
        for turns, text in zip(chats, system_prompts, strict=True):
            if text.strip() and turns and turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": text})
    name = task.tools or _first_column(table, TOOL_COLUMNS)
    tools = table.read(name, "tools", parse_tools) if name else [[]] * len(table)
    return list(map(Chat, chats, tools, markups))


def _undo_template(
    table: Table, parts: Sequence[tuple[str, str | None]], turns: list[list[list[Message]]]
) -> list[TemplateFamily | None]:
    """Parse cells that have a chat template applied into messages, updating `turns` in place.

    Args:
        table: The rows.
        parts: Each chat column's name, with the role of a plain text in that column.
        turns: For each of those columns, each row's messages.

    Returns:
        Each row's template family, or None for a row without a template.
    """
    markups: list[TemplateFamily | None] = [None] * len(table)
    for (name, role), column in zip(parts, turns, strict=True):
        cells = table.column(name, "messages")
        # A lone user's text that looks like a template, as an attempt at injection does, is text.
        has_template = role is None or (role == "user" and first_templated(cells) is not None)
        for row, cell in enumerate(cells):
            markup = markups[row]
            if has_template and is_templated(cell):
                markups[row] = find_markup(cell)
                if role:  # or else `parse_turns` has read it as a chat
                    column[row] = _parse_templated_prompt(table, row, name, cell)
            elif markup and role == "assistant" and column[row] == [text_message(role, cell)]:
                column[row] = [reply_message(strip_end_tokens(cell, markup))]
    return markups


def _parse_templated_prompt(table: Table, row: int, column: str, text: str) -> list[Message]:
    """Return the messages of a prompt that has a chat template applied.

    Raises `InputError`, naming `row` and `column`, if the prompt cannot be parsed or already
    contains the start of the reply.
    """
    try:
        messages = parse_templated(text)
    except CellError as problem:
        raise table.error(row, column, str(problem)) from None
    if messages and messages[-1]["role"] == "assistant":
        raise table.error(
            row,
            column,
            "is in a chat template already, and has the start of the reply. Move that to the "
            f"reply's column or, if it is the whole reply, set `messages: {column}`.",
        )
    return messages


def _refuse_unknown_final_roles(table: Table, chats: Sequence[list[Message]]) -> None:
    """Raise for an unknown role after a chat's last reply, as it may be a misspelt "assistant".

    Earlier turns are part of a prompt, where `TemplateFit` accepts the roles that the model knows.
    """
    for row, turns in enumerate(chats):
        for turn in reversed(turns):
            if turn["role"] == "assistant":
                break
            if turn["role"] not in KNOWN_ROLES:
                raise InputError(unknown_role(table.where(row), turn["role"]))


def _join_columns(parts: Sequence[list[Message]]) -> list[Message]:
    """Concatenate the messages from one row's columns into a single chat.

    A lone user message that follows another, as an input follows its instruction, is merged into
    it. Messages that only repeat the chat so far are dropped.
    """
    turns: list[Message] = []
    for part in parts:
        asked = [turn for turn in turns if turn["role"] != "system"]
        if asked and part[: len(asked)] == asked:  # `chosen` often repeats the prompt
            part = part[len(asked) :]
        if turns and len(part) == 1 and turns[-1]["role"] == part[0]["role"] == "user":
            turns[-1] = turns[-1] | {"content": f"{turns[-1]['content']}\n\n{part[0]['content']}"}
        else:
            turns += part
    return turns


def _refuse_media(cell: Any) -> None:
    """Raise `CellError` if a cell of an image, audio or video column is not empty."""
    if parse_structure(cell):
        raise CellError("holds an image, a sound or a video, and only text is read. Remove it.")


def _is_system_column(column: str) -> bool:
    """Return whether `column` is named as a column of system prompts, such as "system_prompt"."""
    return name_key(column) in map(name_key, SYSTEM_COLUMNS)


def _first_column(table: Table, names: Sequence[str]) -> str | None:
    """Return the column that matches the earliest of `names` in the table, or None."""
    return next((column for name in names for column in table.matching(name)), None)
