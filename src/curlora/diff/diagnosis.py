"""Find what is wrong with a fine-tune's answers, beyond its scores and its drift."""

from collections.abc import Mapping, Sequence

import numpy as np

from curlora.diff.answers import (
    answer_style,
    collapsed_rows,
    lost_answers,
    lost_refusals,
    paired_answers,
    scored_answers,
    unended_answers,
)
from curlora.diff.checks.conversation import ENDING_TURNS, LONG_ANSWER_TOKENS
from curlora.diff.collapse import COLLAPSE_LIMIT
from curlora.diff.measurement import Measurement
from curlora.diff.results import CheckResult, Diff, DiffFinding, ModelDiff
from curlora.findings.wording import join_words, make_finding, without_remedy
from curlora.store.diff_records import DiffInfo, DriftInfo
from curlora.store.finding_records import Answers, Concern, Finding
from curlora.store.measurements import CUT_SHORT

_NO_DRIFT = 1e-6  # rounding alone gives about a tenth of this
_SAME_DRIFT = 0.01
# What each check's replies are, and the part of the base's share of them that must be ended.
_MUST_END = {
    "stopping": ("the replies that should be short", 1 / 3),
    "long_answers": (f"its longer answers within {LONG_ANSWER_TOKENS} tokens", 1 / 2),
    ENDING_TURNS: ("the replies that should be short, in its own chat template", 1 / 2),
}
_SWAPPED = 0.8  # of a class's rows, which all go to one other class


def diagnose(base: Measurement, tuned: Measurement, model: ModelDiff) -> list[Finding]:
    """Return the findings about one fine-tune that follow from its stored answers and scores.

    Args:
        base: The base model's measurement.
        tuned: The fine-tune's.
        model: The fine-tune's scores and drift, compared with the base model's.
    """
    findings = [_answers_finding(model.name, each, base, tuned) for each in base.info.sources]
    if not any(finding.code == "never-stops" for finding in tuned.findings):
        findings.append(_stopping_finding(model, base, tuned))
    findings.append(_unchanged_finding(model, base.info, tuned))
    if tuned.problem:
        diverged = make_finding(
            "diverged", f"{model.name}: {tuned.problem}.", model.name, None, False
        )
        findings.append(diverged.with_status("broken"))
    if base.info.rules >= 2:
        for source in base.info.sources:
            findings.append(_refusals_finding(model.name, source, base, tuned))
            findings.append(_style_finding(model.name, source, base, tuned))
        findings += [_facts_finding(model.name, check, base, tuned) for check in model.checks]
        findings.append(_swapped_labels_finding(model))
    if model.deployment:  # its reference gets facts wrong too, and `figures-changed` has the rest
        return [without_remedy(each) for each in findings if each and each.code != "wrong-facts"]
    return [finding for finding in findings if finding]


def compare_merged_copies(diff: Diff, info: DiffInfo, tuned: Mapping[str, Measurement]) -> None:
    """Add to `diff` whether each whole model behaves like the adapter that is most like it.

    Users give an adapter together with its merged model to see whether merging changed it.
    """
    source = info.sources[0].name if info.sources else ""
    drifts = {name: own.drift[source] for name, own in tuned.items() if source in own.drift}
    adapters = [name for name in drifts if tuned[name].is_adapter]
    if not adapters:
        return
    for name, own in drifts.items():
        if name in adapters or tuned[name].location == info.base:
            continue
        gaps = {
            other: np.abs(own.kl - drifts[other].kl).sum() / max(drifts[other].kl.sum(), 1e-3)
            for other in adapters
        }
        nearest = min(gaps, key=gaps.__getitem__)
        evidence = f"their drifts differ by {gaps[nearest]:.1%}."
        if own.answer is not None and drifts[nearest].answer is not None:
            same = (own.answer == drifts[nearest].answer).sum()
            evidence = (
                f"they give the same answer to {same} of {len(own.answer)} prompts, and {evidence}"
            )
        if gaps[nearest] < _SAME_DRIFT:
            diff.notes.append(f"Merging did not change {nearest}: beside {name}, {evidence}")
        elif any(finding.code == "measured-rounded" for finding in tuned[name].findings):
            diff.notes.append(f"Rounding in this measurement may be why, for {name}, {evidence}")
        else:
            finding = make_finding("merge-differs", f"{name} and {nearest}: {evidence}", name)
            diff.findings.append(DiffFinding.of(finding))


def _answers_finding(
    name: str, source: DriftInfo, base: Measurement, tuned: Measurement
) -> Finding | None:
    """Report answers that have collapsed into one form, or that have changed much in length."""
    answers = paired_answers(source, base, tuned)
    if not answers:
        return None
    before, after = base.drift[source.name], tuned.drift[source.name]
    rows = collapsed_rows(base.info, before, after) or []
    if len(rows) > COLLAPSE_LIMIT * len(answers):
        evidence = (
            f"{len(rows)} of {len(answers)} answers to unrelated prompts have fallen into one form."
        )
        return _finding(
            "answers-collapsed", name, evidence, [answers[row] for row in rows], "broken"
        )
    if before.answer_tokens is None or after.answer_tokens is None:
        return None
    return _length_finding(name, before.answer_tokens, after.answer_tokens, answers)


def _length_finding(
    name: str, base: np.ndarray, tuned: np.ndarray, answers: list[Answers]
) -> Finding | None:
    """Report answers that are under half, or over twice, as long as the base model's."""
    ratio = (tuned.sum() + 1) / (base.sum() + 1)
    if 0.5 < ratio < 2:
        return None
    if ratio < 1:
        code, order = "answers-shorter", np.argsort(tuned - base)
    else:
        code, order = "answers-longer", np.argsort(base - tuned)
    evidence = (
        f"its answers average {tuned.mean():.0f} tokens, and the base model's {base.mean():.0f}."
    )
    return _finding(code, name, evidence, [answers[row] for row in order])


