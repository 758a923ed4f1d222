"""Calibrate a classifier's probabilities on held-out rows, and choose when it should abstain."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from curlora.store.manifest import TaskInfo
from curlora.store.measurements import Evaluation, Predictions
from curlora.store.run_records import RunInfo

COVERAGES = (1.0, 0.99, 0.98, 0.95, 0.9, 0.8, 0.7, 0.5)
"""The shares of held-out rows for which reports and exports give a threshold."""
_ROUNDING = 1e-6
_TEMPERATURES = (0.1, 10.0)


@dataclass(frozen=True)
class Calibration:
    """How sure a classifier is on its held-out rows, and whether it is right on them.

    Args:
        temperature: What its logits are divided by.
        confidence: Each row's highest probability at that temperature, in falling order.
        is_right: 1 or 0 for each of those rows.
    """

    temperature: float
    confidence: np.ndarray
    is_right: np.ndarray

    @classmethod
    def of(
        cls, run: RunInfo, measured: Evaluation, tasks: Iterable[TaskInfo], head: str | None
    ) -> "Calibration | None":
        """Return a head's calibration at one stage, or None if no held-out row was scored.

        Only a `ridge` head gets a temperature. The others were trained to give probabilities.

        Args:
            run: The run.
            measured: The stage's results. Its `dev` rows are used if it has any.
            tasks: The experiment's tasks. Those that are only watched do not count.
            head: The head's name.
        """
        names = [task.name for task in tasks if head and task.head == head and task.train]
        for by_task in (measured.dev, measured.predictions):
            splits = [by_task[name] for name in names if name in by_task]
            if splits and all(rows.probabilities is not None for rows in splits):
                return cls.fit(splits, has_temperature=run.is_ridge)
        return None

    @classmethod
    def fit(cls, splits: list[Predictions], has_temperature: bool) -> "Calibration":
        """Return the calibration of one head, from its predictions on some held-out splits."""
        probabilities = np.vstack([np.asarray(rows.probabilities, float) for rows in splits])
        with np.errstate(divide="ignore"):
            logits = np.log(probabilities)
        temperature = 1.0
        if has_temperature:
            gold = np.array([label for rows in splits for label in rows.gold])
            temperature = _best_temperature(logits, gold[:, None] == np.array(splits[0].classes))
        confidence = softmax(logits / temperature, axis=1).max(1)
        order = np.argsort(-confidence, kind="stable")
        is_right = np.concatenate([rows.scores for rows in splits])
        return cls(temperature, confidence[order], is_right[order])

    def threshold(self, coverage: float) -> float:
        """Return the probability that a share `coverage` of the held-out rows reach."""
        if coverage == 1:
            return 0.0
        # Halfway from the last row that is kept to the next, so that rounding decides on neither.
        last = self.confidence[self._kept(coverage) - 1]
        lower = self.confidence[self.confidence < last - _ROUNDING]
        return float((last + lower[0]) / 2 if len(lower) else last - _ROUNDING)

    def accuracy(self, coverage: float) -> float:
        """Return the accuracy on the share `coverage` of held-out rows that it is surest of."""
        return float(self.is_right[: self._kept(coverage)].mean())

    def _kept(self, coverage: float) -> int:
        """Return the fewest rows that are at least a share `coverage` of all."""
        return max(1, math.ceil(round(coverage * len(self.confidence), 9)))


def _best_temperature(logits: np.ndarray, is_gold: np.ndarray) -> float:
    """Return the temperature with the least cross-entropy.

    Args:
        logits: Shape (rows, classes). A class that is never predicted has minus infinity.
        is_gold: True at each row's class.
    """
    possible = np.isfinite(logits)
    usable = (is_gold & possible).any(1)
    if not usable.any():
        return 1.0
    logits, is_gold, possible = logits[usable], is_gold[usable], possible[usable]
    # As in Platt scaling, a few rows that are all right are no proof that every row will be.
    doubt = 1 / (len(logits) + 2)
    targets = (1 - doubt) * is_gold + doubt * possible / possible.sum(1, keepdims=True)

    def loss(log_temperature: float) -> float:
        log_probs = log_softmax(logits / math.exp(log_temperature), axis=1)
        return float(-(targets[possible] * log_probs[possible]).sum())

    return math.exp(minimize_scalar(loss, bounds=np.log(_TEMPERATURES), method="bounded").x)
