"""The metrics that score a generated answer: the built-in ones, and a user's own function."""

import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from curlora.config import TaskConfig
from curlora.config.metric_names import ALWAYS_MEASURED, metric_name
from curlora.config.tasks import METRICS
from curlora.config.user_code.files import imported_code, load_object
from curlora.config.user_code.identity import callable_identity
from curlora.data.answers import same_json, same_number, same_words, squad_words, word_f1
from curlora.data.examples import Example
from curlora.data.facts import checked_f1
from curlora.data.tool_calls import same_calls
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.store.measurements import Predictions

Metric = Callable[[str, Example], float]

_COMPARISONS: dict[str, Callable[[str, str], float]] = {
    "exact_match": same_words,
    "f1": word_f1,
    "squad_exact_match": partial(same_words, split=squad_words),
    "squad_f1": partial(word_f1, split=squad_words),
    "checked_f1": checked_f1,
    "final_number": same_number,
    "json": same_json,
    "tool_call": same_calls,
}


def best_score(metric: str, prediction: str, answers: Sequence[str]) -> float:
    """Return the highest score that the built-in `metric` gives `prediction` over `answers`."""
    return max(_COMPARISONS[metric](prediction, answer) for answer in answers)


def score_texts(task: TaskConfig, examples: Sequence[Example], rows: Predictions) -> Predictions:
    """Score generated answers with the task's metric, and also measure the standard metrics.

    Args:
        task: The task's settings, which name the metric.
        examples: The examples, with their correct answers.
        rows: The model's answers, and any measures taken so far.
    Returns:
        A copy of `rows`, with the task's metric in `scores` and the other metrics in `measures`.
    """
    measures = dict(rows.measures)
    if task.writes_answers:
        for name, score in _text_metrics(task).items():
            measures[name] = np.array(list(map(score, rows.predictions, examples)))
    scores = measures.pop(metric_name(task))
    gold = [example.right_answers[0] for example in examples]
    return replace(rows, gold=gold, scores=scores, measures=measures)


def _text_metrics(task: TaskConfig) -> dict[str, Metric]:
    """Return the metric functions to compute, by name: exact match, F1 and the task's metric.

    If the task uses one of the two SQuAD metrics, both are included.
    """
    name = metric_name(task)
    requested = ("squad_exact_match", "squad_f1") if name.startswith("squad_") else (name,)
    metrics: dict[str, Metric] = {
        each: partial(_score_example, each)
        for each in (*ALWAYS_MEASURED, *requested)
        if each in _COMPARISONS
    }
    custom_metric = load_metric(task)
    if custom_metric:
        metrics[name] = custom_metric
    return metrics


def _score_example(metric: str, prediction: str, example: Example) -> float:
    """Return a prediction's best score by a built-in metric over the example's right answers."""
    if metric == "checked_f1":  # an answer may repeat the figures and names in its prompt
        prompt = "\n".join(example.texts)
        return max(checked_f1(prediction, right, prompt) for right in example.right_answers)
    return best_score(metric, prediction, example.right_answers)


def metric_identity(task: TaskConfig) -> str:
    """Return a value that changes when the metric does, so that the task is scored again."""
    if task.metric_function:
        file = task.metric_function[0]
        return digest(metric_name(task), file.read_bytes().hex(), *imported_code(file))
    return task.metric if isinstance(task.metric, str) else callable_identity(task.metric)


def load_metric(task: TaskConfig) -> Metric | None:
    """Return the task's user-defined metric function, or None if the metric is built in.

    The returned function raises `InputError`, naming the row, if the user's code fails or gives a
    score that is not finite.
    """
    if task.metric in METRICS:
        return None
    function: Any = load_object(*task.metric_function) if task.metric_function else task.metric

    def checked(prediction: str, example: Example) -> float:
        """Return the user's metric for a prediction, or raise `InputError` if the metric fails."""
        start = f"{example.where}: the metric of {task.name}"
        try:
            score = float(function(prediction, example.right_answers))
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
