"""Score a generated answer: by exact match, by token F1, or by a user's own function.

The first two are SQuAD's (Rajpurkar et al., 2016).
"""

import math
import re
import string
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from curlora.config import TaskConfig
from curlora.config.tasks import METRICS
from curlora.config.user_code import callable_identity, load_object
from curlora.data.examples import Example
from curlora.errors import InputError
from curlora.hashing import digest

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:an?|the)\b")


Metric = Callable[[str, Example], float]


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    return float(any(_words(prediction) == _words(answer) for answer in answers))


def token_f1(prediction: str, answers: Sequence[str]) -> float:
    return max(_f1(Counter(_words(prediction)), Counter(_words(answer))) for answer in answers)


def _words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _f1(said: Counter[str], wanted: Counter[str]) -> float:
    total = said.total() + wanted.total()
    return 2 * (said & wanted).total() / total if total else 1.0


def metric_name(task: TaskConfig) -> str:
    """Return what results call the task's metric."""
    if task.metric in METRICS:
        return str(task.metric)
    own = task.metric_function[1] if task.metric_function else getattr(task.metric, "__name__", "")
    return own if own.isidentifier() and own not in (*METRICS, "accuracy") else "own_metric"


def metric_identity(task: TaskConfig) -> str:
    """Return a value that changes when the metric does, so that the task is scored again."""
    if task.metric_function:
        return digest(metric_name(task), task.metric_function[0].read_bytes().hex())
    return task.metric if isinstance(task.metric, str) else callable_identity(task.metric)


def load_metric(task: TaskConfig) -> Metric | None:
    """Return the user's own metric, with its errors made readable, or None for a built-in one."""
    if task.metric in METRICS:
        return None
    function: Any = load_object(*task.metric_function) if task.metric_function else task.metric

    def checked(prediction: str, example: Example) -> float:
        start = f"{example.where}: the metric of {task.name}"
        try:
            score = float(function(prediction, list(example.answers)))
        except Exception as error:
            # Not the error's own words, which may quote the row and are stored with the run.
            line = traceback.extract_tb(error.__traceback__)[:2][-1].lineno
            raise InputError(
                f"{start} raised {type(error).__name__} at line {line}. Correct it, and run again."
            ) from None
        if not math.isfinite(score):
            raise InputError(f"{start} gave {score}. Make it give a finite number.")
        return score

    return checked