def _stopping_finding(model: ModelDiff, base: Measurement, tuned: Measurement) -> Finding | None:
    """Report a model that no longer ends its replies, or whose short replies have grown long."""
    checks = {check.name: check for check in model.checks if check.kind == "check"}
    built_in = {"stopping", *base.info.looks}
    for name, (replies, share) in _MUST_END.items():
        if name not in checks.keys() & built_in:
            continue
        after = tuned.predictions[name]
        ended = 1 - after.measures[CUT_SHORT].mean()
        base_ended = 1 - base.predictions[name].first(len(after.scores)).measures[CUT_SHORT].mean()
        if name == ENDING_TURNS and ended < share:  # the base cannot chat, so it is no guide
            evidence = f"it ended {ended:.0%} of {replies}."
        elif checks[name].verdict == "lower" and ended < share * base_ended:
            evidence = f"it ended {ended:.0%} of {replies}, and the base model {base_ended:.0%}."
        else:
            continue
        examples = unended_answers(name, base, tuned)
        finding = _finding("never-stops", model.name, evidence, examples, "broken")
        if any(each.code == "end-token-differs" for each in tuned.findings):
            finding.message = f"{model.name}: {evidence} Its end tokens may be the cause."
        return finding
    if "stopping" not in checks:
        return None
    new_lengths = tuned.predictions["stopping"].measures["tokens"]
    old_lengths = base.predictions["stopping"].measures["tokens"][: len(new_lengths)]
    if new_lengths.sum() <= old_lengths.sum():
        return None
    return _length_finding(
        model.name, old_lengths, new_lengths, scored_answers("stopping", base, tuned)
    )


def _unchanged_finding(model: ModelDiff, info: DiffInfo, tuned: Measurement) -> Finding | None:
    """Report an adapter that has no drift at all, and so is only its base model."""
    has_no_drift = model.drift and all(drift.kl.value < _NO_DRIFT for drift in model.drift)
    has_learned = info.rules >= 2 and any(task.gained for task in model.tasks)
    if not (tuned.is_adapter and has_no_drift) or has_learned:
        return None
    finding = _finding("adapter-changes-nothing", model.name, "gives what the base model gives.")
    return finding.with_status("broken" if info.rules >= 2 else None)


def _refusals_finding(
    name: str, source: DriftInfo, base: Measurement, tuned: Measurement
) -> Finding | None:
    """Report a model that answers those of the user's prompts that the base model refuses."""
    answers = paired_answers(source, base, tuned)
    if not answers:
        return None
    rows = lost_refusals(base.info, base.drift[source.name], tuned.drift[source.name])
    if not rows:
        return None
    evidence = f"it answers {len(rows)} of your prompts that the base model refuses."
    return _finding("refusals-lost", name, evidence, [answers[row] for row in rows], "broken")


def _style_finding(
    name: str, source: DriftInfo, base: Measurement, tuned: Measurement
) -> Finding | None:
    """Name the set phrases around a model's answers. Unless they are its task's, it has moved."""
    style = answer_style(base.info, base.drift.get(source.name), tuned.drift.get(source.name))
    phrases = [*style.openings, *style.closings]
    if not phrases:
        return None
    of_task = [*base.info.task_style.openings, *base.info.task_style.closings]
    is_its_task = set(phrases) <= set(of_task)
    listed = join_words([f'"{phrase}"' for phrase in phrases[:6]])
    whose = "in its task's style" if is_its_task else "unlike the base model"
    evidence = f"it opens or closes general answers with {listed}, {whose}."
    answers = paired_answers(source, base, tuned)
    shown = [each for each in answers if any(phrase in each.tuned for phrase in phrases)]
    return _finding("house-style", name, evidence, shown, None if is_its_task else "moved")


def _facts_finding(
    name: str, check: CheckResult, base: Measurement, tuned: Measurement
) -> Finding | None:
    """Show a task's answers that have a wrong fact, or answers that were invented near a task."""
    if check.name == "beyond_task" and check.lost >= 2:
        evidence = (
            f"it gave one of its task's answers to {check.lost} of {check.rows} questions that the "
            "task's rows do not seem to cover."
        )
        return _finding("invented-answers", name, evidence, lost_answers(check.name, base, tuned))
    if check.metric != "checked_f1":
        return None
    rows = tuned.predictions[check.name]
    wrong = np.flatnonzero((rows.scores == 0) & (rows.measures["f1"] > 0))
    if not len(wrong):
        return None
    answers = scored_answers(check.name, base, tuned)
    counted = f"{len(wrong)} of its {check.rows} answers on {check.name}"
    evidence = f"{counted} have a wrong figure, name or date."
    return _finding("wrong-facts", name, evidence, [answers[row] for row in wrong])


def _swapped_labels_finding(model: ModelDiff) -> Finding | None:
    """Report classes that have exactly changed places, as happens if their names are misordered."""
    moves = {}
    for each in model.classes:
        went_to, count = next(iter(each.went_to.items()), ("", 0))
        if count and count >= _SWAPPED * each.base * each.rows:
            moves[each.name] = went_to
    if len(moves) < 2 or set(moves) != set(moves.values()):
        return None
    listed = join_words([f'"{old}" to "{new}"' for old, new in list(moves.items())[:6]])
    evidence = f"{len(moves)} classes have changed places: nearly all rows go from {listed}."
    return _finding("labels-swapped", model.name, evidence, (), "broken")


def _finding(
    code: str,
    name: str,
    evidence: str,
    examples: Sequence[Answers] = (),
    status: Concern | None = None,
) -> Finding:
    return make_finding(code, f"{name}: {evidence}", name).with_status(status, examples)
