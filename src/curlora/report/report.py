"""A study with its results, indexed the way tables and charts look them up."""

from functools import cached_property

from curlora.analysis.comparisons import Comparison, Question
from curlora.analysis.intervals import Estimate
from curlora.analysis.results import Observation, summarise
from curlora.analysis.study import MethodRuns, StageSequence, Study
from curlora.store.types import Records


class Report:
    def __init__(self, records: Records) -> None:
        self.study = Study(records)
        self.manifest = records.manifest
        self.results = summarise(self.study)
        methods = self.results.methods
        self._observations = {
            (m.method, o.order, o.stage, o.after, o.task, is_text): o
            for m in methods
            for is_text, observations in ((False, m.scores), (True, m.perplexities))
            for o in observations
        }

    def measures(
        self, method: MethodRuns, sequence: StageSequence, stage: int, task: str
    ) -> dict[str, Estimate]:
        found = self._find(method, sequence, stage, task, is_text=False)
        return found.measures if found else {}

    def score(
        self, method: MethodRuns, sequence: StageSequence, stage: int, task: str
    ) -> Estimate | None:
        return next(iter(self.measures(method, sequence, stage, task).values()), None)

    def perplexity(
        self, method: MethodRuns, sequence: StageSequence, stage: int, text: str
    ) -> Estimate | None:
        found = self._find(method, sequence, stage, text, is_text=True)
        return found.measures["perplexity"] if found else None

    def comparisons(self, question: Question, method: MethodRuns) -> list[Comparison]:
        return self._comparisons.get((question, method.name), [])

    def stage_names(self, sequence: StageSequence) -> list[str]:
        """Return what a sequence trains, in order."""
        run = sequence.reference
        if any(each.is_custom for each in self.study.sequences):
            return [run.stage_name(stage) for stage in range(1, run.last + 1)]
        return run.info.tasks

    def title_suffix(self, sequence: StageSequence) -> str:
        """Return the end of a title that tells this sequence from the others, if there are any."""
        if len(self.study.sequences) == 1:
            return ""
        order = f", order {sequence.order}" if len(self.study.orders) > 1 else ""
        return f"{order} ({' > '.join(self.stage_names(sequence))})"

    @cached_property
    def _comparisons(self) -> dict[tuple[Question, str], list[Comparison]]:
        found: dict[tuple[Question, str], list[Comparison]] = {}
        for comparison in self.results.comparisons:
            found.setdefault((comparison.question, comparison.method), []).append(comparison)
        return found

    def _find(
        self, method: MethodRuns, sequence: StageSequence, stage: int, name: str, *, is_text: bool
    ) -> Observation | None:
        # A joint run has no task order, so its one stage is shown at the end of every order.
        for run in sequence.runs_of(method) or (method.shown[:1] if method.is_joint else []):
            own = {0: 0, sequence.reference.last: 1}.get(stage) if run.is_joint else stage
            if own is not None and own <= run.last:
                key = (method.name, run.info.order, own, run.stage_name(own), name, is_text)
                return self._observations.get(key)
        return None
