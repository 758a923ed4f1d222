"""A number from one run, together with how much it owes to each example.

Every statistic here is, at least to first order, a sum over independent units (rows, groups of
rows, or windows). Keeping each unit's term makes any sum or difference of readings paired.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from curlora.errors import InputError
from curlora.records.types import Predictions, Windows


@dataclass(frozen=True)
class Noise:
    """What one task's rows, or one text's windows, add to a reading's error."""

    identity: int
    """Equal only for the same examples in the same order."""
    terms: np.ndarray
    """One for each independent unit. They sum to zero."""
    grain: float = 0.0
    """How far one unit's flipping would move a right-or-wrong score; 0 for any other."""


@dataclass(frozen=True)
class Reading:
    value: float
    noise: dict[str, Noise]

    def __add__(self, other: "Reading") -> "Reading":
        noise = self.noise | other.noise
        for source in self.noise.keys() & other.noise.keys():
            mine, theirs = self.noise[source], other.noise[source]
            if mine.identity != theirs.identity:
                raise InputError(
                    f"{source}: the runs were scored on different examples, so they cannot be "
                    "paired. Score them on the same ones."
                )
            grain = max(mine.grain, theirs.grain)
            noise[source] = Noise(mine.identity, mine.terms + theirs.terms, grain)
        return Reading(self.value + other.value, noise)

    def __mul__(self, factor: float) -> "Reading":
        noise = {
            source: Noise(part.identity, part.terms * factor, part.grain * abs(factor))
            for source, part in self.noise.items()
        }
        return Reading(self.value * factor, noise)

    def __sub__(self, other: "Reading") -> "Reading":
        return self + other * -1


def mean_of(readings: Sequence[Reading]) -> Reading:
    """The mean of readings of one kind: of several tasks, or of one task in several runs."""
    total = reduce(add, readings)
    noise = {}
    for source, part in total.noise.items():
        repeats = sum(source in reading.noise for reading in readings)
        grain = part.grain * repeats / len(readings)
        noise[source] = Noise(part.identity, part.terms / len(readings), grain)
    return Reading(total.value / len(readings), noise)


def minus(first: Reading | None, second: Reading | None) -> Reading | None:
    return first - second if first and second else None


class ScoredRows:
    """The readings of one task at one stage."""

    def __init__(self, task: str, digest: str, rows: Predictions) -> None:
        self.rows = rows
        self._task = task
        self._identity = hash((digest, tuple(rows.examples), tuple(rows.groups or ())))
        self._units = np.unique(rows.groups, return_inverse=True)[1] if rows.groups else None
        self.score = self.mean(rows.scores)

    def mean(self, values: np.ndarray) -> Reading:
        values = np.asarray(values, dtype=float)
        mean = values.mean()
        is_binary = bool(np.all((values == 0) | (values == 1)))
        return self._reading(mean, (values - mean) / len(values), is_binary)

    def always_answering(self, label: str) -> Reading:
        return self.mean(np.array([gold == label for gold in self.rows.gold]))

    def class_measures(self) -> dict[str, Reading]:
        """Macro-F1 and balanced accuracy, over the classes that have gold rows.

        Their terms are first derivatives (the delta method).
        """
        codes = {label: code for code, label in enumerate(dict.fromkeys(self.rows.gold))}
        classes = len(codes)
        gold = np.array([codes[label] for label in self.rows.gold])
        answer = np.array([codes.get(label, classes) for label in self.rows.predictions])
        right = (gold == answer).astype(float)
        hits, support = np.bincount(gold, right), np.bincount(gold)
        mentions = support + np.bincount(answer, minlength=classes)[:classes]
        recall, f1 = hits / support, 2 * hits / mentions
        cost = np.append(f1 / mentions, 0)
        f1_terms = 2 * right / mentions[gold] - cost[gold] - cost[answer]
        recall_terms = (right - recall[gold]) / support[gold]
        return {
            "macro_f1": self._reading(f1.mean(), f1_terms / classes, True),
            "balanced_accuracy": self._reading(recall.mean(), recall_terms / classes, True),
        }

    def _reading(self, value: float, terms: np.ndarray, is_binary: bool) -> Reading:
        if self._units is not None:
            terms = np.bincount(self._units, terms)
        noise = Noise(self._identity, terms, is_binary / len(terms))
        return Reading(float(value), {self._task: noise})


def log_perplexity(text: str, digest: str, windows: Windows) -> Reading:
    """The mean over tokens, never over windows, of the negative log-probability."""
    losses, tokens = -windows.log_likelihood.astype(float), windows.tokens
    mean = losses.sum() / tokens.sum()
    noise = Noise(hash((digest, tuple(tokens.tolist()))), (losses - mean * tokens) / tokens.sum())
    return Reading(float(mean), {f"perplexity of {text}": noise})
