"""A study with its results, indexed the way tables and charts look them up."""

from functools import cached_property

from curlora.analysis.comparisons import Comparison, Question
from curlora.analysis.intervals import Estimate
from curlora.analysis.results import summarise
from curlora.analysis.study import MethodRuns, Study
from curlora.store.types import Records

_NO_STAGE = -1


class Report:
    def __init__(self, records: Records) -> None:
        self.study = Study(records)
        self.manifest = records.manifest
        self.results = summarise(self.study)
        methods = self.results.methods
        self._scores = {(m.method, o.order, o.stage, o.task): o for m in methods for o in m.scores}
        self._perplexities = {
            (m.method, o.order, o.stage, o.task): o for m in methods for o in m.perplexities
        }

    def measures(
        self, method: MethodRuns, order: int, stage: int, task: str
    ) -> dict[str, Estimate]:
        """`stage` counts the stages of the order's whole sequence."""
        found = self._scores.get((method.name, *self._place(method, order, stage), task))
        return found.measures if found else {}

    def score(self, method: MethodRuns, order: int, stage: int, task: str) -> Estimate | None:
        return next(iter(self.measures(method, order, stage, task).values()), None)

    def perplexity(self, method: MethodRuns, order: int, stage: int, text: str) -> Estimate | None:
        found = self._perplexities.get((method.name, *self._place(method, order, stage), text))
        return found.measures["perplexity"] if found else None

    def comparisons(self, question: Question, method: MethodRuns) -> list[Comparison]:
        return self._comparisons.get((question, method.name), [])

    def order_suffix(self, order: int) -> str:
        if len(self.study.orders) == 1:
            return ""
        return f", order {order} ({' > '.join(self.study.orders[order].info.tasks)})"

    @cached_property
    def _comparisons(self) -> dict[tuple[Question, str], list[Comparison]]:
        found: dict[tuple[Question, str], list[Comparison]] = {}
        for comparison in self.results.comparisons:
            found.setdefault((comparison.question, comparison.method), []).append(comparison)
        return found

    def _place(self, method: MethodRuns, order: int, stage: int) -> tuple[int, int]:
        """A joint run's one stage stands at the end of every order."""
        if not method.is_joint:
            return order, stage
        own = order if method.in_order(order) else method.shown[0].info.order
        return own, {0: 0, self.study.orders[order].last: 1}.get(stage, _NO_STAGE)
