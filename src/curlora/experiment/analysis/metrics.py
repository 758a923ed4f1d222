"""Compute a run's continual-learning metrics, and accuracy and perplexity from plain values.

S[i][j] is the score on task j after training task i, of T tasks; S[0] is the untrained model. A
metric that is undefined for a run is None, never 0.
"""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import numpy as np

from curlora.errors import InputError
from curlora.stats.paired import PairedStatistic, Runs, Trajectory, When, mean_of, minus
from curlora.store.measurements import SHORT_CONTEXT

ROUNDING = 1e-4  # how far above 0 rounding can push the log-probability of a certain token
DEFINITIONS = {
    "average_score": "mean over j of S[T][j]",
    "learning_score": "mean over j of S[j][j]",
    "backward_transfer": "mean over j < T of S[T][j] - S[j][j]",
    "forgetting": "mean over j < T of (max over j <= i < T of S[i][j]) - S[T][j]",
    "perplexity_ratio": "final / initial",
    "short_perplexity_ratio": f"the same, on the first {SHORT_CONTEXT} tokens of each window",
    "forward_transfer": "mean over j > 1 of S[j-1][j] - S[0][j], for tasks that need no head",
    "intransigence": "mean over j of the joint run's score on j - S[j][j]",
}
"""Each metric's formula, as reports print it."""


def run_metrics(run: Trajectory, joint: Runs = ()) -> dict[str, PairedStatistic | None]:
    """Compute every metric in `DEFINITIONS` for one run.

    Args:
        run: The run. Unless it is finished, every metric is None.
        joint: Finished runs of a joint method, for `intransigence`.
    Returns:
        The metrics by name. Each of `RATIOS` is given as its logarithm.
    """
    if run.info.status != "done":
        return dict.fromkeys(DEFINITIONS)
    text = next(iter(run.texts), "")
    learning = None if run.is_joint else mean_score(run, "learned")
    # Use the joint runs with this run's seed, or all of them if none has it.
    joint = [other for other in joint if other.info.seed == run.info.seed] or joint
    return {
        "average_score": mean_score(run, "final"),
        "learning_score": learning,
        "backward_transfer": backward_transfer(run),
        "forgetting": forgetting(run),
        "perplexity_ratio": log_perplexity_ratio(run, text),
        "short_perplexity_ratio": log_perplexity_ratio(run, text, short=True),
        "forward_transfer": forward_transfer(run),
        "intransigence": minus(_mean(mean_score(other, "final") for other in joint), learning),
    }


def mean_score(run: Trajectory, when: When) -> PairedStatistic | None:
    """Return the mean score of a run's trained tasks at `when`, or None if any is missing."""
    return _mean(run.score(task, when) for task in run.info.tasks)


def change_since_learned(run: Trajectory, task: str) -> PairedStatistic | None:
    """Return a task's final score minus its score just after training: S[T][j] - S[j][j].

    A task that is never trained is compared with the untrained model. The result is None for a task
    of the last stage, or if either score is missing.
    """
    if run.stage_number("learned", task) == run.last:
        return None
    return minus(run.score(task, "final"), run.score(task, "learned"))


def backward_transfer(run: Trajectory) -> PairedStatistic | None:
    """Return the mean change in the earlier tasks' scores since each was trained, or None.

    The formula is the mean over j < T of S[T][j] - S[j][j], so a negative value is forgetting.
    """
    return _mean(change_since_learned(run, task) for task in _earlier_tasks(run))


def forgetting(run: Trajectory) -> PairedStatistic | None:
    """Return the mean fall of the earlier tasks from their best score to their final one, or None.

    A task's best score is taken over the stages from its training to the one before the last.
    """

    def fall_from_best(task: str) -> PairedStatistic | None:
        scores = (run.score(task, stage) for stage in range(run.learned_at[task], run.last))
        best = max(filter(None, scores), key=lambda score: score.value, default=None)
        return minus(best, run.score(task, "final"))

    return _mean(map(fall_from_best, _earlier_tasks(run)))


