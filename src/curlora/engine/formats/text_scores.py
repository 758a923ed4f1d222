"""Exact match and token F1, as SQuAD defines them (Rajpurkar et al., 2016)."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:an?|the)\b")


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    return float(any(_words(prediction) == _words(answer) for answer in answers))


def token_f1(prediction: str, answers: Sequence[str]) -> float:
    return max(_f1(Counter(_words(prediction)), Counter(_words(answer))) for answer in answers)


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _f1(said: Counter[str], wanted: Counter[str]) -> float:
    total = said.total() + wanted.total()
    return 2 * (said & wanted).total() / total if total else 1.0
