"""The paired comparisons that a report makes, corrected for their number."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import combinations
from typing import Literal

from pydantic import BaseModel

from curlora.analysis import metrics
from curlora.analysis.intervals import (
    ALPHA,
    BySeed,
    Estimate,
    by_seed,
    estimate,
    estimate_difference,
    holm,
)
from curlora.analysis.metrics import Measure
from curlora.analysis.statistics import PairedStatistic, Trajectory, minus
from curlora.analysis.study import MethodRuns, Study

Question = Literal["learning", "retention", "perplexity", "methods"]

UNTRAINED = "the untrained model"
ALL_PAIRS_UP_TO = 16
"""With more methods than this, each is compared with the best one only."""


class Comparison(BaseModel):
    question: Question
    measure: str
    method: str
    against: str | None = None
    """Another method or `UNTRAINED`; None for the method itself at an earlier stage."""
    task: str | None = None
    """A task or a perplexity text; None for the mean over tasks."""
    estimate: Estimate
    """A difference of scores, or a ratio of perplexities."""
    p_adjusted: float | None = None
    verdict: Literal["higher", "lower", "not detectable", "untested"] = "untested"


def compare(study: Study) -> list[Comparison]:
    """Each call of `_judged` is one family, with a 5% chance of any false alarm."""
    methods = [method for method in study.leading if method.done]
    trained = [name for name, task in study.tasks.items() if task.train]
    comparisons = [
        *_judged(_learning(study, methods, None)),
        *_judged(found for task in trained for found in _learning(study, methods, task)),
        *_judged(_retention(methods, None)),
        *_judged(found for task in study.tasks for found in _retention(methods, task)),
        *_judged(_perplexity(study, methods)),
        *_between_methods(study, methods),
    ]
    for each in comparisons:
        if each.measure == "perplexity_ratio":
            each.estimate = each.estimate.exp()
        elif study.is_share(each.task):
            each.estimate = each.estimate.as_change_of_share()
    return comparisons


def _learning(study: Study, methods: list[MethodRuns], task: str | None) -> Iterator[Comparison]:
    def measure(run: Trajectory) -> PairedStatistic | None:
        return run.score(task, "learned") if task else metrics.score_when_learned(run)

    def over_untrained(run: Trajectory) -> PairedStatistic | None:
        return minus(measure(run), run.score(task, 0) if task else metrics.untrained_score(run))

    gap = _gaps(measure)
    for method in (method for method in methods if not method.is_control):
        gains = {control.name: gap(method, control) for control in study.controls(method)}
        # For tasks that need no head, the untrained model is a control that every run has.
        for against, found in (gains or {UNTRAINED: estimate(method.done, over_untrained)}).items():
            if found:
                yield Comparison(
                    question="learning",
                    measure="score" if task else "learning_score",
                    method=method.name,
                    against=against,
                    task=task,
                    estimate=found,
                )


def _retention(methods: list[MethodRuns], task: str | None) -> Iterator[Comparison]:
    measure: Measure = metrics.backward_transfer
    if task:
        measure = partial(metrics.change_since_learned, task=task)
    for method in methods:
        found = estimate(method.done, measure)
        if found and not (method.is_control and found.value == 0):
            yield Comparison(
                question="retention",
                measure="score" if task else "backward_transfer",
                method=method.name,
                task=task,
                estimate=found,
            )


def _perplexity(study: Study, methods: list[MethodRuns]) -> Iterator[Comparison]:
    for method in methods:
        for text in study.manifest.texts:
            found = estimate(method.done, partial(metrics.log_perplexity_ratio, text=text.name))
            if found and not (method.is_control and found.value == 0):
                yield Comparison(
                    question="perplexity",
                    measure="perplexity_ratio",
                    method=method.name,
                    task=text.name,
                    estimate=found,
                )


def _between_methods(study: Study, methods: list[MethodRuns]) -> Iterator[Comparison]:
    pairs = [(later, earlier) for earlier, later in combinations(methods, 2)]
    all_pairs = 0
    if len(methods) > ALL_PAIRS_UP_TO:
        # The best was chosen by looking at every pair, so every pair counts in the correction.
        best, all_pairs = max(methods, key=partial(_average, study)), len(pairs)
        pairs = [(method, best) for method in methods if method is not best]

    def compared(name: str) -> Iterator[Comparison]:
        gap = _gaps(lambda run: study.run_metrics[run][name])
        for method, other in pairs:
            # Against a control, the others would only repeat one of the questions above.
            if name != "average_score" and (method.is_control or other.is_control):
                continue
            if name == "perplexity_ratio" and method.model != other.model:
                continue
            if found := gap(method, other):
                yield Comparison(
                    question="methods",
                    measure=name,
                    method=method.name,
                    against=other.name,
                    estimate=found,
                )

    for name in ("average_score", "learning_score", "backward_transfer", "perplexity_ratio"):
        yield from _judged(compared(name), all_pairs)


def _average(study: Study, method: MethodRuns) -> float:
    found = study.metrics[method.name]["average_score"]
    return found.value if found else -float("inf")


def _gaps(measure: Measure) -> Callable[[MethodRuns, MethodRuns], Estimate | None]:
    """The difference between two methods, over the task orders that both have finished."""

    @cache
    def readings(method: MethodRuns, orders: frozenset[int]) -> BySeed:
        runs = [run for run in method.done if run.is_joint or run.info.order in orders]
        return by_seed(runs, measure)

    def gap(method: MethodRuns, other: MethodRuns) -> Estimate | None:
        ordered = [{run.info.order for run in m.done} for m in (method, other) if not m.is_joint]
        shared = frozenset(set.intersection(*ordered) if ordered else ())
        first, second = readings(method, shared), readings(other, shared)
        return estimate_difference(first, second) if first and second else None

    return gap


def _judged(family: Iterable[Comparison], tests: int = 0) -> list[Comparison]:
    comparisons = list(family)
    tested = [(c, c.estimate.p_value) for c in comparisons if c.estimate.p_value is not None]
    for (comparison, _), p in zip(tested, holm([p for _, p in tested], tests), strict=True):
        comparison.p_adjusted = p
        if p >= ALPHA:
            comparison.verdict = "not detectable"
        else:
            comparison.verdict = "higher" if comparison.estimate.value > 0 else "lower"
    return comparisons


def listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def signed(value: float, digits: int) -> str:
    return f"{value:+.{digits}f}" if round(value, digits) else f"{0:.{digits}f}"


def magnitude(value: float) -> str:
    """A perplexity, or a ratio of two."""
    if abs(value - 1) < 0.1:
        return f"{value:.3f}"
    return f"{value:.2f}" if value < 1e6 else f"{value:.1e}"


def amount(comparison: Comparison, in_points: bool) -> str:
    """Like "+4.2 points, interval +1.0 to +7.4"."""
    is_ratio, found = comparison.measure == "perplexity_ratio", comparison.estimate

    def shown(value: float) -> str:
        if is_ratio:
            return magnitude(value)
        return signed(100 * value, 1) if in_points else signed(value, 3)

    unit = " times" if is_ratio else " points" if in_points else ""
    if found.low is None or found.high is None:
        return f"{shown(found.value)}{unit}, no interval"
    text = f"{shown(found.value)}{unit}, interval {shown(found.low)} to {shown(found.high)}"
    return f"{text} before correction" if reading(comparison).startswith("maybe") else text


def reading(comparison: Comparison) -> str:
    """The verdict, or `maybe higher` or `maybe lower` if only the correction stands in its way."""
    found, level = comparison.estimate, comparison.measure == "perplexity_ratio"
    if comparison.verdict == "not detectable":
        if found.low is not None and found.low > level:
            return "maybe higher"
        if found.high is not None and found.high < level:
            return "maybe lower"
    return comparison.verdict
