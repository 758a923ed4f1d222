"""The last causes to look for: the fine-tune is missing or scaled, or the weights are rounded."""

import math

from curlora.data.facts import figures
from curlora.diff.answers import most_changed, paired_answers, scored_answers
from curlora.diff.deployed.findings import Findings
from curlora.diff.measurement import Measurement
from curlora.diff.results import FAR_DRIFT, drift_limits
from curlora.diff.suite import PROMPTS
from curlora.findings.wording import format_count
from curlora.stats.intervals import estimate_sum
from curlora.stats.paired import per_token
from curlora.targets.reference_model import ReferenceModel
from curlora.targets.top_tokens import TopTokens

# The whole interval of the strength must lie outside one of these ranges, to be a finding.
_SOUND = (0.8, 1.1)
_SOUND_IF_QUANTISED = (0.55, 1.25)  # Q2_K alone brought a small model's down to 0.7
_ABSENT = 0.2
_EXPLAINS = 0.5  # the share of the difference from the reference that the strength must account for
_NO_EFFECT = 1e-4  # the mean square of the adapter's change to the logits; rounding gives less


def compare_strength(findings: Findings, top: TopTokens, reference: ReferenceModel) -> None:
    """Measure how much of the reference's adapter a deployed model shows, and report too little.

    Args:
        findings: Collects the strength, and any finding.
        top: The deployed model's likeliest tokens, on general prompts and on the task's.
        reference: The model that it should equal, which must be an adapter.
    """
    with reference.source().open() as target:
        tuned = top.scored_by(target)
    with reference.untuned().open() as target:
        untuned = top.scored_by(target)
    own, shared, expected = top.changes(tuned, untuned)
    deployment = findings.deployment
    if expected.sum() < _NO_EFFECT * sum(top.last):
        deployment.not_seen.append("whether it has the fine-tune (which changes no answer here)")
        return
    strength = estimate_sum([{0: per_token("strength", "", shared, expected)}])

    # Damage of any kind lowers the slope too, but then leaves most of the difference unexplained.
    difference = (own - 2 * shared + expected).sum()
    is_explained = (1 - strength.value) ** 2 * expected.sum() >= _EXPLAINS * difference
    drift = top.drift_from(tuned)
    if not is_explained and drift.kl.sum() > FAR_DRIFT * drift.tokens.sum():
        return
    deployment.strength = strength.value
    if is_explained:
        least, most = _SOUND
    elif deployment.is_quantised or deployment.precision is None:
        least, most = _SOUND_IF_QUANTISED
    else:
        least, most = -math.inf, _SOUND[1]  # other damage has only been seen to lower it

    low, high = strength.interval or (-math.inf, math.inf)
    share = f"it shows {strength.value:z.0%} of the adapter's effect ({low:z.0%} to {high:z.0%})"
    if high < least and strength.value < _ABSENT:
        evidence = f"it answers as the model under the adapter does: {share}."
        findings.add("same-as-base", "broken", evidence, "absent")
    elif high < least:
        findings.add("same-as-base", "broken", f"its fine-tune is too weak: {share}.", "scale")
    elif low > most:
        findings.add("too-strong", "broken", f"its fine-tune is too strong: {share}.", "scale")


def blame_weights(findings: Findings, base: Measurement, found: Measurement) -> None:
    """Name quantisation, or other weights, as the cause of a drift that nothing else explains."""
    deployment = findings.deployment
    drift = found.drift.get(PROMPTS)
    if not drift or drift.kl.sum() <= drift_limits(deployment).slight * drift.tokens.sum():
        return
    answers = paired_answers(base.info.sources[0], base, found)
    changed = sum(each.base != each.tuned for each in answers)
    counted = f"{changed} of {len(answers)} answers have changed"
    examples = [each for each, _ in most_changed(base, found)]
    if deployment.is_quantised:
        evidence = f"{counted}, and the likely cause is its precision ({deployment.precision})."
        findings.add("quantisation-loss", None, evidence, "quantised", examples)
    else:
        evidence = f"{counted}, and neither its prompt nor its stopping explains that."
        findings.add("weights-differ", None, evidence, "weights", examples)


def compare_figures(findings: Findings, base: Measurement, found: Measurement) -> None:
    """Report a task's answers that have a wrong figure, where the reference gives the right one.

    A drift that is well within the limits can still change a price, and too few rows for a test.
    """
    for name in found.predictions:
        if base.info.kinds[name] != "task":
            continue
        changed = []
        for row in scored_answers(name, base, found):
            right = figures(row.right or "")
            before, after = figures(row.base), figures(row.tuned)
            if (right & before) - after and after - before - right:  # a right one became another
                changed.append(row)
        if changed:
            evidence = (
                f"on {name}, it gives a wrong figure in {format_count(len(changed), 'answer')} "
                "that the reference gets right."
            )
            fault = "quantised" if findings.deployment.is_quantised else "weights"
            findings.add("figures-changed", "moved", evidence, fault, changed)
