"""Judge one model of a diff for `curlora gate`."""

from copy import deepcopy
from dataclasses import replace

from curlora.diff.report import DiffReport
from curlora.diff.results import FAR_DRIFT, Reason, drift_limits
from curlora.gating.evidence import Evidence
from curlora.gating.limits import Gate, Limits
from curlora.gating.verdict import Verdict
from curlora.stats.paired import Trajectory


def judge_diff(gate: Gate, limits: Limits) -> Verdict:
    """Check a fine-tune against the limits. Under any, damage and an inconclusive diff fail.

    Args:
        gate: The fine-tune, as a stage of a diff's folder, and its baseline.
        limits: The user's limits.
    """
    run = gate.candidate.runs[0]
    stage = gate.candidate.stage_of(run)
    name = run.stage_name(stage)
    plan = [run.info.initial, *run.info.stages][stage]
    info = gate.candidate.manifest.diff
    deployment = info.deployments.get(name) if info else None
    if limits.drift is None and plan.drift:
        # Beyond it, `diff` calls a model broken.
        limits = replace(limits, drift=drift_limits(deployment).far)
    checks = _on_common_rows(gate).judge(limits)
    evidence = Evidence(checks)
    findings = []
    if stage > 0:
        report = DiffReport(gate.candidate.folder)
        model = report.diff.models[stage - 1]
        if report.info.rules < 2:  # its findings have no status, and are judged by their codes
            findings = report.findings()
        else:
            for finding in report.diff.findings:
                if finding.model == name and finding.status in (None, "moved"):
                    evidence.notes.append(f"[{finding.code}] {finding.message}")
        codes = {finding.code for finding in report.diff.findings}
        for reason in model.reasons:
            if _fails(reason, limits):
                subject = reason.cause if reason.cause in codes else f"{name} is {reason.status}"
                evidence.fail(subject, reason.detail)
        if deployment and not deployment.is_file:
            evidence.notes.append(f"{name} is judged as it was when `diff` asked it.")
        is_far = any(each.kl.value > FAR_DRIFT for each in model.drift)
        if is_far and report.info.rules >= 2:
            evidence.notes.append(
                f"Since its drift is above {FAR_DRIFT}, `diff` did not look for junk when it "
                "samples, or for damage on one kind of request."
            )
        if model.status != "broken":
            for check in model.checks:
                if check.base_can and (check.change.high or 0) < 0 and not check.has_fallen:
                    evidence.notes.append(
                        f"{check.name} may have fallen, from {check.base:.2f} to {check.tuned:.2f}."
                    )
        if model.drift and not model.checks:
            evidence.notes.append(f"Only drift was measured on {name}. `curlora diff` checks more.")
    evidence.weigh(gate, findings, name)
    return Verdict(name, checks + evidence.failures, notes=evidence.notes)


def _fails(reason: Reason, limits: Limits) -> bool:
    """Return whether a reason of the verdict fails the gate. Drift within the limit does not."""
    if reason.status == "moved" or reason.cause == "drift":  # the limit has a check of its own
        return False
    return reason.drift is None or reason.drift > (limits.drift or 0)


def _on_common_rows(gate: Gate) -> Gate:
    """Return the gate with each check cut to the rows that its candidate and baseline both have.

    A built-in check stops as soon as it is decided, so one model may have more rows than another.
    """
    sides = [gate.candidate, *filter(None, [gate.baseline])]
    manifest = gate.candidate.manifest
    counts: dict[str, int] = {}
    for side in sides:
        run = side.runs[0]
        for name, rows in run.evaluations[side.stage_of(run)].predictions.items():
            if manifest.diff and name in manifest.diff.looks:
                counts[name] = min(len(rows.scores), counts.get(name, len(rows.scores)))
    if not counts:
        return gate
    cut_sides = []
    for side in sides:
        records = [deepcopy(run.record) for run in side.runs]
        for record in records:
            for each in (record.initial, *record.stages):
                for name in counts.keys() & each.predictions.keys():
                    each.predictions[name] = each.predictions[name].first(counts[name])
        cut_sides.append(replace(side, runs=[Trajectory(side.manifest, r) for r in records]))
    return Gate(*cut_sides)
