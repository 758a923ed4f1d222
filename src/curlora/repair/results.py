"""The results of `curlora repair`, and the rules that decide whether a repair succeeded."""

from collections.abc import Iterator, Sequence

import numpy as np
from pydantic import BaseModel, Field, computed_field

from curlora.data.examples import Example
from curlora.diff.built_in_prompts import drift_prompts
from curlora.diff.results import DiffFinding, ModelDiff, Reason
from curlora.diff.summary import harms
from curlora.findings.wording import make_finding
from curlora.repair.likeness import likeness
from curlora.stats.paired import count_changed_rows

KEPT = 0.95
"""The share of a task's gain that a repair must keep."""
_MIN_KEPT = 0.85  # however large the standard error is
_ALIKE = 0.15  # Dolly and TruthfulQA give 0.35; Banking77 0.13; SST-2 and GSM8K under 0.04
_MAX_GENERAL_PROMPTS = 300


class TaskResult(BaseModel):
    """The scores of one task before and after a repair, on rows that were not trained on.

    Args:
        name: The task's name.
        metric: The name of the metric that the scores are in.
        rows: How many rows were scored.
        base: The base model's score or, for a task with a head, the majority class's score.
        before: The fine-tune's score.
        after: The repaired model's score.
        lost: How many rows scored lower after the repair.
        gained: How many scored higher.
        standard_error: The standard error of `after` minus `before`, over rows.
    """

    name: str
    metric: str
    rows: int
    base: float
    before: float
    after: float
    lost: int
    gained: int
    standard_error: float

    @classmethod
    def of(
        cls, name: str, metric: str, base: np.ndarray, before: np.ndarray, after: np.ndarray
    ) -> "TaskResult":
        """Summarise the per-row scores of the base model, the fine-tune and the repaired model."""
        change = after - before
        lost, gained = count_changed_rows(before, after)
        return cls(
            name=name,
            metric=metric,
            rows=len(change),
            base=base.mean(),
            before=before.mean(),
            after=after.mean(),
            lost=lost,
            gained=gained,
            standard_error=change.std() / np.sqrt(len(change)),
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def gain_kept(self) -> float | None:
        """The share of the fine-tune's gain over the base that is left; None if it had none."""
        gain = self.before - self.base
        return (self.after - self.base) / gain if gain > 1e-6 else None

    @property
    def is_kept(self) -> bool:
        """Whether the repaired model keeps 95% of the fine-tune's gain on this task.

        On a few dozen rows, one or two rows decide 5%, so one standard error of slack is allowed,
        down to 85% of the gain. Without a gain, the score may fall by one standard error.
        """
        gain = self.before - self.base
        fall = self.before - self.after - 1e-6
        if self.gain_kept is None:
            return fall <= self.standard_error
        return fall <= min((1 - KEPT) * gain + self.standard_error, (1 - _MIN_KEPT) * gain)


class Repair(BaseModel):
    """What was done to a fine-tune, and how it measured before and after.

    Args:
        base: The base model's name.
        out: The folder that was written.
        scale: What the update was multiplied by, before any training.
        steps: How many steps it was then trained for.
        quantize: How the base was quantised under it, if it was. `diff` then does the same.
        before: The fine-tune against the base, on drift and on the checks near its task alone.
        after: The model in `out` against the base, on all of `diff`'s core suite.
        tasks: One entry for each task.
        problems: Why the repair failed. Empty if it succeeded.
        findings: What looks wrong with the model in `out`, or with the tasks.
        evidence: The reasons of `after`, with the rows that show them. It is no part of the JSON,
            which is saved with the model, since a model's answers may quote its training rows.
    """

    base: str
    out: str
    scale: float
    steps: int
    quantize: str | None = None
    before: ModelDiff
    after: ModelDiff
    tasks: list[TaskResult]
    problems: list[str]
    findings: list[DiffFinding]
    evidence: list[Reason] = Field([], exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def mended(self) -> bool:
        """Whether `diff` calls the repaired model intact, and it keeps its tasks."""
        return not self.problems


def task_problems(tasks: Sequence[TaskResult]) -> Iterator[str]:
    """Yield a phrase, such as "news fell from 0.90 to 0.70", for each task that was not kept."""
    for task in tasks:
        if not task.is_kept:
            yield f"{task.name} fell from {task.before:.2f} to {task.after:.2f}"


def model_problems(after: ModelDiff) -> Iterator[str]:
    """Yield a phrase for each reason why `diff` does not call a model intact."""
    if after.status != "intact":
        yield from harms(after) or ["it could not be measured"]


def alike_finding(
    task: str, prompts: Sequence[Example], general: Sequence[Example], is_chat: bool
) -> DiffFinding | None:
    """Return a finding if a task's prompts cannot be told from general ones, and otherwise None.

    No repair can succeed on such a task, since the two teachers disagree on similar prompts.

    Args:
        task: The task's name.
        prompts: The task's training prompts.
        general: The general prompts that the repair trained on.
        is_chat: Whether the model has a chat template.
    """
    others = [example for _, example in drift_prompts(is_chat)]
    log_odds = likeness(prompts, general[:_MAX_GENERAL_PROMPTS], others)
    share = (log_odds > 0).mean()
    if share <= _ALIKE:
        return None
    evidence = (
        f"{task}: its prompts cannot be told from general ones. A classifier that was fitted to "
        f"tell them apart takes {share:.0%} of other general prompts for the task's."
    )
    return DiffFinding.of(make_finding("prompts-alike", evidence))
