"""A diff's report, worked out from its folder, and the commands that it suggests."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from textwrap import shorten
from typing import NamedTuple

from curlora.checkpoints.folders import is_stage
from curlora.diff.answers import from_first_difference, most_changed
from curlora.diff.compare import compare
from curlora.diff.folder import read_measurements
from curlora.diff.results import Diff, DiffFinding
from curlora.diff.summary import describe_deployment, describe_drift, focus, recommendation
from curlora.render.steps import Step, suggest_step
from curlora.stats.observations import MethodScores, observe_scores
from curlora.stats.paired import Trajectory
from curlora.stats.paired_test import SMALL
from curlora.stats.run_results import FolderResults, run_result
from curlora.store.finding_records import Answers, Finding
from curlora.store.folder import RunFolder

_SHOWN_REASONS = 3
_SHOWN_SYSTEM = 60  # characters
_ABOUT_FILES = ("same-as-base", "adapter-changes-nothing", "config-differs", "end-token-differs")


class Evidence(NamedTuple):
    """A reason or a finding in a short report: its cause, its text, and rows that show it."""

    cause: str
    text: str
    examples: list[Answers]


class DiffResults(FolderResults):
    """The contents of results.json in a folder of `diff` or `watch`.

    Args:
        methods: One entry, with every measure of each task for each model, such as `acc_norm`.
        diff: What each fine-tune changed.
    """

    methods: list[MethodScores]
    diff: Diff


class DiffReport:
    """Reads a folder of `diff` or `watch`, and holds what every output format shows.

    Args:
        folder: The run folder.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._records = folder.read()
        self.manifest = self._records.manifest
        self._base, self._tuned = read_measurements(folder, self._records)
        self.info = self._base.info
        self.diff = compare(self._base, self._tuned)
        self.focus = focus(self.diff)
        """The model that is shown in detail."""

    def results(self) -> DiffResults:
        """Return what results.json holds."""
        run = Trajectory(self.manifest, self._records.runs[0])
        scores = observe_scores([run], self.manifest.tasks)
        results = DiffResults(
            runs=[run_result(run, {})],
            findings=self.findings(),
            methods=[
                MethodScores(method=run.info.method, runs={run.info.status: 1}, scores=scores)
            ],
            diff=self.diff,
        )
        results.keep_records(self._records)
        return results

    def findings(self) -> list[Finding]:
        """Return the findings about every model, without their examples."""
        return [Finding(code=f.code, method=f.model, message=f.message) for f in self.diff.findings]

    def caveats(self) -> list[str]:
        """Return the sentence that recommends a checkpoint, if there is one, and any notes."""
        sentences = [recommendation(self.diff, self.info), *self.diff.notes]
        if self.info.system:
            opening = shorten(self.info.system, _SHOWN_SYSTEM, placeholder="...")
            is_doubted = self.focus.status != "intact" and not self.focus.deployment
            sentences.append(f'General requests were asked under the system prompt "{opening}".')
            if self.info.system == self.info.task_system and is_doubted:
                sentences.append('If only its task is sent with that prompt, give --system "".')
        return [sentence for sentence in sentences if sentence]

    def details(self) -> list[str]:
        """Return the sentences that follow the verdict: the drift, and then the caveats."""
        sentences = [*map(describe_drift, self.focus.drift), describe_deployment(self.focus)]
        return [*filter(None, sentences), *self.caveats()]

    def evidence(self) -> Iterator[Evidence]:
        """Yield what a short report shows of the model in focus, with likely causes first.

        That is every finding about it, why it is inconclusive if it is, and as many of its other
        reasons as bring the reasons to three.
        """
        findings = [f for f in self.diff.findings if f.model in (None, self.focus.name)]
        codes = {finding.code for finding in findings}
        said = codes | ({"stopping", "long_answers"} if "never-stops" in codes else set())
        others = [reason for reason in self.focus.reasons if reason.cause not in said]
        doubts = [reason for reason in others if reason.status == "inconclusive"]
        room = max(1, _SHOWN_REASONS - sum(bool(finding.status) for finding in findings))
        others = [r for r in others if r.status == self.focus.status and r not in doubts]
        others = others[:room] + doubts

        def evidence_of(chosen: Iterable[DiffFinding]) -> list[Evidence]:
            return [Evidence(each.code, each.message, each.examples) for each in chosen]

        # No score shows an invented answer, so that gets one of the few rows that are shown.
        first = [f for f in findings if f.status or f.code == "invented-answers"]
        first.sort(key=lambda finding: finding.code not in _ABOUT_FILES)
        if self.focus.deployment:  # the stored findings are causes, and the rest their symptoms
            stored = self._tuned[self.focus.name].findings
            causes = [DiffFinding.of(each) for each in stored if each.status or each.examples]
            first = causes + [finding for finding in first if finding not in causes]
        entries = [
            *evidence_of(first),
            *(Evidence(each.cause, each.detail, each.examples) for each in others),
            *evidence_of(finding for finding in findings if finding not in first),
        ]
        shown: set[str] = set()
        for entry in entries:  # each shows one row, and no row is shown twice
            fresh = [row for row in entry.examples if row.prompt not in shown][:1]
            shown.update(row.prompt for row in fresh)
            yield entry._replace(examples=list(map(from_first_difference, fresh)))

    def changed_answers(self, model: str) -> list[tuple[Answers, float]]:
        """Return the prompts that a model answers unlike the base, with their drift."""
        return most_changed(self._base, self._tuned[model])

    def next_steps(self) -> list[Step]:
        """Return the commands to run next: any `repair` that it needs, then `gate` or `diff`."""
        last = self._gate_step() if self.info.max_drift is None else self._confirm_step()
        return [step for step in (self._repair_step(), last) if step]

    def _confirm_step(self) -> Step | None:
        """Return the `curlora diff` command that confirms a checkpoint of `watch`, or None."""
        location = self.info.locations.get(self.diff.recommended or self.focus.name)
        if not location:
            return None
        reason = "`watch` asks only a few requests. Before you ship it:"
        return suggest_step(reason, "diff", location, "--base", self.info.base)

    def _repair_step(self) -> Step | None:
        """Return the `curlora repair` command to suggest, or None if a repair does not apply."""
        model = self.focus
        info = self.info
        location = info.locations.get(model.name)
        if model.deployment:
            return None  # its reference is sound, so training would not help
        if not (location and model.drift and model.status in ("broken", "moved")):
            return None
        if any(reason.cause in _ABOUT_FILES for reason in model.reasons):
            return None  # the finding says which file to put right
        path = Path(location).expanduser()
        options = []
        if is_stage(path) and not RunFolder.around(path):
            return None  # a stage is repaired on its run's own tasks
        if model.name not in info.adapters:
            options += ["--base", info.base]
        if not is_stage(path):
            for file in info.task_files or ["ITS-TRAINING-FILE"]:
                options += ["--task", file]
        if info.system != info.task_system:
            options += ["--system", info.system or ""]
        options += info.load_arguments
        return suggest_step("To repair it:", "repair", location, *options, "--out", "repaired")

    def _gate_step(self) -> Step:
        """Return the `curlora gate` command to suggest, for the recommended or the last model."""
        models = self.diff.models
        chosen = self.diff.recommended or self.focus.name
        options: list[object] = []
        if chosen != models[-1].name:
            options += ["--stage", chosen]
        if any(model.drift for model in models):
            options += ["--max-drift", f"{self.focus.drift_limits.slight:.2g}"]
        else:
            options += ["--max-drop", SMALL]
        if any(model.classes for model in models):
            options += ["--max-class-drop", 0.1]
        reason = f"To hold {chosen} to a limit of your choice:"
        return suggest_step(reason, "gate", self.folder.path, *options)
