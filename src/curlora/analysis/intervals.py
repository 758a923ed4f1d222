"""95% intervals and tests that count the noise from both examples and seeds.

The two variances are added, and the t distribution gets Satterthwaite's degrees of freedom
(Biometrics Bulletin, 1946). docs/metrics.md has the method and its simulated coverage.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add
from typing import Self

import numpy as np
from pydantic import BaseModel, Field
from scipy.special import chdtri, stdtr, stdtrit

from curlora.analysis.metrics import Measure
from curlora.analysis.statistics import PairedStatistic, Runs, When, mean_of

ALPHA = 0.05
_LARGEST_EXPONENT = 700

BySeed = Mapping[int, PairedStatistic]


class Estimate(BaseModel):
    value: float
    low: float | None
    """The 95% interval. There is none for a single window, row or group of rows."""
    high: float | None
    seeds: int
    """With 1, the interval leaves seed variance out."""
    p_value: float | None = Field(default=None, exclude=True)
    """Two-sided and uncorrected, against a difference of 0 or a ratio of 1."""

    def exp(self) -> Self:
        return self.model_copy(
            update={
                name: bounded_exp(value)
                for name in ("value", "low", "high")
                if (value := getattr(self, name)) is not None
            }
        )

    def as_share(self) -> Self:
        return self._within(0.0, 1.0)

    def as_change_of_share(self) -> Self:
        return self._within(-1.0, 1.0)

    def _within(self, least: float, most: float) -> Self:
        if self.low is None or self.high is None:
            return self
        return self.model_copy(update={"low": max(self.low, least), "high": min(self.high, most)})


def bounded_exp(value: float) -> float:
    return math.exp(min(value, _LARGEST_EXPONENT))


def estimate_mean(readings: BySeed) -> Estimate:
    return _estimate_sum([list(readings.values())])


def estimate_difference(first: BySeed, second: BySeed) -> Estimate:
    """Always paired by example, and by seed too where both sides have the same seeds."""
    if first.keys() == second.keys():
        return _estimate_sum([[first[seed] - second[seed] for seed in first]])
    return _estimate_sum([list(first.values()), [reading * -1 for reading in second.values()]])


def _estimate_sum(samples: Sequence[Sequence[PairedStatistic]]) -> Estimate:
    """The sum of the means of independent samples of seeds."""
    total = reduce(add, map(mean_of, samples))
    value, seeds = total.value, min(map(len, samples))
    if any(len(noise.terms) < 2 for noise in total.noise.values()):
        return Estimate(value=value, low=None, high=None, seeds=seeds)

    # Two imagined flips keep the interval open when no row was wrong or none changed, as in
    # Bonett and Price's interval for paired proportions.
    from_examples = [
        (len(noise.terms) * noise.terms.var(ddof=1) + 2 * noise.grain**2, len(noise.terms) - 1)
        for noise in total.noise.values()
    ]
    from_seeds = [
        (float(np.var([r.value for r in sample], ddof=1)) / len(sample), len(sample) - 1)
        for sample in samples
        if len(sample) > 1
    ]
    error = math.sqrt(sum(variance for variance, _ in (*from_examples, *from_seeds)))
    if error < 1e-12:
        same = abs(value) < 1e-12
        return Estimate(value=value, low=value, high=value, seeds=seeds, p_value=float(same))

    # A few seeds often agree by luck, which would buy degrees of freedom just when the variance
    # is underestimated. So here, and only here, they count at their 85% upper limit.
    at_most = [(variance * free / chdtri(free, 0.85), free) for variance, free in from_seeds]
    freedom = _satterthwaite([*from_examples, *at_most])
    margin = stdtrit(freedom, 1 - ALPHA / 2) * error
    p_value = 2 * stdtr(freedom, -abs(value) / error)
    return Estimate(
        value=value, low=value - margin, high=value + margin, seeds=seeds, p_value=p_value
    )


def _satterthwaite(parts: Sequence[tuple[float, int]]) -> float:
    total = sum(variance for variance, _ in parts)
    return 1 / sum((variance / total) ** 2 / freedom for variance, freedom in parts)


def holm(p_values: Sequence[float], tests: int = 0) -> list[float]:
    """Holm's (1979) adjusted p-values. `tests` may count more than are listed."""
    tests, adjusted, floor = max(tests, len(p_values)), [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values)):
        floor = adjusted[index] = max(floor, min(1.0, (tests - rank) * p_values[index]))
    return adjusted


def by_seed(runs: Runs, measure: Measure) -> BySeed:
    """One reading for each seed. Orders that share a seed are averaged, not counted apart."""
    found: dict[int, list[PairedStatistic]] = defaultdict(list)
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