def forward_transfer(run: Trajectory) -> PairedStatistic | None:
    """Return the mean gain on tasks before they are trained, over the untrained model, or None.

    The formula is the mean over j > 1 of S[j-1][j] - S[0][j]. Only tasks that need no head count,
    since the others have no untrained score.
    """
    return _mean(
        minus(run.score(task, stage - 1), run.score(task, 0))
        for task, stage in run.learned_at.items()
        if stage > 1 and run.score(task, 0)
    )


def log_perplexity_ratio(run: Trajectory, text: str, short: bool = False) -> PairedStatistic | None:
    """Return log(final / initial) of a text's perplexity, or None if either is not measured.

    Args:
        run: The run. The result is None if it has no trained stage.
        text: The perplexity text's name.
        short: Count only the first `SHORT_CONTEXT` tokens of each window.
    """
    if run.last == 0:
        return None
    return minus(run.log_perplexity(text, "final", short), run.log_perplexity(text, 0, short))


def compute_accuracy(predictions: Iterable[Any], gold: Iterable[Any]) -> float:
    """Return the fraction of predictions that equal the gold labels.

    Args:
        predictions: Names or numbers, as a list, array or tensor of shape (examples,).
        gold: The true labels, of the same shape and kind.
    Returns:
        The accuracy, from 0 to 1. Empty or mismatched input raises `curlora.InputError`.
    """
    answers = _require_labels(predictions, "predictions")
    truths = _require_labels(gold, "gold")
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
    """Return exp(-mean(log_probs)), where the mean is over tokens and not over windows.

    Args:
        log_probs: The true tokens' natural log-probabilities, as a list, array or tensor of shape
            (tokens,) or (windows, tokens). Windows in a list may differ in length.
    Returns:
        The perplexity. Empty input, or a value above 0, raises `curlora.InputError`.
    """
    try:
        items = _require_list(log_probs, "log_probs")
        parts = [np.asarray(_to_python(part), dtype=float) for part in items]
    except InputError:  # It is a ValueError too, and already has its message.
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"log_probs: is not numbers, or lists of numbers ({error}).") from None
    if any(part.ndim > 1 for part in parts):
        raise InputError("log_probs: has three dimensions. Give only the true token's value.")
    values = np.hstack(parts)
    if not values.size:
        raise InputError("log_probs: is empty. Give at least one value.")
    wrong = np.flatnonzero(~(values <= ROUNDING))  # negated, so that NaN is caught too
    if wrong.size:
        raise InputError(
            f"log_probs: value {wrong[0]} is {values[wrong[0]]}, and a log-probability is at most "
            "0. If these are losses, negate them; if probabilities, take their logarithm."
        )
    with np.errstate(over="ignore"):
        return float(np.exp(-values.mean()))


def _earlier_tasks(run: Trajectory) -> list[str]:
    """Return the tasks that a run trained before its last stage."""
    return [task for task, stage in run.learned_at.items() if stage < run.last]


def _mean(statistics: Iterable[PairedStatistic | None]) -> PairedStatistic | None:
    """Return the mean of some statistics, or None if there are none or any is missing.

    A mean of only those that are present would be a different metric.
    """
    listed = list(statistics)
    known = [statistic for statistic in listed if statistic]
    return mean_of(known) if known and len(known) == len(listed) else None


def _require_labels(values: Iterable[Any], name: str) -> list[Any]:
    """Return the argument `name` as a list of labels, which are strings or numbers other than NaN.

    Raise `InputError` for anything else.
    """
    labels = [_to_python(label) for label in _require_list(values, name)]
    for index, label in enumerate(labels):
        if not isinstance(label, str | Real) or label != label:
            raise InputError(
                f"{name}: item {index} is {label!r}, which is not a label. Give one name or number "
                "for each example; for logits, take the argmax first."
            )
    return labels


def _require_list(values: Any, name: str) -> list[Any]:
    """Return the argument `name` as a list. Raise `InputError` if it is empty or not list-like."""
    values = _to_python(values)
    if isinstance(values, str | bytes | dict | set) or not isinstance(values, Iterable):
        raise InputError(f"{name}: is a {type(values).__name__}. Give a list or an array.")
    items = list(values)
    if not items:
        raise InputError(f"{name}: is empty. Give at least one value.")
    return items


def _to_python(values: Any) -> Any:
    """Convert an array or a tensor, on any device, to Python values."""
    return values.tolist() if hasattr(values, "tolist") else values
