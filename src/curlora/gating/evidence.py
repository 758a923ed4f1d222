"""Find the reasons for a gate to fail under any limits: a broken model, or unreliable scores."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from curlora.checkpoints.saved_models import has_changed, saved_model_path
from curlora.findings.rows import OWN_TRAINING_ROWS, evaluation_findings, outdated_scores
from curlora.findings.wording import FATAL_FINDINGS
from curlora.gating.limits import Gate
from curlora.gating.verdict import LimitCheck
from curlora.stats.paired import PROPORTIONS, Trajectory
from curlora.store.finding_records import Finding
from curlora.store.folder import RunFolder
from curlora.store.manifest import Manifest, SavedModel, TaskInfo

# With any of these findings, a task's score does not measure the skill.
_INVALIDATE_TASK = ("answer-in-input", "single-class-eval", "scores-outdated")
# Truncation and overlap invalidate a task's score only if they affect enough of its rows.
_TRUNCATION = ("inputs-truncated", "replies-cut-short")
_OVERLAP = "train-eval-overlap"
# With any of these findings, the model that was measured is not the one that would be shipped.
_INVALIDATE_MODEL = (
    "other-base",
    "old-classes-dropped",
    "template-differs",
    "end-token-differs",
    "prompts-differ",
)
_NOTE_ONLY = ("tokenizer-differs", "merge-differs", "adapter-changes-nothing")
# Published data sets repeat a few short texts across their splits.
_HARMLESS_OVERLAP = 0.01
# Tickets such as "thanks" come in every month, and the shipped model will be asked them too.
_HARMLESS_RECURRENCE = 0.1
_AFFECTED_ROWS = re.compile(r"([\d,]+) of (?:the|[\d,]+) evaluation ")


@dataclass
class Evidence:
    """Collects the reasons why a gate must fail, whether or not the limits were met.

    Args:
        checks: The results of checking the limits. They say which tasks' scores the gate relies on.
        failures: A failed check for each reason that is found.
        notes: Remarks for the user that do not affect the verdict.
    """

    checks: Sequence[LimitCheck]
    failures: list[LimitCheck] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def weigh(self, gate: Gate, findings: Iterable[Finding], subject: str) -> None:
        """Add to `failures` and `notes` the problems of the candidate and of its baseline.

        This covers a last command that did not finish, task scores that are invalid, model files
        that changed after they were measured, and findings that the model is broken or is not the
        one that would be shipped.
        Args:
            gate: The candidate, and its baseline.
            findings: The findings in the candidate's folder.
            subject: The method or model that is judged. Findings about others are ignored.
        """
        candidate, baseline = gate.candidate, gate.baseline
        run = candidate.runs[0]
        stage = candidate.stage_of(run)
        self._weigh_folder(candidate.folder, run)
        for saved in candidate.manifest.saved:
            if saved.stage in (None, stage):
                self._compare_with_disk(candidate.folder, saved, run.stage_name(stage))
        for finding in findings:
            if finding.method not in (None, subject):
                continue
            if finding.code in (*FATAL_FINDINGS, *_INVALIDATE_MODEL):
                self.fail(finding.code, finding.message)
            elif finding.code in _NOTE_ONLY:
                self.notes.append(f"[{finding.code}] {finding.message}")
        if baseline and baseline.folder != candidate.folder:
            self._weigh_folder(baseline.folder, baseline.runs[0])

    def _weigh_folder(self, folder: RunFolder, run: Trajectory) -> None:
        """Record a failure if a folder's last command did not finish, or a judged score is invalid.

        This applies to the baseline's folder too, although its model is not shipped.
        Args:
            folder: The run folder.
            run: One of the runs whose scores are used.
        """
        if folder.last_command_file.exists():
            error = folder.last_error()
            outcome = f"failed ({error})" if error else "was stopped, or is still running"
            self.fail(
                str(folder.path),
                f"its last command {outcome}, so its results may not be those that you mean. A "
                "command that runs to its end in this folder clears this.",
            )
        manifest = folder.require_manifest()
        for task in manifest.tasks:
            judged = [check for check in self.checks if check.task == task.name]
            if judged:
                findings = _task_findings(manifest, task, run.info.method)
                self._weigh_task(task, judged, findings)

    def _weigh_task(
        self, task: TaskInfo, judged: list[LimitCheck], findings: list[Finding]
    ) -> None:
        """Record each finding about a task as a failure if it invalidates the task's score.

        Other findings become notes. `judged` holds the limit checks that rely on the task's score.
        """
        for finding in findings:
            if finding.code == _OVERLAP:
                is_invalid = _overlap_invalidates_score(task, judged, finding)
            elif finding.code in _TRUNCATION:
                is_invalid = _affected_share(finding, task) > 0.5
            else:
                is_invalid = True
            if is_invalid:
                self.fail(finding.code, finding.message)
            else:
                self.notes.append(f"[{finding.code}] {finding.message}")

    def _compare_with_disk(self, folder: RunFolder, saved: SavedModel, name: str) -> None:
        """Record a failure if a saved model's files have changed since they were measured.

        If they are unchanged, add a note that says where the model called `name` is. Do nothing if
        the files are not on this machine.
        """
        place = saved_model_path(folder, saved)
        if not Path(place).exists():  # the folder may be judged on another machine
            return
        if has_changed(folder, saved, self.notes.append):
            self.fail(place, "its files have changed since they were measured. Measure it again.")
        elif saved.stage is None:
            self.notes.append(f"The base is the model in {place}.")
        else:
            self.notes.append(f"{name} is the model in {place}.")

    def fail(self, subject: str, problem: str) -> None:
        """Add a failed check with this subject and problem to `failures`, unless it is there."""
        check = LimitCheck(subject, "", passed=False, problem=problem)
        if check not in self.failures:
            self.failures.append(check)


def _overlap_invalidates_score(task: TaskInfo, judged: list[LimitCheck], overlap: Finding) -> bool:
    """Return whether so many evaluation rows were trained on that a task's score is invalid.

    Overlap with another task's training rows is tolerated below 10%. Overlap with the task's own is
    tolerated below 1%, and only if the score is a proportion and every check in `judged` that
    passed did so by at least the overlapping share.
    """
    share = _affected_share(overlap, task)
    if OWN_TRAINING_ROWS not in overlap.message:
        return share >= _HARMLESS_RECURRENCE
    if share >= _HARMLESS_OVERLAP or task.metric not in PROPORTIONS:
        return True
    # Without the rows that overlap, a share of right answers could move this far.
    return any(check.passed and (check.margin or 0) < share for check in judged)


def _task_findings(manifest: Manifest, task: TaskInfo, method: str) -> list[Finding]:
    """Return the findings that could invalidate a task's score for one method."""
    found = [*manifest.findings, *outdated_scores([task])]
    # A diff of classifiers has only the classes' counts, and an amendment changes those.
    if task.classes and (manifest.diff or manifest.amendments):
        found += evaluation_findings(task.name, task.eval.rows, task.eval.classes, 0, is_share=True)
    codes = (*_INVALIDATE_TASK, *_TRUNCATION, _OVERLAP)
    return [
        finding
        for finding in found
        if finding.code in codes and finding.task == task.name and finding.method in (None, method)
    ]


def _affected_share(finding: Finding, task: TaskInfo) -> float:
    """Return the share of a task's evaluation rows that a finding affects, or 0 if it gives none.

    The count is parsed from the message, since a folder stores no other evidence of a finding.
    """
    found = _AFFECTED_ROWS.search(finding.message)
    return int(found[1].replace(",", "")) / task.eval.rows if found else 0.0
