"""Say in words what happened to these runs, and how far that holds for the method."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean

from curlora.analysis.comparisons import Comparison, TheseRuns, hedged
from curlora.analysis.paired import PairedStatistic, Runs, Trajectory
from curlora.analysis.study import Study
from curlora.analysis.wording import describe_interval, format_magnitude, join_words
from curlora.store.types import BARE

_SEEDS_LISTED = 6


@dataclass(frozen=True)
class Change:
    """A test of these runs, on its own scale.

    Args:
        test: The test.
        scale: "points" for a share, "ratio" for a perplexity, or "plain".
        unit: What `rows_needed` counts.
    """

    test: TheseRuns
    scale: str
    unit: str = "rows"

    @classmethod
    def of(cls, comparison: Comparison, study: Study) -> "Change":
        assert comparison.these_runs
        if comparison.is_ratio:
            return cls(comparison.these_runs, "ratio", "tokens")
        scale = "points" if study.is_proportion(comparison.task) else "plain"
        return cls(comparison.these_runs, scale, "rows" if comparison.task else "rows a task")

    @property
    def verdict(self) -> str:
        """Also "maybe higher" or "maybe lower", "within" a small bound, or "mixed" over seeds."""
        found, test = hedged(self.test, self.scale == "ratio"), self.test
        if found == "not detectable" and test.some_changed:
            return "mixed"
        if found != "not detectable" or test.within is None:
            return found
        return "within" if all(abs(x) <= self._bound for x in self.by_seed) else "mixed"

    @property
    def by_seed(self) -> list[float]:
        """Each seed's change, as a difference or as a share of the perplexity."""
        return [value - (self.scale == "ratio") for value in self.test.by_seed.values()]

    @property
    def is_unanimous(self) -> bool:
        values = self.by_seed
        return bool(values) and (min(values) > 0 or max(values) < 0)

    @property
    def amount(self) -> str:
        """Such as "+4.2 points, interval +1.0 to +7.4"."""
        found = self.test.estimate
        text = describe_interval(found.value, found.interval, self.scale)
        return f"{text} before correction" if self.verdict.startswith("maybe") else text

    @property
    def each_seed(self) -> str:
        """Such as "5, 10 and 15 points"."""
        return self._listed([self._number(size) for size in sorted(map(abs, self.by_seed))])

    @property
    def signed_seeds(self) -> str:
        return self._listed([self._number(value, signed=True) for value in sorted(self.by_seed)])

    @property
    def bound(self) -> str:
        """Such as "within 1 point"."""
        number = self._number(self._bound)
        unit = (" point" if number == "1" else " points") * (self.scale == "points")
        return f"within {number}{unit}"

    @property
    def doubt(self) -> str:
        """Why nothing is confirmed, or an empty string if something is."""
        if self.verdict == "within":
            return self.bound
        if self.verdict == "not detectable":
            return f"too few {self.unit.split()[0]} to tell; {self.enough} would"
        reasons = {"mixed": "the runs differ", "untested": "untested", "higher": "", "lower": ""}
        return reasons.get(self.verdict, "not confirmed")

    @property
    def enough(self) -> str:
        return f"about {self.test.rows_needed or 0:,} {self.unit}"

    @property
    def _bound(self) -> float:
        """`within`, rounded up to half a point, or to one figure."""
        within = self.test.within or 0.0
        step = 10 ** math.floor(math.log10(within or 1)) if self.scale == "plain" else 0.005
        return float(math.ceil(within / step - 1e-9) * step)

    def _listed(self, shown: list[str]) -> str:
        listed = f"{shown[0]} to {shown[-1]}" if shown[_SEEDS_LISTED:] else join_words(shown)
        return f"{listed} points" if self.scale == "points" else listed

    def _number(self, value: float, signed: bool = False) -> str:
        """Give a share in points or percent. A small number keeps a figure, and is not just 0."""
        size = abs(value) * (1 if self.scale == "plain" else 100)
        magnitude = math.floor(math.log10(size)) if size else 0
        usual = {"plain": 2 - magnitude, "points": 1, "ratio": 1 - magnitude}[self.scale]
        digits = max(0, -magnitude, min(usual, 1) if self.scale == "ratio" else usual)
        text = f"{size:,.{digits}f}" if -6 < magnitude < 6 else f"{size:.0e}"
        text = text.rstrip("0").rstrip(".") if "." in text else text
        sign = ("+" if value > 0 else "-") * (signed and size > 0)
        return sign + text + "%" * (self.scale == "ratio")


def generality(comparison: Comparison, study: Study) -> str:
    """Say whether the method would do again what these runs did. Empty for one seed."""
    change, seeds = Change.of(comparison, study), comparison.estimate.seeds
    if seeds < 2 or change.verdict not in ("higher", "lower"):
        return ""
    amount = comparison.describe(change.scale == "points")
    if comparison.verdict == change.verdict:
        return f"That holds for the method too ({amount})."
    return f"For the method in general, {seeds} seeds are too few to fix the size ({amount})."


def describe_since_bare(runs: Runs, stage_of: Callable[[Trajectory], int]) -> Iterator[str]:
    """For runs with `start_from`, set the bare model beside their start and their result."""
    measures: dict[str, tuple[Callable[..., PairedStatistic | None], str]] = {
        f"perplexity of {text}": (Trajectory.log_perplexity, text) for text in runs[0].texts
    }
    measures |= {f"score on {task}": (Trajectory.score, task) for task in runs[0].all_tasks}
    for title, (measure, name) in measures.items():
        stages = [[measure(run, name, n) for n in (BARE, 0, stage_of(run))] for run in runs]
        if all(map(all, stages)):
            means = (fmean(s.value for s in column if s) for column in zip(*stages, strict=True))
            is_text = measure is Trajectory.log_perplexity
            bare, start, now = (
                format_magnitude(math.exp(x)) if is_text else f"{x:.3f}" for x in means
            )
            yield f"The {title}: {bare} in the bare model, {start} at the start, and {now} now."
