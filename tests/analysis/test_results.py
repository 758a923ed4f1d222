import json
import math

import numpy as np
import pytest

from curlora import InputError, compute_accuracy, compute_perplexity
from curlora.analysis.results import summarise
from curlora.analysis.study import Study
from tests.analysis.synthetic import answers, make_records, make_run, two_tasks

MATRIX = [{"a": 0.8}, {"a": 0.9, "b": 0.7}, {"a": 0.6, "b": 0.65, "c": 0.9}]


def results(*runs, **manifest):
    return summarise(Study(make_records(runs, **manifest)))


def verdicts(found, question):
    return {
        (c.method, c.against, c.task): c.verdict
        for c in found.comparisons
        if c.question == question
    }


def test_every_metric_by_hand():
    ahead = [MATRIX[0] | {"b": 0.6, "c": 0.5}, MATRIX[1] | {"c": 0.7}, MATRIX[2]]
    run = make_run("lora", ahead, initial={"a": 0.5, "b": 0.5, "c": 0.4}, perplexity=(40, 50))
    joint = make_run("lora-joint", [{"a": 0.9, "b": 0.9, "c": 0.9}], trains=[["a", "b", "c"]])
    other = make_run("full", [{"a": 1, "b": 1, "c": 1}], trains=[["a", "b", "c"]])
    ours, ceiling, _ = results(run, joint, other).runs
    assert ours.metrics == pytest.approx(
        {
            "average_score": 2.15 / 3,
            "learning_score": 0.8,
            "backward_transfer": (-0.2 - 0.05) / 2,
            "forgetting": (0.3 + 0.05) / 2,
            "perplexity_ratio": 1.25,
            "forward_transfer": (0.1 + 0.3) / 2,
            "intransigence": 0.1,
        }
    )
    assert {name for name, value in ceiling.metrics.items() if value is not None} == {
        "average_score"
    }


def test_an_undefined_metric_is_null():
    [run] = results(make_run("lora", MATRIX[:1])).runs
    assert {name: value for name, value in run.metrics.items() if value is not None} == {
        "average_score": 0.8,
        "learning_score": 0.8,
    }


def test_a_watched_task_is_a_column_outside_the_metrics():
    matrix = [{"w": 0.5, "a": 0.9}, {"w": 0.3, "a": 0.9, "b": 0.9}]
    found = results(make_run("lora", matrix, tasks=["a", "b"], initial={"w": 0.7}))
    [run] = found.runs
    assert (run.tasks, run.initial_scores) == (["a", "b", "w"], [None, None, 0.7])
    assert run.scores == [[0.9, None, 0.5], [0.9, 0.9, 0.3]]
    assert (run.metrics["average_score"], run.metrics["forgetting"]) == (0.9, 0)
    [change] = [c for c in found.comparisons if c.task == "w"]
    assert (change.estimate.value, change.verdict) == (pytest.approx(-0.4), "lower")


def test_a_diverged_seed_is_counted_beside_the_mean():
    lost = make_run("lora", [{"a": 0.1}, {}], tasks=["a", "b"], seed=2, status="diverged")
    found = results(two_tasks("lora", 0.8, 0.8), two_tasks("lora", 0.9, 0.9, seed=1), lost)
    [method] = found.methods
    assert method.runs == {"done": 2, "diverged": 1}
    assert method.metrics["average_score"].value == pytest.approx(0.85)
    assert found.runs[2].scores == [[0.1, None], [None, None]]
    assert set(found.runs[2].metrics.values()) == {None}


def test_a_perplexity_beyond_floats_is_still_strict_json():
    run = two_tasks("lora", perplexity=(40, 40))
    run.stages[-1].windows["prose"].log_likelihood[:] *= 1000
    written = json.loads(results(run).model_dump_json(), parse_constant=pytest.fail)
    assert written["runs"][0]["metrics"]["perplexity_ratio"] > 1e300


def test_the_comparisons_find_what_is_there_and_no_more():
    found = results(
        two_tasks("frozen", 0.6, 0.6),
        two_tasks("probe", 0.7, 0.7),
        two_tasks("lora", 0.9, 0.6),
        two_tasks("curlora", 0.705, 0.7),
    )
    assert {
        ("lora", "frozen", None): "higher",
        ("lora", "probe", "b"): "higher",
        ("curlora", "frozen", None): "higher",
        ("curlora", "probe", None): "not detectable",
    }.items() <= verdicts(found, "learning").items()
    assert verdicts(found, "retention") == {
        ("lora", None, None): "lower",
        ("lora", None, "a"): "lower",
        ("curlora", None, None): "not detectable",
        ("curlora", None, "a"): "not detectable",
    }


