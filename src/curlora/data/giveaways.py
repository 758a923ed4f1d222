"""Detect label leakage: an input column that reveals the answer. Used by `init` and `check`."""

import re
from collections.abc import Sequence
from itertools import pairwise

from curlora.data.cells import label_key
from curlora.data.tables import name_words

_REASONING_COLUMN_WORDS = {
    "solution",
    "rationale",
    "explanation",
    "reasoning",
    "justification",
    "cot",
}
# Columns with these names are meant to contain the answer, as SQuAD's passages do.
_READING_COLUMN_WORDS = {
    *("context", "passage", "paragraph", "document", "article", "story", "text", "input"),
    *("question", "prompt", "instruction", "options", "choices"),
}
_NEARLY_ALL = 0.9
_MIN_ROWS = 4


def label_leak(
    column: str, texts: Sequence[str], answers: Sequence[str], *, has_classes: bool, is_alone: bool
) -> str | None:
    """Describe how an input column leaks the answer, or return None if no leak is seen.

    A column leaks if its values determine the class, if it contains the answer in nearly every row,
    or if its name (such as "rationale") says that it holds the reasoning behind the answer.

    Args:
        column: The column's name.
        texts: The column's cells, in a sample of the rows.
        answers: The classes or answers of the same rows.
        has_classes: Whether the answers are classes.
        is_alone: Whether the column is the only input. The answer must then follow from the column,
            so only a one-to-one match with the classes counts as a leak.

    Returns:
        A phrase to put after the column's name, such as "holds the answer in 9 of 9 rows".
    """
    rows = [(t.strip(), a.strip()) for t, a in zip(texts, answers, strict=True) if t.strip() and a]
    words = set(name_words(column))
    if len(rows) < _MIN_ROWS:
        return None
    if has_classes:
        values = {text for text, _ in rows}
        classes = {label_key(label) for _, label in rows}
        determines_class = len({(text, label_key(label)) for text, label in rows}) == len(values)
        repeats = len(values) <= len(rows) / 2 and (len(values) == len(classes) or not is_alone)
        if determines_class and repeats and 1 < len(classes) <= len(values) <= 3 * len(classes):
            return "has one label for each of its values"
    if is_alone:
        return None
    count = 0 if words & _READING_COLUMN_WORDS else sum(_contains_answer(*row) for row in rows)
    if count >= _NEARLY_ALL * len(rows):
        # A short answer turns up in any text, so compare with the next row's different answer.
        by_chance = sum(
            _contains_answer(text, next_answer)
            for (text, answer), (_, next_answer) in pairwise(rows)
            if answer != next_answer
        )
        if by_chance < len(rows) / 4:
            return f"holds the answer in {count:,} of {len(rows):,} rows"
    if words & _REASONING_COLUMN_WORDS:
        return "is named as the working that leads to the answer"
    return None


def _contains_answer(text: str, answer: str) -> bool:
    """Return whether `answer` occurs in `text` as whole words, ignoring case."""
    text, answer = text.casefold(), answer.casefold()
    return answer in text and bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text))
