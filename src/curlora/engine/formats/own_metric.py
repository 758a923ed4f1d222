"""A user's own score for generated answers: `function(prediction, answers) -> float`."""

import math
import traceback
from collections.abc import Callable
from typing import Any

from curlora.data.examples import Example
from curlora.engine.user_code import load_object
from curlora.errors import InputError
from curlora.experiment import Task
from curlora.experiment.strategies import source_of
from curlora.experiment.tasks import METRICS
from curlora.identity import digest

Metric = Callable[[str, Example], float]


def metric_name(task: Task) -> str:
    if task.metric in METRICS:
        return str(task.metric)
    own = task.metric_function[1] if task.metric_function else getattr(task.metric, "__name__", "")
    return own if own.isidentifier() and own not in (*METRICS, "accuracy") else "own_metric"


def metric_identity(task: Task) -> str:
    """Changes when the function is edited, so that the task is scored again."""
    if task.metric_function:
        return digest(metric_name(task), task.metric_function[0].read_bytes().hex())
    return task.metric if isinstance(task.metric, str) else digest(source_of(task.metric))


def load_metric(task: Task) -> Metric | None:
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
