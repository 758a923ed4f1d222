"""The continual-learning metrics of one run. One that is undefined is None, never 0."""

from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import numpy as np

from curlora.analysis.statistics import PairedStatistic, Runs, Trajectory, mean_of, minus
from curlora.errors import InputError

Measure = Callable[[Trajectory], PairedStatistic | None]

DEFINITIONS = {
    "average_score": "mean over j of S[T][j]",
    "learning_score": "mean over j of S[j][j]",
    "backward_transfer": "mean over j < T of S[T][j] - S[j][j]",
    "forgetting": "mean over j < T of (max over j <= i < T of S[i][j]) - S[T][j]",
    "perplexity_ratio": "final / initial",
    "forward_transfer": "mean over j > 1 of S[j-1][j] - S[0][j], for tasks that need no head",
    "intransigence": "mean over j of the joint run's score on j - S[j][j]",
}
"""S[i][j] is the score on task j after training task i, of T tasks."""


def run_metrics(run: Trajectory, joint: Runs = ()) -> dict[str, PairedStatistic | None]:
    """Every metric of a finished run. The perplexity ratio is given as its logarithm."""
    if run.info.status != "done":
        return dict.fromkeys(DEFINITIONS)
    return {
        "average_score": average_score(run),
        "learning_score": learning_score(run),
        "backward_transfer": backward_transfer(run),
        "forgetting": forgetting(run),
        "perplexity_ratio": log_perplexity_ratio(run, run.texts[0]) if run.texts else None,
        "forward_transfer": forward_transfer(run),
        "intransigence": intransigence(run, joint),
    }


def average_score(run: Trajectory) -> PairedStatistic | None:
    return _mean(run.score(task, "final") for task in run.info.tasks)


def learning_score(run: Trajectory) -> PairedStatistic | None:
    return None if run.is_joint else score_when_learned(run)


def score_when_learned(run: Trajectory) -> PairedStatistic | None:
    """The learning score, which for a joint run is its average score."""
    return _mean(run.score(task, "learned") for task in run.info.tasks)


def untrained_score(run: Trajectory) -> PairedStatistic | None:
    return _mean(run.score(task, 0) for task in run.info.tasks)


def change_since_learned(run: Trajectory, task: str) -> PairedStatistic | None:
    """None for the last task. One that is never trained counts from the untrained model."""
    if run.stage_number("learned", task) == run.last:
        return None
    return minus(run.score(task, "final"), run.score(task, "learned"))


def backward_transfer(run: Trajectory) -> PairedStatistic | None:
    return _mean(change_since_learned(run, task) for task in _earlier_tasks(run))


def forgetting(run: Trajectory) -> PairedStatistic | None:
    def fall_from_best(task: str) -> PairedStatistic | None:
        scores = (run.score(task, stage) for stage in range(run.learned_at[task], run.last))
        best = max(filter(None, scores), key=lambda score: score.value, default=None)
        return minus(best, run.score(task, "final"))

    return _mean(map(fall_from_best, _earlier_tasks(run)))


def forward_transfer(run: Trajectory) -> PairedStatistic | None:
    return _mean(
        minus(run.score(task, stage - 1), run.score(task, 0))
        for task, stage in run.learned_at.items()
        if stage > 1 and run.score(task, 0)
    )


def intransigence(run: Trajectory, joint: Runs) -> PairedStatistic | None:
    """Against the joint runs with this run's seed, or all of them if none has it."""
    same_seed = [other for other in joint if other.info.seed == run.info.seed]
    return minus(_mean(map(average_score, same_seed or joint)), learning_score(run))


def log_perplexity_ratio(run: Trajectory, text: str) -> PairedStatistic | None:
    if run.last == 0:
        return None
    return minus(run.log_perplexity(text, "final"), run.log_perplexity(text, 0))


def _earlier_tasks(run: Trajectory) -> list[str]:
    return [task for task, stage in run.learned_at.items() if stage < run.last]


def _mean(readings: Iterable[PairedStatistic | None]) -> PairedStatistic | None:
    """None if any is missing: a mean of the rest would be another metric."""
    listed = list(readings)
    known = [reading for reading in listed if reading]
    return mean_of(known) if known and len(known) == len(listed) else None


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
