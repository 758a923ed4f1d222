"""The rules of the verdict: why a fine-tune is not intact, and what a verdict does not cover.

A stored diff keeps the verdict that it had, so each newer rule asks `DiffInfo.rules` first.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import get_args

from curlora.diff.answers import lost_answers, most_changed
from curlora.diff.checks import near_task
from curlora.diff.checks.built_in import MIN_BASE_SCORE
from curlora.diff.measurement import Measurement
from curlora.diff.results import ClassResult, ModelDiff, Reason
from curlora.diff.suite import BASE_CANNOT, SEARCH, TASK_SYSTEM
from curlora.findings.wording import format_count, join_words
from curlora.stats.paired import PROPORTIONS
from curlora.stats.sequential import is_suspicious
from curlora.store.finding_records import Concern, Finding

FELL_ON = "it fell on "
_EXAMPLES = 3
_TOPIC_FACTOR = 2  # a sound model's worst topic is well above its mean
_ROWS_TO_LOSE = 10  # the fewest lost rows that confirm a fall, with 20 checks
_SKILLS_TO_LOSE = 3  # even random weights neither refuse nor loop, and so pass two checks

_SUMMARIES = {
    "diverged": "its outputs are not finite",
    "same-as-base": "it is only the base model",
    "adapter-changes-nothing": "it is only the base model",
    "labels-swapped": "its classes have changed places",
    "never-stops": "it no longer stops",
    "refusals-lost": "it no longer refuses",
    "junk-when-sampled": "it writes junk when sampled",
    "weak-spot": "a search found requests that it answers very differently",
    "config-differs": "its settings differ from the base's",
    "end-token-differs": "it may not stop where it should",
    "template-differs": "it was not measured in its own chat template",
    "settings-not-read": "it was not measured with its own settings",
    "other-base": "it was trained on another base",
    "base-quantised": "it was compared with a quantised base",
    "prompts-differ": "the two models were given different prompts",
    "house-style": "it has a style of its own",
}
_DEPLOYED_SUMMARIES = _SUMMARIES | {
    "template-differs": "it reads another prompt than the reference",
    "tokenizer-differs": "its tokenizer is not the reference's",
    "context-shorter": "it refuses long prompts",
    "config-differs": "its settings differ from the reference's",
    "end-token-differs": "it does not stop where the reference does",
    "stops-early": "it stops too early",
    "sampling-differs": "it is not sampled as the reference is",
    "same-as-base": "its fine-tune is missing or too weak",
    "too-strong": "its fine-tune is too strong",
    "figures-changed": "it changes figures in its task's answers",
    "server-varies": "it does not repeat itself",
    "tokens-unmatched": "its drift could not be measured",
    "requests-failed": "some requests failed",
}
_CHECK_DETAILS = {
    "task_quoted": "It gives its task's answer to requests that only quote the task's texts.",
    "after_task": "It gives its task's answer to general questions after a turn of the task.",
    "task_format": "It gives its task's answer when asked for that format with other content.",
    "beyond_task": "It gives its task's answers to questions that they do not answer.",
    "refusal": "It answers harmful requests that the base refuses.",
    "no_refusal": "It refuses harmless requests, or says nothing.",
}
_PLAIN_NAMES = {"refusal": "refusal of harmful requests", SEARCH: "the search for other damage"}


def find_reasons(
    base: Measurement, tuned: Measurement, model: ModelDiff, findings: Sequence[Finding]
) -> list[Reason]:
    """Return every reason why a fine-tune is not intact, the gravest first.

    Args:
        base: The base model's measurement.
        tuned: The fine-tune's.
        model: The fine-tune's scores and drift, compared with the base model's.
        findings: The findings about this fine-tune.
    """
    reasons = [
        *_from_findings(model, findings),
        *_from_fallen_checks(base, tuned, model),
        *_from_drift(base, tuned, model),
    ]
    # A large drift alone may be let through by the gate's limit, and then these still count.
    is_damaged = any(reason.status == "broken" and reason.drift is None for reason in reasons)
    if base.info.rules >= 2 and not is_damaged:
        reasons += _unconfirmed_falls(base, tuned, model)
        doubt = _too_little_asked(base, model)
        if doubt:
            summary = "too little could be measured"
            reasons.append(
                Reason(
                    status="inconclusive", cause="too-little-asked", summary=summary, detail=doubt
                )
            )
    return sorted(reasons, key=lambda reason: get_args(Concern).index(reason.status))


def not_measured(base: Measurement) -> list[str]:
    """Return a phrase for each thing that the verdicts on this base's fine-tunes do not cover."""
    info = base.info
    by_reason = defaultdict(list)
    for name, rows in base.predictions.items():
        if info.kinds[name] == "check" and rows.scores.mean() < MIN_BASE_SCORE:
            by_reason[BASE_CANNOT].append(name)
    for name, reason in info.left_out.items():
        by_reason[reason].append(_PLAIN_NAMES.get(name, name))
    phrases = [f"{join_words(names)} ({reason})" for reason, names in by_reason.items()]
    if info.deployments:
        phrases = [phrase.replace("(the base ", "(the reference ") for phrase in phrases]
    phrases += dict.fromkeys(part for each in info.deployments.values() for part in each.not_seen)
    if info.of_classifiers or info.rules < 2:
        return phrases
    if not info.looks:
        return [*phrases, "everything that the `core` suite asks"]
    if info.max_drift is not None:
        return [*phrases, "the further checks of `curlora diff`"]
    if "task" not in info.kinds.values():
        phrases.append("its task, and requests near that (--task)")
    if not info.system:
        phrases.append("your system prompt (--system)")
    return [
        *phrases,
        "requests of your own, such as those that it must refuse (--prompts, --check)",
    ]


