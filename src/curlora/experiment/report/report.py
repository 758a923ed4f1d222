"""Index a study's results for the tables and charts that look them up."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from curlora.experiment.analysis.classes import ClassChange
from curlora.experiment.analysis.comparisons import Comparison, Question
from curlora.experiment.analysis.latest_task import indistinct_classes
from curlora.experiment.analysis.results import MethodResult, summarise
from curlora.experiment.analysis.shared_heads import ClassesSeen
from curlora.experiment.analysis.study import MethodRuns, StageSequence, Study
from curlora.stats.intervals import Estimate
from curlora.store.manifest import Records


class Report:
    """A study and its results, from which every output format is rendered.

    Args:
        records: The contents of one run folder, or of several merged ones.
        folders: Where they are, for the commands that the report suggests.
    """

    def __init__(self, records: Records, folders: Sequence[Path] = ()) -> None:
        self.folders = folders
        self.study = Study(records)
        self.manifest = records.manifest
        self.results = summarise(self.study)
        ridge = next(
            (run for m in self.study.main_methods for run in m.done if run.info.is_ridge), None
        )
        if ridge and len(folders) == 1:
            self.results.findings += indistinct_classes(ridge, self.manifest.tasks, folders[0])
        self._measures: dict[tuple[str, int, int, str, str, bool], dict[str, Estimate]] = {}
        for method in self.results.methods:
            for is_text, observations in ((False, method.scores), (True, method.perplexities)):
                for each in observations:
                    key = (method.method, each.order, each.stage, each.after, each.task, is_text)
                    self._measures[key] = each.measures
        self._comparisons: dict[tuple[str, str], list[Comparison]] = defaultdict(list)
        for comparison in self.results.comparisons:
            self._comparisons[comparison.question, comparison.method].append(comparison)

    def measures(
        self, method: MethodRuns, sequence: StageSequence, stage: int, name: str, is_text: bool
    ) -> dict[str, Estimate]:
        """Return a method's estimates for a task or a text at one stage, by measure; {} if none.

        Args:
            method: The method.
            sequence: The sequence of stages that `stage` counts in.
            stage: The stage's number.
            name: The task or the perplexity text.
            is_text: Whether `name` is a perplexity text.
        """
        runs = sequence.runs_of(method)
        # A joint run has no task order, so its one stage is shown at the end of every order.
        if not runs and method.is_joint:
            runs = method.shown[:1]
        joint_stages = {0: 0, sequence.reference.last: 1}
        for run in runs:
            number = joint_stages.get(stage) if run.is_joint else stage
            if number is not None and number <= run.last:
                key = (method.name, run.info.order, number, run.stage_name(number), name, is_text)
                return self._measures.get(key, {})
        return {}

    def score(
        self, method: MethodRuns, sequence: StageSequence, stage: int, task: str
    ) -> Estimate | None:
        """Return a method's score on a task at a stage of `sequence`, or None if it has none."""
        measures = self.measures(method, sequence, stage, task, is_text=False)
        return next(iter(measures.values()), None)

    def perplexity(
        self, method: MethodRuns, sequence: StageSequence, stage: int, text: str
    ) -> Estimate | None:
        """Return a method's perplexity on a text at a stage of `sequence`, or None if missing."""
        return self.measures(method, sequence, stage, text, is_text=True).get("perplexity")

    def comparisons(self, question: Question, method: MethodRuns) -> list[Comparison]:
        """Return a method's paired tests for one question, such as "learning" or "retention"."""
        return self._comparisons[question, method.name]

    def result(self, method: MethodRuns) -> MethodResult:
        """Return a method's entry in the results."""
        return next(each for each in self.results.methods if each.method == method.name)

    def classes(self, method: MethodRuns) -> list[ClassChange]:
        """Return the change in recall of each class under a method, largest fall first."""
        return self.result(method).classes

    def classes_seen(
        self, method: MethodRuns, sequence: StageSequence, stage: int, head: str
    ) -> ClassesSeen | None:
        """Return a head's accuracy over all classes seen by a stage of `sequence`, or None.

        A joint method has a value only at the sequence's last stage.
        """
        if method.is_joint and stage != sequence.reference.last:
            return None
        place = (0, 1) if method.is_joint else (sequence.order, stage)
        found = self.result(method).classes_seen
        return next((e for e in found if (e.order, e.stage) == place and e.head == head), None)

    @property
    def growing_heads(self) -> list[str]:
        """The names of the shared heads that gain classes from one task to another."""
        return list(dict.fromkeys(e.head for m in self.results.methods for e in m.classes_seen))

    @property
    def perplexity_name(self) -> str:
        """What the report calls perplexity, which is "masked-token perplexity" for an encoder."""
        is_masked = self.manifest.model and self.manifest.model.is_encoder
        return "masked-token perplexity" if is_masked else "perplexity"

    def stage_names(self, sequence: StageSequence) -> list[str]:
        """Return a sequence's tasks in order, or its stages if any method has custom ones."""
        run = sequence.reference
        if any(each.is_custom for each in self.study.sequences):
            return [run.stage_name(stage) for stage in range(1, run.last + 1)]
        return run.info.tasks

    def title_suffix(self, sequence: StageSequence) -> str:
        """Return a suffix such as ", order 1 (a > b)" that names a sequence in a title.

        The suffix is "" if the study has only one sequence.
        """
        if len(self.study.sequences) == 1:
            return ""
        order = f", order {sequence.order}" if len(self.study.orders) > 1 else ""
        return f"{order} ({' > '.join(self.stage_names(sequence))})"
