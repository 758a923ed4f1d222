"""A metric that is given from Python is scored again when anything that it holds changes."""

import re
import threading
from functools import partial

import numpy as np
import pytest

from curlora.config.user_code.identity import callable_identity
from tests.support import run


def constant(prediction, answers, value=0):
    return value


def closure(value):
    return lambda prediction, answers: value


def default(value):
    return lambda prediction, answers, value=value: value


class Scorer:
    def __init__(self, value):
        self.value = value

    def __call__(self, prediction, answers):
        return self.value

    def score(self, prediction, answers):
        return self.value


def in_a_notebook(value):
    cell = f"VALUE = {value}\ndef helper(): return [VALUE for _ in 'x'][0]\n"
    cell += "def metric(prediction, answers): return helper()"
    exec(cell, namespace := {"__name__": "__main__"})
    return namespace["metric"]


KINDS = {
    "partial": lambda value: partial(constant, value=value),
    "closure": closure,
    "default": default,
    "object": Scorer,
    "method": lambda value: Scorer(value).score,
    "global": in_a_notebook,
    "array": lambda value: closure(np.array(value)),
    "partial of a closure": lambda value: partial(closure(value)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_value_rescores_and_the_same_one_does_not(experiment, tmp_path, kind):
    def score(value):
        task = {"name": "t", "watch": True, "format": "generation", "metric": KINDS[kind](value)}
        task |= {"eval": [{"text": "the cat", "answer": "dog"}], "max_new_tokens": 1}
        values = experiment | {"methods": ["frozen"], "tasks": [task], "perplexity": None}
        [result] = run(values, tmp_path / "out").runs
        [file] = tmp_path.glob("out/runs/*/stage-0/*.parquet")
        return result.initial_scores, file.stat().st_mtime_ns

    first = score(0.25)
    assert first[0] == [0.25]
    assert score(0.25) == first
    assert score(0.75)[0] == [0.75]


def test_containers_count_by_their_contents():
    def identity(word):
        return callable_identity(closure({"words": {"a", word}, "pattern": re.compile(word)}))

    assert identity("b") == identity("b") != identity("c")


def test_what_cannot_be_hashed_never_passes_for_unchanged():
    metric = closure([threading.Lock(), (number for number in range(3))])
    assert callable_identity(metric) != callable_identity(metric)
