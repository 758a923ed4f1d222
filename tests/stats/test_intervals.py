import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, f1_score

from curlora import InputError
from curlora.stats import intervals
from curlora.stats.intervals import by_seed, estimate_difference, holm
from curlora.stats.paired import trajectories
from curlora.store.measurements import Predictions, Windows
from tests.experiment.analysis.simulation import World, detections
from tests.experiment.analysis.synthetic import (
    answers,
    make_records,
    make_run,
    score,
    two_tasks,
    windows,
)

RANDOM = np.random.default_rng


def graded(scores, groups=None):
    blank = [""] * len(scores)
    return Predictions([*map(str, range(len(scores)))], blank, blank, np.array(scores), groups)


def runs(*records):
    return trajectories(make_records(records))


def difference(first, measure, second, their_measure):
    return estimate_difference(by_seed(first, measure), by_seed(second, their_measure))


def ends(found):
    return pytest.approx((found.low, found.high))


def test_one_seed_is_scipys_paired_t_test():
    before, after = RANDOM(0).normal(size=(2, 30))
    both = runs(two_tasks("m", graded(before), graded(after)))
    found = difference(both, score("a", "final"), both, score("a", "learned"))
    expected = stats.ttest_rel(after, before)
    assert tuple(expected.confidence_interval()) == ends(found)
    assert found.p_value == pytest.approx(expected.pvalue)
    assert found.seeds == 1


def test_without_noise_from_examples_it_is_a_t_interval_over_seeds():
    means = [0.2, 0.5, 0.6]
    seeds = runs(*(make_run("m", [{"a": graded([x] * 9)}], seed=n) for n, x in enumerate(means)))
    assert tuple(stats.ttest_1samp(means, 0).confidence_interval()) == ends(
        intervals.estimate(seeds, score("a"))
    )


def test_different_seeds_on_the_two_sides_are_welchs_test():
    sides = {0: [0.2, 0.5, 0.6], 10: [0.1, 0.15, 0.3]}
    ours, theirs = (
        runs(*(make_run("m", [{"a": graded([x] * 9)}], seed=n) for n, x in enumerate(means, first)))
        for first, means in sides.items()
    )
    expected = stats.ttest_ind(*sides.values(), equal_var=False).confidence_interval()
    assert tuple(expected) == ends(difference(ours, score("a", 1), theirs, score("a", 1)))


def test_an_accuracy_is_close_to_wilsons_interval():
    found = intervals.estimate(runs(make_run("m", [{"a": np.arange(872) < 600}])), score("a"))
    wilson = stats.binomtest(600, 872).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(tuple(wilson), abs=0.002)


def test_no_wrong_row_is_not_certainty():
    found = intervals.estimate(runs(make_run("m", [{"a": 1.0}])), score("a"))
    assert found.low == pytest.approx(stats.binomtest(200, 200).proportion_ci().low, abs=0.005)


def test_copies_within_a_group_add_nothing():
    scores = RANDOM(0).normal(size=20)
    copies = graded(scores.repeat(5), [str(row // 5) for row in range(100)])
    found = intervals.estimate(runs(make_run("m", [{"a": copies}])), score("a"))
    assert tuple(stats.ttest_1samp(scores, 0).confidence_interval()) == ends(found)


def test_orders_that_share_a_seed_are_one_seed():
    def run(seed, order, value):
        return make_run("m", [{"a": graded([value] * 9)}], seed=seed, order=order)

    found = intervals.estimate(
        runs(run(0, 0, 0.1), run(0, 1, 0.3), run(1, 0, 0.5), run(1, 1, 0.7)), score("a")
    )
    assert found.seeds == 2
    assert tuple(stats.ttest_1samp([0.2, 0.6], 0).confidence_interval()) == ends(found)


def test_perplexity_is_a_mean_over_tokens_and_one_window_has_no_interval():
    run = two_tasks("m", perplexity=(2, 2))
    run.initial.windows["prose"] = Windows(np.array([-9.0, -3.0]), np.array([9, 1]))
    run.stages[-1].windows["prose"] = windows(5, count=1)
    assert intervals.estimate_perplexity(runs(run), "prose", 0).value == pytest.approx(np.exp(1.2))
    final = intervals.estimate_perplexity(runs(run), "prose")
    assert (final.value, final.low, final.high) == (pytest.approx(5), None, None)


def test_other_examples_are_never_paired():
    renamed = answers(0.9)
    renamed.examples[0] = "another"
    ours, theirs = runs(two_tasks("m")), runs(two_tasks("m", kept=renamed))
    with pytest.raises(InputError, match="a: the runs were scored on different examples"):
        difference(ours, score("a", "final"), theirs, score("a", "final"))


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("name", ["macro_f1", "balanced_accuracy"])
def test_class_measures_match_scikit_learn_and_a_bootstrap(name):
    """ "neutral" is answered and is never gold, as on Sentiment140."""
    random = RANDOM(0)
    gold = random.choice(2, 600, p=[0.8, 0.2])
    given = np.where(random.random(600) < 0.7, gold, random.choice(3, 600))
    labels = np.array(["negative", "positive", "neutral"])
    rows = Predictions(
        [*map(str, range(600))],
        labels[given].tolist(),
        labels[gold].tolist(),
        1.0 * (gold == given),
    )
    found = intervals.estimate(
        runs(make_run("m", [{"a": rows}])), lambda run: run.rows("a", 1).class_measures()[name]
    )

    def reference(kept):
        if name == "macro_f1":
            return f1_score(gold[kept], given[kept], labels=[0, 1], average="macro")
        return balanced_accuracy_score(gold[kept], given[kept])

    assert found.value == pytest.approx(reference(slice(None)))
    spread = np.std([reference(random.choice(600, 600)) for _ in range(200)])
    assert found.high - found.value == pytest.approx(1.96 * spread, rel=0.15)


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert holm([0.04, 0.01], tests=10) == pytest.approx([0.36, 0.1])


@pytest.mark.parametrize(
    "world",
    [World(seeds=1, seed_spread=0, skill=2.15), World(seed_spread=0.25), World(group_size=5)],
    ids=["near the ceiling", "much seed noise", "groups"],
)
def test_intervals_cover_a_known_truth(world):
    assert min(world.coverage(trials=250)) >= 0.9


def test_equal_methods_rarely_raise_an_alarm_with_three_seeds():
    assert World(seed_spread=0.25).false_alarms(trials=800) <= 0.07


def test_these_runs_find_three_points_and_raise_few_false_alarms():
    assert detections(0.03, trials=200, shared=0.5) >= 0.9
    assert detections(0.0, trials=200, shared=0.5) <= 0.05 + 0.03  # two standard errors
