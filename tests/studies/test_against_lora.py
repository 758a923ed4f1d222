"""The tables read the paired comparisons. Here they are held against each run's own metrics."""

import pytest

from studies.against_lora import nearest_lora, shares_of_lora
from studies.summarise import results_of

RESULTS = results_of("frontier")
METRICS = {run.method: run.metrics for run in RESULTS.runs}


def test_differences_run_from_lora_to_the_method_whichever_is_listed_first():
    rows = nearest_lora(RESULTS).rows
    assert {row[0].text.startswith("curlora") for row in rows} == {True, False}
    for method, lora, learned, kept, ratio in rows:
        ours, theirs = METRICS[method.text], METRICS[lora.text]
        for cell, name in ((learned, "learning_score"), (kept, "backward_transfer")):
            assert float(cell.text) == pytest.approx(ours[name] - theirs[name], abs=6e-4)
        expected = ours["perplexity_ratio"] / theirs["perplexity_ratio"]
        low, high = map(float, ratio.detail.split("-"))
        assert float(ratio.text) == pytest.approx(expected, rel=5e-3)
        assert low < expected < high


def test_a_gain_runs_from_frozen_to_lora_at_its_default_rate():
    shares = shares_of_lora(RESULTS)
    assert (shares["frozen"], shares["lora-16 lr=0.00025"]) == (0, 1)
    assert shares["probe"] == pytest.approx((0.7450 - 0.7028) / (0.7774 - 0.7028), abs=2e-3)
