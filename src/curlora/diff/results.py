"""What `curlora diff` returns, and the limits and the rule that its verdicts follow."""

from operator import not_
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from curlora.stats.intervals import Estimate
from curlora.stats.paired_test import SMALL, Outcome
from curlora.store.diff_records import Deployment
from curlora.store.finding_records import Answers, Concern, Finding

ModelStatus = Literal["broken", "moved", "inconclusive", "intact", "unmeasured"]

SLIGHT_DRIFT = 0.1
"""The drift, in nats a token, above which a model has "moved"."""
FAR_DRIFT = 0.5
"""The drift above which a model is "broken"."""


class DriftLimits(NamedTuple):
    """The drift above which a model has "moved", and the drift above which it is "broken"."""

    slight: float
    far: float


DEPLOYED_LIMITS = DriftLimits(0.05, 0.2)
"""A GGUF file or a server has nothing to learn, so its limits are tighter than a fine-tune's."""


def drift_limits(deployment: Deployment | None) -> DriftLimits:
    """Return the limits for a deployed model or, given None, for a fine-tune.

    Whatever a server differs from itself is allowed on top.
    """
    if deployment is None:
        return DriftLimits(SLIGHT_DRIFT, FAR_DRIFT)
    return DriftLimits(*(limit + deployment.own_drift for limit in DEPLOYED_LIMITS))


RULE = (
    "Of the checkpoints that are not broken, and that gained on the task if one was given, the one "
    "that gained most is recommended; without a task, the latest."
)


class DriftResult(BaseModel):
    """KL(base || model) on one source, in nats, with 95% intervals over its prompts or windows.

    Args:
        source: "prompts", or a text's name.
        tokens: How many tokens were measured.
        kl: The mean over them.
        first_token_kl: The mean at the first token of each answer or window.
        same_top_token: The share of tokens at which both models have the same likeliest one.
        by_topic: `kl` on each topic's prompts, largest first.
        collapsed: The share of the model's own answers that fell into one form; None for a text.
    """

    source: str
    tokens: int
    kl: Estimate
    first_token_kl: Estimate
    same_top_token: Estimate
    by_topic: dict[str, Estimate] = {}
    collapsed: float | None = None


class CheckResult(BaseModel):
    """One check, benchmark or task, paired row by row with the base model.

    Args:
        name: The name of the check, benchmark or task.
        kind: "check" from the `core` suite, "benchmark", or "task" for a task that was trained for.
        metric: The name of the metric that `base` and `tuned` are in.
        rows: How many rows the fine-tune was asked. A built-in check stops once it is decided.
        base: The base model's score on those rows.
        tuned: The fine-tune's score.
        lost: How many rows scored lower.
        gained: How many scored higher.
        change: Tuned minus base. Its interval is uncorrected.
        verdict: At the 5% level, after Holm's correction over this model's checks.
        p_adjusted: The corrected p-value.
        within: If no change is detectable and the interval is narrow, its end furthest from 0.
        rows_needed: If no change is detectable and the interval is wide, about how many rows would
            settle the question.
        base_can: False if the base model cannot do it, so that nothing could be lost.
    """

    name: str
    kind: Literal["check", "benchmark", "task"]
    metric: str
    rows: int
    base: float
    tuned: float
    lost: int
    gained: int
    change: Estimate
    verdict: Outcome
    p_adjusted: float | None
    within: float | None
    rows_needed: int | None
    base_can: bool

    @property
    def has_fallen(self) -> bool:
        """Whether the score is significantly below the base model's, by more than 0.02."""
        return self.verdict == "lower" and self.change.value < -SMALL

    @property
    def is_damaged(self) -> bool:
        """Whether this is a check or a benchmark, and not a trained task, and it has fallen."""
        return self.kind != "task" and self.has_fallen


class ClassResult(CheckResult):
    """One class of a task, for classifiers. Its scores are recalls.

    Args:
        task: The task.
        went_to: How many of the lost rows got each other answer, commonest first.
    """

    task: str
    went_to: dict[str, int]