def test_without_a_control_learning_is_over_the_untrained_model():
    found = results(two_tasks("lora", 0.9, 0.9, initial={"a": 0.6, "b": 0.9}))
    assert verdicts(found, "learning") == {
        ("lora", "the untrained model", None): "higher",
        ("lora", "the untrained model", "a"): "higher",
        ("lora", "the untrained model", "b"): "not detectable",
    }


def test_what_is_detectable_alone_may_not_be_among_many():
    """Eight rows lost and none gained: p is about 0.01."""
    alone = [two_tasks("m", 0.9, 0.86)]
    among_many = alone + [two_tasks(f"m{n}") for n in range(9)]
    assert verdicts(results(*alone), "retention")["m", None, None] == "lower"
    assert verdicts(results(*among_many), "retention")["m", None, None] == "not detectable"


def test_methods_are_compared_on_the_orders_that_both_finished():
    easy, hard = two_tasks("x", 0.9, 0.9), two_tasks("x", 0.5, 0.5, order=1)
    found = results(easy, hard, two_tasks("y", 0.9, 0.9))
    assert {c.estimate.value for c in found.comparisons if c.question == "methods"} == {0}


def test_many_methods_are_compared_with_the_best():
    found = results(*(make_run(f"m{n}", [{"a": 0.9 if n == 5 else 0.6}]) for n in range(20)))
    assert [c.against for c in found.comparisons if c.measure == "average_score"] == ["m5"] * 19
    assert {c.against for c in found.comparisons} == {"m5"}


def test_two_methods_can_differ_in_learning_and_end_level():
    found = results(two_tasks("steady", 0.8, 0.8), two_tasks("quick", 0.9, 0.7))
    between = {
        c.measure: (c.method, round(c.estimate.value, 9), c.verdict)
        for c in found.comparisons
        if c.question == "methods"
    }
    assert between == {
        "average_score": ("quick", 0, "not detectable"),
        "learning_score": ("quick", 0.1, "higher"),
        "backward_transfer": ("quick", -0.2, "lower"),
    }


@pytest.mark.parametrize(
    ("metric", "best"), [("average_score", "steady"), ("learning_score", "quick")]
)
def test_a_sweep_is_picked_on_dev_rows(metric, best):
    def setting(name, on_eval, learned, kept, **info):
        run = two_tasks(name, on_eval, on_eval, family="lora", **info)
        run.stages[0].dev = {"a": answers(learned)}
        run.stages[1].dev = {"a": answers(kept), "b": answers(learned)}
        return run

    found = results(
        setting("lucky", 1.0, 0.6, 0.6),
        setting("steady", 0.7, 0.8, 0.8),
        setting("quick", 0.7, 0.9, 0.5),
        setting("wild", 0.7, 1.0, 1.0),
        setting("wild", 0.7, 1.0, 1.0, seed=1, status="diverged"),
        select=metric,
    )
    [pick] = found.picks
    assert (pick.method, pick.dev_scores["wild"]) == (best, None)
    assert {c.method for c in found.comparisons} == {best}
    assert "selected-on-eval" not in {finding.code for finding in found.findings}


def test_accuracy_and_perplexity_of_plain_values():
    assert compute_accuracy(np.array([0, 1, 1, 2]), [0, 1, 0, 2]) == 0.75
    assert compute_accuracy(iter(["a", "b"]), ("a", "a")) == 0.5
    assert compute_perplexity(np.log([0.5, 0.125])) == pytest.approx(4)
    assert compute_perplexity([[-1.0, -1.0, -1.0], [-5.0]]) == pytest.approx(math.exp(2))
    assert compute_perplexity([-math.inf]) == math.inf


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (compute_accuracy, ([], []), "predictions: is empty"),
        (compute_accuracy, ([1, 0], [1]), "2 predictions and 1 gold"),
        (compute_accuracy, (["1"], [1]), "none could match"),
        (compute_accuracy, (np.zeros((2, 2)), [0, 1]), "argmax"),
        (compute_accuracy, ([1], [math.nan]), "gold: item 0 is nan"),
        (compute_accuracy, ("yes", "yes"), "is a str"),
        (compute_perplexity, ([],), "is empty"),
        (compute_perplexity, ([[], []],), "is empty"),
        (compute_perplexity, ([-1, 2.3],), "value 1 is 2.3"),
        (compute_perplexity, ([math.nan],), "value 0 is nan"),
        (compute_perplexity, (["a"],), "not numbers"),
        (compute_perplexity, (-np.ones((2, 2, 2)),), "three dimensions"),
    ],
)
def test_bad_plain_values_are_refused(function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(*arguments)
