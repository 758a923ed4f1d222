"""Compare a generated answer with the reference answer: as words, as a number, or as JSON."""

import json
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import regex

from curlora.data.cells import FULL_WIDTH, is_too_deep

NOT_JSON = object()
THINKING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>"))

_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_THOUSANDS = r"(?<!\d[.,]?)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)"
_NO_SPACES = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_NUMBER_REWRITES: list[tuple[Any, Any]] = [
    (regex.compile(rf"(?=[{_NO_SPACES}])(?!\p{{P}})\X"), r" \g<0> "),
    (regex.compile(r"\\?\$"), ""),
    (regex.compile(r"\u2212|[\u2010-\u2013](?=\d)"), "-"),
    (regex.compile(r"(?<=\d)\{,\}(?=\d)"), ","),  # LaTeX's thousands
    (regex.compile(_THOUSANDS), lambda found: found[0].replace(",", "")),
    (regex.compile(r"(?<![\w.])\.(?=\d)"), "0."),
]
_SIGN = r"(?<![\w)\]}%-])-"
_WORD_REWRITES = [
    # Only before a word, so that the option "A" stays, alone or in "A, B".
    (regex.compile(r"(?<![\w'\u2019.-])(?:an?|the)\s+(?!(?:and|or)\b)(?=\p{P}*(?:\w\w|\d))"), " "),
    (regex.compile(r"(?<!\w)\+(?=\d)"), ""),
    (regex.compile(r"(?<=\d)(?![.,/:]\d)\p{P}+(?=\d)"), " "),
    (
        regex.compile(
            rf"({_SIGN}(?=[\w(\\])|(?<=\d)[.,/:](?=\d)|(?<=\b[a-g])[#-](?![\w-]))|[\p{{P}}\p{{Cf}}`|~]"
        ),
        r"\1",
    ),
    (regex.compile(r"\p{S}"), r" \g<0> "),
]
_NUMBER = regex.compile(
    rf"(?:{_SIGN})?\d{{1,100}}(?:/[1-9]\d{{0,99}}|(?:\.\d{{1,100}})?(?:e[-+]?\d\d?\b)?)"
)
_LATEX_FRACTION = regex.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_FINAL_ANSWER_MARKERS = (
    r"(?<!#)####(?=\s*-?\d)",
    r"\\boxed\{",
    r"(?i)\banswer(?: is|:)\W*?(?=-?\d)",
)
_FENCE = regex.compile(r"```(?:json)?(.*?)```", regex.DOTALL | regex.IGNORECASE)


def without_thinking(text: str, tags: Sequence[tuple[str, str]] = THINKING_TAGS) -> str:
    """Return a reply without its leading reasoning block, such as <think>...</think>.

    If the block is never closed, the result is "".

    Args:
        text: A reply.
        tags: The pairs that open and close reasoning.
    """
    for opener, closer in tags:
        before, closed, after = text.partition(closer)
        # The prompt may have opened the thought.
        was_open = closed == "</think>" and opener not in before
        if was_open or before.lstrip().startswith(opener):
            return after.lstrip()
    return text


def words(text: str) -> list[str]:
    """Split a text into normalised words, without case, punctuation or articles.

    Signs, decimal points, fractions and symbols stay. In a script without spaces, each character is
    a word. A text of punctuation alone, such as ":)", keeps its punctuation.

    Args:
        text: An answer.
    """
    plain = _normalize_numbers(text).casefold()
    for pattern, replacement in _WORD_REWRITES:
        plain = pattern.sub(replacement, plain)
    return plain.split() or text.split()


def squad_words(text: str) -> list[str]:
    """Split a text into normalised words as SQuAD's script does (Rajpurkar et al., 2016).

    Args:
        text: An answer.
    """
    bare: str = regex.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(_ASCII_PUNCTUATION))
    return bare.split()


def same_words(said: str, right: str, split: Callable[[str], list[str]] = words) -> float:
    """Return the exact-match score: 1.0 if two answers have the same normalised words, else 0.0.

    Args:
        said: The model's answer.
        right: The reference answer.
        split: Splits a text into normalised words.
    """
    return float(split(said) == split(right))


def word_f1(said: str, right: str, split: Callable[[str], list[str]] = words) -> float:
    """Return the F1 score of the word overlap between two answers, or 1.0 if both are empty.

    Args:
        said: The model's answer.
        right: The reference answer.
        split: Splits a text into normalised words.
    """
    ours, theirs = Counter(split(said)), Counter(split(right))
    total = ours.total() + theirs.total()
    return 2 * (ours & theirs).total() / total if total else 1.0


def final_number(text: str) -> Fraction | None:
    r"""Return the number that a text gives as its final answer, or None if it has no number.

    That is the number after `####`, in `\boxed`, or after "answer is". Without any of those
    markers, it is the last number in the text.

    Args:
        text: A worked answer, or a bare number.
    """
    text = _LATEX_FRACTION.sub(r"\1/\2", _normalize_numbers(text))
    for marker in _FINAL_ANSWER_MARKERS:
        *before, after = regex.split(marker, text)
        found = _NUMBER.search(after) if before else None
        if found:
            return Fraction(found[0])
    numbers = _NUMBER.findall(text)
    return Fraction(numbers[-1]) if numbers else None


def same_number(said: str, right: str) -> float:
    """Return 1.0 if the answer `said` has the final number of the reference `right`, else 0.0."""
    number = final_number(said)
    return float(number is not None and number == final_number(right))


def json_value(text: str) -> Any:
    """Parse a text, or else a Markdown code block in it, as JSON. Return `NOT_JSON` on failure.

    Args:
        text: An answer.
    """
    for candidate in (text, *_FENCE.findall(text)):
        with suppress(ValueError, RecursionError):
            value = json.loads(candidate)
            return NOT_JSON if is_too_deep(value) else value
    return NOT_JSON


def equal_values(a: Any, b: Any) -> bool:
    """Return whether the JSON values `a` and `b` are equal.

    The order of keys is ignored, 1 equals 1.0, and true does not equal 1.
    """
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(equal_values(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(equal_values, a, b))
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)


def same_json(said: str, right: str) -> float:
    """Return 1.0 if the answer `said` is valid JSON equal to the reference `right`, else 0.0."""
    value = json_value(said)
    return float(value is not NOT_JSON and equal_values(value, json_value(right)))


def _normalize_numbers(text: str) -> str:
    """Return `text` with its numbers in one notation, such as "1000" for "$1,000".

    Also puts spaces around each character of a script without spaces, such as Chinese.
    """
    text = unicodedata.normalize("NFC", text).translate(FULL_WIDTH)
    for pattern, replacement in _NUMBER_REWRITES:
        text = pattern.sub(replacement, text)
    return text
