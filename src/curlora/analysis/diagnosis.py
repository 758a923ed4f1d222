"""Findings that follow from what the runs did."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from curlora.analysis.checks import finding
from curlora.analysis.comparisons import Comparison, amount, listed
from curlora.analysis.intervals import estimate
from curlora.analysis.statistics import PairedStatistic, Trajectory, When
from curlora.analysis.study import MethodRuns, Study, majority
from curlora.store.types import Finding

NEARLY_ALL = 0.99


def diagnose(study: Study, comparisons: Sequence[Comparison]) -> list[Finding]:
    found = [*study.manifest.findings]
    for method in study.methods:
        found += _lost_runs(study, method)
    for method in study.leading:
        for task in study.tasks.values():
            # Where one class is nearly everything, one answer for all is no fault of the method.
            if (commonest := majority(task)) and commonest[1] < NEARLY_ALL:
                found += _constant_answers(method, task.name)
                found += _not_above_majority(method, task.name, *commonest)
    return [*found, *_no_gain(study, comparisons), *_unpicked_sweeps(study), *_mixed_scales(study)]


def _lost_runs(study: Study, method: MethodRuns) -> Iterator[Finding]:
    def name(run: Trajectory) -> str:
        order = f" in order {run.info.order}" if len(study.orders) > 1 else ""
        return f"seed {run.info.seed}{order}"

    for status, code, verb in (
        ("diverged", "diverged", "diverged"),
        ("failed", "runs-missing", "failed"),
        ("unfinished", "runs-missing", "did not finish"),
    ):
        if lost := [run for run in method.runs if run.info.status == status]:
            problem = next(filter(None, (run.info.problem for run in lost)), "").rstrip(".")
            evidence = (
                f"{method.name}: {len(lost)} of {len(method.runs)} runs {verb} "
                f"({', '.join(map(name, lost))}){f': {problem}' if problem else ''}."
            )
            yield finding(code, evidence, method.name)


def _constant_answers(method: MethodRuns, task: str) -> Iterator[Finding]:
    cases = [case for run in method.shown if (case := _first_constant_answer(run, task))]
    if cases:
        runs = f", in {len(cases)} of {len(method.shown)} runs" if len(method.shown) > 1 else ""
        evidence = f"{method.name} on {task}: {cases[0]}{runs}."
        yield finding("constant-predictor", evidence, method.name, task)


def _first_constant_answer(run: Trajectory, task: str) -> str | None:
    for stage in range(run.learned_at.get(task, 1), run.last + 1):
        if scored := run.rows(task, stage):
            answers = scored.rows.predictions
            [(label, count)] = Counter(answers).most_common(1)
            if count >= NEARLY_ALL * len(answers):
                return (
                    f'answers "{label}" on {count:,} of {len(answers):,} rows after '
                    f"{run.stage_name(stage)}"
                )
    return None


def _not_above_majority(
    method: MethodRuns, task: str, label: str, share: float
) -> Iterator[Finding]:
    def lead(run: Trajectory) -> PairedStatistic | None:
        when: When = "learned" if task in run.learned_at else 0
        rows = run.rows(task, when)
        return rows.score - rows.always_answering(label) if rows else None

    found = estimate(method.shown, lead)
    if found and (found.value if found.low is None else found.low) <= 0:
        moment = "just after training" if task in method.shown[0].learned_at else "untrained"
        evidence = (
            f"{method.name} on {task}: {share + found.value:.3f} {moment} is not detectably "
            f'above the {share:.3f} of always answering "{label}".'
        )
        yield finding("not-above-majority", evidence, method.name, task)


def _no_gain(study: Study, comparisons: Sequence[Comparison]) -> Iterator[Finding]:
    gains = defaultdict(list)
    for comparison in comparisons:
        if comparison.question == "learning" and comparison.task:
            gains[comparison.method, comparison.task].append(comparison)
    for (method, task), against_controls in sorted(gains.items(), key=lambda item: item[0][0]):
        least = min(against_controls, key=lambda comparison: comparison.estimate.value)
        if least.verdict != "higher":
            evidence = (
                f"{method} on {task}: no detectable gain over {least.against} "
                f"({amount(least, study.is_share(task))})."
            )
            yield finding("no-gain-over-frozen", evidence, method, task)


def _unpicked_sweeps(study: Study) -> Iterator[Finding]:
    picked = {pick.family for pick in study.picks}
    for family, methods in study.sweeps.items():
        if family not in picked:
            evidence = (
                f"{family}: its {len(methods)} settings are compared on evaluation rows alone."
            )
            yield finding("selected-on-eval", evidence)


def _mixed_scales(study: Study) -> Iterator[Finding]:
    if len(study.scales) > 1:
        metrics = sorted({task.metric for task in study.tasks.values() if task.train})
        evidence = f"The means over tasks mix {listed(metrics)}, which are not on one scale."
        yield finding("mixed-scales", evidence)
