"""Tell whether an input column gives the answer away. `init` and `check` share this test."""

import re
from collections.abc import Sequence
from itertools import pairwise

from curlora.data.tables import label_key, name_words

_WORKINGS = {"solution", "rationale", "explanation", "reasoning", "justification", "cot"}
# The answer is rightly found in these, as in SQuAD.
_TO_BE_READ = {
    *("context", "passage", "paragraph", "document", "article", "story", "text", "input"),
    *("question", "prompt", "instruction", "options", "choices"),
}
_NEARLY_ALL = 0.9
_FEWEST_ROWS = 4


def giveaway(
    column: str, texts: Sequence[str], answers: Sequence[str], *, has_classes: bool, is_alone: bool
) -> str | None:
    """Say how a column gives the answer away, or return None if it does not seem to.

    Args:
        column: The column's name.
        texts: Its cells, in a sample of the rows.
        answers: Those rows' classes or answers.
        has_classes: Whether the answers are classes.
        is_alone: Whether it is the only input, which must hold all that the answer follows from.
    """
    rows = [(t.strip(), a.strip()) for t, a in zip(texts, answers, strict=True) if t.strip() and a]
    words = set(name_words(column))
    if len(rows) < _FEWEST_ROWS:
        return None
    if has_classes:
        values, classes = {text for text, _ in rows}, {label_key(label) for _, label in rows}
        is_decided = len({(text, label_key(label)) for text, label in rows}) == len(values)
        repeats = len(values) <= len(rows) / 2 and (len(values) == len(classes) or not is_alone)
        if is_decided and repeats and 1 < len(classes) <= len(values) <= 3 * len(classes):
            return "has one label for each of its values"
    if is_alone:
        return None
    count = 0 if words & _TO_BE_READ else sum(_holds(*row) for row in rows)
    if count >= _NEARLY_ALL * len(rows):
        by_chance = sum(_holds(a[0], b[1]) for a, b in pairwise(rows) if a[1] != b[1])
        if by_chance < len(rows) / 4:
            return f"holds the answer in {count:,} of {len(rows):,} rows"
    return "is named as the working that leads to the answer" if words & _WORKINGS else None


def _holds(text: str, answer: str) -> bool:
    text, answer = text.casefold(), answer.casefold()
    return answer in text and bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text))
