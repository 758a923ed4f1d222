"""The cells of a generation task: answers and chats."""

from typing import Any, NamedTuple

from curlora.data.cells import CellError, cell_structure, cell_text


class Chat(NamedTuple):
    roles: tuple[str, ...]
    texts: tuple[str, ...]
    reply: str
    """The assistant's last message, or "" if the chat does not end with one."""


def answers_in(cell: Any) -> tuple[str, ...]:
    """A string stays one answer even if it looks like a list, since models do write JSON."""
    parsed = cell_structure(cell)
    if isinstance(parsed, dict) and parsed.keys() == {"text", "answer_start"}:
        cell = parsed
    if isinstance(cell, dict):
        if "text" not in cell:
            raise CellError('is a mapping without "text". Give a string, or a list of strings.')
        cell = cell["text"]
    items = cell if isinstance(cell, list | tuple) else [cell]
    texts = (
        cell_text(item.get("text", item) if isinstance(item, dict) else item) for item in items
    )
    return tuple(dict.fromkeys(text for text in texts if text.strip()))


def chat_in(cell: Any) -> Chat:
    messages = cell_structure(cell) or []
    if not isinstance(messages, list | tuple) or not all(map(_is_message, messages)):
        raise CellError('is not a chat. Write [{"role": "user", "content": "..."}, ...].')
    roles = tuple(message["role"].strip().lower() for message in messages)
    texts = tuple(message["content"] for message in messages)
    if roles[-1:] == ("assistant",):
        return Chat(roles[:-1], texts[:-1], texts[-1])
    return Chat(roles, texts, "")


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(
        isinstance(message.get(key), str) for key in ("role", "content")
    )
