"""Accuracy and perplexity of plain lists, for use on their own."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from curlora.errors import InputError

ROUNDING = 1e-4
"""How far above 0 rounding can push the log-probability of a certain token."""


def compute_accuracy(predictions: Iterable[Any], gold: Iterable[Any]) -> float:
    """The share of `predictions` that equal `gold`. Both hold one label for each example."""
    answers, truths = _labels(predictions, "predictions"), _labels(gold, "gold")
    if len(answers) != len(truths):
        raise InputError(
            f"There are {len(answers):,} predictions and {len(truths):,} gold labels. Give one of "
            "each for every example."
        )
    if {isinstance(a, str) for a in answers}.isdisjoint(isinstance(t, str) for t in truths):
        raise InputError(
            f"The predictions are like {answers[0]!r} and the gold labels like {truths[0]!r}, so "
            "none could match. Give both as names or both as numbers."
        )
    return sum(1 for a, t in zip(answers, truths, strict=True) if a == t) / len(truths)


def compute_perplexity(log_probs: Iterable[Any]) -> float:
    """exp(-mean) of the true tokens' natural log-probabilities.

    `log_probs` is one sequence, or one for each window. The mean is over tokens either way.
    """
    try:
        parts = [np.asarray(_plain(part), dtype=float) for part in _listed(log_probs, "log_probs")]
    except (TypeError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"log_probs: is not numbers, or lists of numbers ({error}).") from None
    if any(part.ndim > 1 for part in parts):
        raise InputError("log_probs: has three dimensions. Give only the true token's value.")
    values = np.hstack(parts)
    if not values.size:
        raise InputError("log_probs: is empty. Give at least one value.")
    if (wrong := np.flatnonzero(~(values <= ROUNDING))).size:
        raise InputError(
            f"log_probs: value {wrong[0]} is {values[wrong[0]]}, and a log-probability is at most "
            "0. If these are losses, negate them; if probabilities, take their logarithm."
        )
    with np.errstate(over="ignore"):
        return float(np.exp(-values.mean()))


def _labels(values: Iterable[Any], name: str) -> list[Any]:
    labels = [_plain(label) for label in _listed(values, name)]
    for index, label in enumerate(labels):
        if not isinstance(label, str | Real) or label != label:
            raise InputError(
                f"{name}: item {index} is {label!r}, which is not a label. Give one name or number "
                "for each example; for logits, take the argmax first."
            )
    return labels


def _listed(values: Any, name: str) -> list[Any]:
    values = _plain(values)
    if isinstance(values, str | bytes | dict | set) or not isinstance(values, Iterable):
        raise InputError(f"{name}: is a {type(values).__name__}. Give a list or an array.")
    if not (items := list(values)):
        raise InputError(f"{name}: is empty. Give at least one value.")
    return items


def _plain(values: Any) -> Any:
    """Arrays and tensors, on any device, as Python values."""
    return values.tolist() if hasattr(values, "tolist") else values