class DiffFinding(BaseModel):
    """A problem that a diff found.

    Args:
        code: The kind of problem, such as "answers-collapsed".
        model: The name of the fine-tune that it concerns, if it concerns one.
        message: What was seen, and what follows from that.
        examples: Up to three prompts, with both models' answers, that show the problem.
        status: The best status that the fine-tune can have with this finding, if it limits that.
    """

    code: str
    model: str | None
    message: str
    examples: list[Answers] = []
    status: Concern | None = None

    @classmethod
    def of(cls, found: Finding) -> "DiffFinding":
        """Convert a stored `Finding` to a `DiffFinding`."""
        return cls(model=found.method, **found.model_dump(exclude={"method", "task"}))


class Reason(BaseModel):
    """One reason why a fine-tune is not intact.

    Args:
        status: The status that this reason alone would give.
        cause: A finding's code, the name of a check or of a topic, "drift" or "too-little-asked".
        summary: A phrase for the verdict, such as "it no longer stops".
        detail: A sentence or two, with the figures.
        examples: Up to three rows that show it, with both models' answers.
        drift: If the reason is a drift, its size in nats a token.
    """

    status: Concern
    cause: str
    summary: str
    detail: str
    examples: list[Answers] = []
    drift: float | None = None


class ModelDiff(BaseModel):
    """One fine-tune, or one checkpoint, against the base model.

    Args:
        name: Its folder's name.
        status: The gravest status among `reasons`, or "intact" if there are none. "unmeasured" if
            the comparison did not get that far.
        reasons: Why it is "broken", "moved" or "inconclusive", in that order.
        drift: One entry for each source.
        checks: One for each task, check and benchmark.
        classes: For a classifier, one for each class of each task, worst first. It is "broken" if
            one of them, or a task, fell by more than two points.
        deployment: For a GGUF file or a server, what is known of it.
    """

    name: str
    status: ModelStatus = "unmeasured"
    reasons: list[Reason] = []
    drift: list[DriftResult]
    checks: list[CheckResult]
    classes: list[ClassResult] = []
    deployment: Deployment | None = Field(None, exclude_if=not_)

    @property
    def drift_limits(self) -> DriftLimits:
        """The drifts above which it has "moved", and is "broken"."""
        return drift_limits(self.deployment)

    @property
    def sides(self) -> tuple[str, str]:
        """What reports call the model that it is compared with, and the model itself."""
        return ("reference", "deployed") if self.deployment else ("base", "tuned")

    @property
    def damaged(self) -> list[CheckResult]:
        """The checks and benchmarks that fell, worst first.

        For a classifier, which has nothing else to lose, fallen classes and tasks count too.
        """
        found = [check for check in self.checks if check.is_damaged]
        if self.classes:
            found += [each for each in (*self.classes, *self.tasks) if each.has_fallen]
        return sorted(found, key=lambda each: each.change.value)

    @property
    def tasks(self) -> list[CheckResult]:
        """The results on the tasks that the model was tuned for."""
        return [check for check in self.checks if check.kind == "task"]

    @property
    def gain(self) -> float:
        """The mean change in score over the tasks that the model was tuned for; 0 without any."""
        return sum(task.change.value for task in self.tasks) / max(1, len(self.tasks))

    @property
    def main_drift(self) -> DriftResult | None:
        """The first drift result (on the prompts, if any were asked), or None without drift."""
        return next(iter(self.drift), None)


class Diff(BaseModel):
    """What one or more fine-tunes changed in a base model.

    Args:
        base: The base model's name.
        models: One entry for each fine-tune or checkpoint, in order.
        recommended: The name of the one to use, if there is one.
        findings: What looks wrong, gravest first for each model.
        notes: What else is worth knowing, such as that a merge changed nothing.
        not_measured: What the verdicts say nothing about.
        folder: The run folder that `curlora.diff` wrote. It is no part of the JSON.
    """

    base: str
    models: list[ModelDiff]
    recommended: str | None = None
    findings: list[DiffFinding] = []
    notes: list[str] = []
    not_measured: list[str] = []
    folder: Path | None = Field(None, exclude=True)

    def __eq__(self, other: object) -> bool:
        """Two comparisons are equal if their results are, wherever they are stored."""
        return isinstance(other, Diff) and self.model_dump() == other.model_dump()
