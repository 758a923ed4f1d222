"""Run a report's paired tests, and correct each family of them with Holm's method."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import combinations
from typing import Literal

from pydantic import BaseModel

from curlora.analysis import intervals, metrics
from curlora.analysis.intervals import ALPHA, BySeed, Estimate, estimate
from curlora.analysis.metrics import Measure
from curlora.analysis.paired import PairedStatistic, Trajectory, minus
from curlora.analysis.study import MethodRuns, Study
from curlora.analysis.wording import format_magnitude, format_signed

Question = Literal["learning", "retention", "perplexity", "methods"]

UNTRAINED = "the untrained model"
ALL_PAIRS_UP_TO = 16
"""With more methods than this, each is compared with the best one only."""


class Comparison(BaseModel):
    """One paired test.

    Args:
        question: "learning" (against a control), "retention" (the end against just after
            training), "perplexity" (the end against the start) or "methods" (against another).
        measure: The metric that is compared, or "score" for a single task.
        method: The method that is tested.
        against: Another method or "the untrained model"; None for its own earlier stage.
        task: A task or a perplexity text; None for the mean over tasks.
        estimate: A difference of scores, or a ratio of perplexities. Its interval is uncorrected.
        p_adjusted: The p-value after Holm's correction; None if there is no interval.
        verdict: How `method` compares, at the 5% level after that correction.
    """

    question: Question
    measure: str
    method: str
    against: str | None = None
    task: str | None = None
    estimate: Estimate
    p_adjusted: float | None = None
    verdict: Literal["higher", "lower", "not detectable", "untested"] = "untested"

    @property
    def is_ratio(self) -> bool:
        return self.measure == "perplexity_ratio"

    @property
    def hedged_verdict(self) -> str:
        """The verdict, or "maybe higher" or "maybe lower" if only the correction prevents one."""
        no_change = 1 if self.is_ratio else 0
        low, high = self.estimate.interval or (no_change, no_change)
        if self.verdict == "not detectable" and (low > no_change or high < no_change):
            return "maybe higher" if low > no_change else "maybe lower"
        return self.verdict

    def describe(self, in_points: bool) -> str:
        """Put the estimate in words, such as "+4.2 points, interval +1.0 to +7.4"."""

        def shown(value: float) -> str:
            if self.is_ratio:
                return format_magnitude(value)
            return format_signed(100 * value, 1) if in_points else format_signed(value, 3)

        unit = " times" if self.is_ratio else " points" if in_points else ""
        if not (ends := self.estimate.interval):
            return f"{shown(self.estimate.value)}{unit}, no interval"
        text = f"{shown(self.estimate.value)}{unit}, interval {shown(ends[0])} to {shown(ends[1])}"
        return f"{text} before correction" if self.hedged_verdict.startswith("maybe") else text


def compare(study: Study) -> list[Comparison]:
    """Run every test. Each `_judge` call is one family, with a 5% chance of any false alarm."""
    methods = [method for method in study.main_methods if method.done]
    trained = [name for name, task in study.tasks.items() if task.train]
    comparisons = [
        *_judge(_learning(methods, None)),
        *_judge(found for task in trained for found in _learning(methods, task)),
        *_judge(found for method in methods for found in _retention(method, None)),
        *_judge(found for task in study.tasks for m in methods for found in _retention(m, task)),
        *_judge(found for method in methods for found in _perplexity(method)),
        *_between_methods(study, methods),
    ]
    for each in comparisons:
        if each.is_ratio:
            each.estimate = each.estimate.exp()
        elif study.is_proportion(each.task):
            each.estimate = each.estimate.clip(-1.0, 1.0)
    return comparisons


def _learning(methods: list[MethodRuns], task: str | None) -> Iterator[Comparison]:
    """Compare each method with its model's controls, on a task's score just after training."""

    def measure(run: Trajectory) -> PairedStatistic | None:
        return run.score(task, "learned") if task else metrics.mean_score(run, "learned")

    def over_untrained(run: Trajectory) -> PairedStatistic | None:
        return minus(measure(run), run.score(task, 0) if task else metrics.mean_score(run, 0))

    name, difference = "score" if task else "learning_score", _method_difference(measure)
    test = partial(Comparison, question="learning", measure=name, task=task)
    for method in (method for method in methods if not method.is_control):
        controls = (m for m in methods if m.is_control and m.model == method.model)
        gains = {control.name: difference(method, control) for control in controls}
        # For tasks that need no head, the untrained model is a control that every run has.
        for against, found in (gains or {UNTRAINED: estimate(method.done, over_untrained)}).items():
            if found:
                yield test(method=method.name, against=against, estimate=found)


def _retention(method: MethodRuns, task: str | None) -> Iterator[Comparison]:
    if task is None:
        return _change(method, metrics.backward_transfer, "retention", "backward_transfer", None)
    measure = partial(metrics.change_since_learned, task=task)
    return _change(method, measure, "retention", "score", task)


def _perplexity(method: MethodRuns) -> Iterator[Comparison]:
    for text in method.done[0].texts:
        measure = partial(metrics.log_perplexity_ratio, text=text)
        yield from _change(method, measure, "perplexity", "perplexity_ratio", text)


def _change(
    method: MethodRuns, measure: Measure, question: Question, name: str, task: str | None
) -> Iterator[Comparison]:
    """Compare a method with its own earlier stage, unless it is a control that did not change."""
    found = estimate(method.done, measure)
    if found and not (method.is_control and found.value == 0):
        yield Comparison(
            question=question, measure=name, method=method.name, task=task, estimate=found
        )


def _between_methods(study: Study, methods: list[MethodRuns]) -> Iterator[Comparison]:
    def average(method: MethodRuns) -> float:
        found = study.metrics[method.name]["average_score"]
        return found.value if found else -float("inf")

    pairs, tests = [(later, earlier) for earlier, later in combinations(methods, 2)], 0
    if len(methods) > ALL_PAIRS_UP_TO:
        # The best was chosen by looking at every pair, so every pair counts in the correction.
        best, tests = max(methods, key=average), len(pairs)
        pairs = [(method, best) for method in methods if method is not best]

    def family(name: str) -> Iterator[Comparison]:
        difference = _method_difference(lambda run: study.run_metrics[run][name])
        test = partial(Comparison, question="methods", measure=name)
        for method, other in pairs:
            # Against a control, the other metrics would repeat the other three questions.
            if name != "average_score" and (method.is_control or other.is_control):
                continue
            if name == "perplexity_ratio" and method.model != other.model:
                continue
            if found := difference(method, other):
                yield test(method=method.name, against=other.name, estimate=found)

    for name in ("average_score", "learning_score", "backward_transfer", "perplexity_ratio"):
        yield from _judge(family(name), tests)


def _method_difference(measure: Measure) -> Callable[[MethodRuns, MethodRuns], Estimate | None]:
    """Return a function that compares two methods over the task orders that both finished."""

    @cache
    def statistics(method: MethodRuns, orders: frozenset[int]) -> BySeed:
        runs = [run for run in method.done if run.is_joint or run.info.order in orders]
        return intervals.by_seed(runs, measure)

    def difference(method: MethodRuns, other: MethodRuns) -> Estimate | None:
        ordered = [{run.info.order for run in m.done} for m in (method, other) if not m.is_joint]
        shared = frozenset(set.intersection(*ordered) if ordered else ())
        return intervals.estimate_difference(statistics(method, shared), statistics(other, shared))

    return difference


def _judge(family: Iterable[Comparison], tests: int = 0) -> list[Comparison]:
    """Set each comparison's corrected p-value and verdict, counting at least `tests` tests."""
    comparisons = list(family)
    tested = [(c, c.estimate.p_value) for c in comparisons if c.estimate.p_value is not None]
    for (each, _), p in zip(tested, intervals.holm([p for _, p in tested], tests), strict=True):
        each.p_adjusted = p
        if p >= ALPHA:
            each.verdict = "not detectable"
        else:
            each.verdict = "higher" if each.estimate.value > 0 else "lower"
    return comparisons
