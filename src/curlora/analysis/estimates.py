"""Estimates with 95% intervals over sets of runs, which may come from different folders.

Runs that lack a reading are left out, and an estimate with none is None. Differences raise
`InputError` if the two sides were scored on different examples.
"""

from collections import defaultdict

from curlora.analysis.intervals import BySeed, Estimate, estimate_difference, estimate_mean
from curlora.analysis.metrics import Measure
from curlora.analysis.readings import Reading, mean_of
from curlora.analysis.trajectory import Runs, When


def by_seed(runs: Runs, measure: Measure) -> BySeed:
    """One reading for each seed. Orders that share a seed are averaged, not counted apart."""
    found: dict[int, list[Reading]] = defaultdict(list)
    for run in runs:
        if reading := measure(run):
            found[run.info.seed].append(reading)
    return {seed: mean_of(readings) for seed, readings in found.items()}


def estimate(runs: Runs, measure: Measure) -> Estimate | None:
    readings = by_seed(runs, measure)
    return estimate_mean(readings) if readings else None


def difference(
    runs: Runs, measure: Measure, baseline: Runs, baseline_measure: Measure
) -> Estimate | None:
    first, second = by_seed(runs, measure), by_seed(baseline, baseline_measure)
    return estimate_difference(first, second) if first and second else None


def perplexity(runs: Runs, text: str, stage: When = "final") -> Estimate | None:
    """Over seeds, this is the geometric mean."""
    found = estimate(runs, lambda run: run.log_perplexity(text, stage))
    return found and found.exp()
