"""What one cell means, whichever kind of file it came from."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from typing import Any, NamedTuple

_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:\.0+|,00?)?")
_EXPONENT = re.compile(r"[+-]?\d(?:[.,]\d+)?[eE]\+0?\d")
_FINAL_PERIOD = re.compile(r"(?<=[^\W\d])\.$")
_TRUTH = {"true": "1", "false": "0"}
_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\u2060\ufeff"))
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


class CellError(Exception):
    """What a cell holds and what to do about it. The caller adds the file, line and column."""


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and value != value):  # NaN is pandas' "empty"
        return ""
    if isinstance(value, bytes):  # some Parquet writers do not mark their strings as text
        with suppress(UnicodeDecodeError):
            return value.decode()
    if isinstance(value, list | tuple | dict | bytes):
        raise CellError(f"holds {type(value).__name__} data, not a single text. Name another.")
    return str(value)


def tidy(text: str) -> str:
    """Without the differences that cannot be seen."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def name_key(name: str) -> str:
    """Equal for "Ticket Text", " ticket text" and "ticket_text"."""
    return re.sub(r"[ _-]+", " ", tidy(name).casefold())


def label_spelling(value: Any) -> str:
    """A label as it would be shown: " Sport " is "Sport", "1.0" is "1" and "TRUE" is "true"."""
    text = tidy(cell_text(value))
    number = text.translate(_FULL_WIDTH)
    if _EXPONENT.fullmatch(number):
        number = str(float(number.replace(",", ".")))
    if whole := _WHOLE_NUMBER.fullmatch(number):
        return whole[1]
    return text.lower() if text.lower() in _TRUTH else text


def label_key(value: Any) -> str:
    """Equal for all spellings of one label."""
    spelling = _FINAL_PERIOD.sub("", label_spelling(value).translate(_FULL_WIDTH).casefold())
    return _TRUTH.get(spelling, spelling)


def cell_structure(value: Any) -> Any:
    """A list or mapping, also one that a text file holds as JSON or as pandas printed it."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for parse in (json.loads, _python_literal):
        try:
            return parse(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return value


def _python_literal(text: str) -> Any:
    # NumPy prints ['a' 'b'], which Python would read as the one string "ab".
    if re.search(r"""['"]\s+['"]""", text):
        raise ValueError(text)
    return ast.literal_eval(text)


def shortened(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."


def listed(names: list[str]) -> str:
    more = f" and {len(names) - 12:,} more" if len(names) > 12 else ""
    return ", ".join(map(shortened, names[:12])) + more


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