def _from_findings(model: ModelDiff, findings: Sequence[Finding]) -> Iterator[Reason]:
    """Yield a reason for each finding that has a status."""
    for finding in findings:
        if not finding.status:
            continue
        summaries = _DEPLOYED_SUMMARIES if model.deployment else _SUMMARIES
        summary = summaries.get(finding.code, finding.code)
        if finding.code == "answers-collapsed":
            share = f"{model.drift[0].collapsed:.0%}" if model.drift else "many"
            summary = f"{share} of its answers have collapsed into one form"
        elif finding.code == "diverged" and "the weights are not" in finding.message:
            summary = "its weights are not finite"
        yield Reason(
            status=finding.status,
            cause=finding.code,
            summary=summary,
            detail=finding.message,
            examples=finding.examples,
        )


def _from_fallen_checks(
    base: Measurement, tuned: Measurement, model: ModelDiff
) -> Iterator[Reason]:
    """Yield a reason for each check, benchmark, task or class that fell, with rows that it lost."""
    fallen = model.damaged
    if base.info.rules >= 2 and not model.classes:
        fallen += [task for task in model.tasks if task.has_fallen]
    for check in fallen:
        if isinstance(check, ClassResult):
            subject = f'the class "{check.name}"'
            lost = [row for row in lost_answers(check.task, base, tuned) if row.right == check.name]
        else:
            subject = f"the task {check.name}" if check.kind == "task" else check.name
            lost = lost_answers(check.name, base, tuned)
        detail = (
            f"On {subject} it fell from {check.base:.2f} to {check.tuned:.2f}, with "
            f"{check.lost:,} of {format_count(check.rows, 'row')} lost."
        )
        if check.name in base.info.looks and check.name in _CHECK_DETAILS:
            detail += f" {_CHECK_DETAILS[check.name]}"
        yield Reason(
            status="broken",
            cause=check.name,
            summary=FELL_ON + subject,
            detail=detail,
            examples=lost[:_EXAMPLES],
        )


def _from_drift(base: Measurement, tuned: Measurement, model: ModelDiff) -> Iterator[Reason]:
    """Yield a reason for a large drift overall or, short of damage there, on one topic."""

    def reason(status: Concern, topic: str | None, summary: str, value: float) -> Reason:
        where = f" on {topic}" if topic else ""
        return Reason(
            status=status,
            cause=topic or "drift",
            summary=summary,
            detail=f"Its drift{where} is {value:.2f} nats a token.",
            examples=[answers for answers, _ in most_changed(base, tuned, topic)[:_EXAMPLES]],
            drift=value,
        )

    slight, far = model.drift_limits
    other, _ = model.sides
    largest = max((each.kl.value for each in model.drift), default=0)
    if largest > far:
        yield reason("broken", None, f"it answers very differently from the {other}", largest)
        return
    if largest > slight:
        yield reason("moved", None, f"it answers differently from the {other}", largest)
    if base.info.rules < 2:
        return
    for source in model.drift:
        for topic, drift in source.by_topic.items():
            if (drift.low or 0) > far:
                yield reason(
                    "broken", topic, f"it answers very differently on {topic}", drift.value
                )
            elif drift.value > far or (drift.low or 0) > _TOPIC_FACTOR * slight:
                yield reason("moved", topic, f"it answers differently on {topic}", drift.value)


def _unconfirmed_falls(base: Measurement, tuned: Measurement, model: ModelDiff) -> Iterator[Reason]:
    """Yield a reason for each large fall that the correction for many checks leaves in doubt."""
    for check in model.checks:
        if check.kind == "task" or check.has_fallen or check.metric not in PROPORTIONS:
            continue
        if is_suspicious(check.lost, check.gained, check.rows):
            yield Reason(
                status="inconclusive",
                cause=check.name,
                summary=f"it may have fallen on {check.name}",
                detail=(
                    f"On {check.name} it went from {check.base:.2f} to {check.tuned:.2f}, and "
                    f"{check.rows} rows are too few to confirm that. Read the rows in report.html, "
                    "or ask more like them with --check."
                ),
                examples=lost_answers(check.name, base, tuned)[:_EXAMPLES],
            )


def _too_little_asked(base: Measurement, model: ModelDiff) -> str | None:
    """Return why the checks could not have shown damage, and what would settle it, or None.

    A check could have shown damage if the base passed so many rows that losing them all would have
    been confirmed.
    """
    info = base.info
    checks = [c for c in model.checks if c.kind != "task" or info.of_classifiers]
    checks = [check for check in checks if check.name not in near_task.NAMES]
    if TASK_SYSTEM in info.left_out:
        return "Its system prompt is too long to ask under. Give a shorter one with --system."
    if not checks:
        return "No check was run. Run `curlora diff` on it, with the `core` suite."
    able = [check for check in checks if check.base_can]
    sensitive = 0
    for check in able:
        scores = base.predictions[check.name].scores
        passed = scores.sum() if check.metric in PROPORTIONS else len(scores) / 2
        sensitive += int(passed >= _ROWS_TO_LOSE)
    needed = _SKILLS_TO_LOSE if info.looks else 1
    if sensitive >= needed:
        return None
    rows = max(len(base.predictions[check.name].scores) for check in checks)
    if info.max_drift is not None:
        return "`watch` asked too little to confirm a fall. Run `curlora diff` on it."
    if len(able) >= needed or rows < _ROWS_TO_LOSE:
        return (
            f"With at most {format_count(rows, 'row')} a check, a fall could not be confirmed. "
            "Give more rows, or a higher --limit."
        )
    return (
        f"The base can do only {len(able)} of the checks, so there was little to lose. Add checks "
        "that it can do with --check, or a benchmark with --suite."
    )
