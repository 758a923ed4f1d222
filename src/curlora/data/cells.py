"""Parse the cells of a table: texts, labels, choices, answers and nested values."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from typing import Any

from curlora.names import format_names

Texts = tuple[str, ...]

MAX_DEPTH = 100  # of lists and mappings inside each other

_WHOLE_NUMBER = re.compile(r"\+?(-?\d+)(?:\.0+|,00?)?")
_EXPONENT = re.compile(r"[+-]?\d(?:[.,]\d+)?[eE]\+0?\d")
_FINAL_PERIOD = re.compile(r"(?<=[^\W\d])\.$")
_BOOLEANS = {"true": "1", "false": "0"}
_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\u2060\ufeff"))
FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


class CellError(Exception):
    """A cell cannot be parsed. `Table.read` adds the file, line and column to the message."""


def cell_text(value: Any) -> str:
    """Return a cell as text, or "" if it is empty.

    Args:
        value: The raw cell. A list, a mapping or binary data raises `CellError`.
    """
    if value is None or (isinstance(value, float) and value != value):  # NaN is pandas' "empty"
        return ""
    if isinstance(value, bytes):  # some Parquet writers do not mark their strings as text
        with suppress(UnicodeDecodeError):
            return value.decode()
    if isinstance(value, list | tuple | dict | bytes):
        raise CellError(f"holds {type(value).__name__} data, not a single text. Name another.")
    return value if isinstance(value, str) else str(value)


def normalize_text(text: str) -> str:
    """Apply Unicode NFC, drop invisible characters and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def normalize_label(value: Any) -> str:
    """Return a label as it is displayed: " Sport " is "Sport", "1.0" is "1", "TRUE" is "true".

    Args:
        value: The raw cell.
    """
    text = normalize_text(cell_text(value))
    number = text.translate(FULL_WIDTH)
    if _EXPONENT.fullmatch(number):
        number = str(float(number.replace(",", ".")))
    whole = _WHOLE_NUMBER.fullmatch(number)
    if whole:
        return whole[1]
    return text.lower() if text.lower() in _BOOLEANS else text


def label_key(value: Any) -> str:
    """Return a label normalised for comparison, so that all its spellings are equal.

    Case, spacing and a period after a final word are ignored, and "true", "1.0" and "1" all give
    "1".
    """
    spelling = _FINAL_PERIOD.sub("", normalize_label(value).translate(FULL_WIDTH).casefold())
    return _BOOLEANS.get(spelling, spelling)


def parse_label(cell: Any) -> str:
    """Return a cell's label as text.

    A list that holds one distinct label gives that label. A list of different labels raises
    `CellError`, since multi-label tasks are not supported.
    """
    labels = parse_structure(cell)
    if not isinstance(labels, list | tuple):
        return cell_text(cell)
    distinct = {label_key(label): cell_text(label) for label in labels}
    if len(distinct) > 1:
        raise CellError(several_labels(list(distinct.values())))
    return next(iter(distinct.values()), "")


def several_labels(labels: list[str]) -> str:
    """Return the error text for a cell that holds the different `labels`."""
    return (
        f"holds several labels ({format_names(labels)}), and multi-label tasks are not supported. "
        "Keep one label in each row, or make a yes-or-no task of each label."
    )


def parse_choices(cell: Any) -> Texts:
    """Return the texts of the multiple-choice options in a cell, or () if the cell is empty.

    The cell holds a list, or a mapping with a list under "text". Anything else raises `CellError`.
    """
    choices = parse_structure(cell)
    if isinstance(choices, dict):
        choices = choices.get("text")  # the layout of ARC and CommonsenseQA
    if cell in (None, ""):
        return ()
    if not isinstance(choices, list | tuple):
        raise CellError('is not a list. Write ["a", "b"], or name a column for each choice.')
    return tuple(cell_text(c.get("text", c) if isinstance(c, dict) else c) for c in choices)


def parse_answers(cell: Any) -> Texts:
    """Return the distinct answers in a string, a list or a SQuAD-style mapping.

    An empty list marks a question that has no answer, and gives `("",)`.
    """
    # A string that looks like a list stays one answer, since models do write JSON.
    parsed = parse_structure(cell)
    if isinstance(parsed, dict) and parsed.keys() == {"text", "answer_start"}:
        cell = parsed
    if isinstance(cell, dict):
        if "text" not in cell:
            raise CellError('is a mapping without "text". Give a string, or a list of strings.')
        cell = cell["text"]
    items = cell if isinstance(cell, list | tuple) else [cell]
    if not items:
        return ("",)
    values = (item.get("text", item) if isinstance(item, dict) else item for item in items)
    return tuple(dict.fromkeys(text for text in map(cell_text, values) if text.strip()))


def parse_json(cell: Any) -> Texts:
    """Return a cell's reference answers for the `json` metric, as text.

    A mapping, list or boolean is serialised as one JSON answer. Other cells go to `parse_answers`.
    """
    if isinstance(cell, dict | list | bool):
        return (json.dumps(cell, ensure_ascii=False, default=str),)
    return parse_answers(cell)


def parse_structure(value: Any) -> Any:
    """Parse a string that holds a list or mapping, written as JSON or as a Python literal.

    pandas writes such cells as Python literals. Any other `value`, or a string that is malformed or
    nested too deeply, is returned unchanged.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        failures = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
        # NumPy prints ['a' 'b'], which Python would read as the one string "ab".
        is_numpy = re.search(r"""['"]\s+['"]""", value)
        parsers = (json.loads,) if is_numpy else (json.loads, ast.literal_eval)
        for parse in parsers:
            with suppress(*failures):
                parsed = parse(value.strip())
                return value if is_too_deep(parsed) else parsed
    return value


def is_too_deep(value: Any) -> bool:
    """Return whether lists and mappings are nested beyond `MAX_DEPTH`.

    Args:
        value: Anything parsed from JSON.
    """
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list | tuple)]
        if not nested:
            return False
        level = []
        for item in nested:
            level.extend(item.values() if isinstance(item, dict) else item)
    return True
