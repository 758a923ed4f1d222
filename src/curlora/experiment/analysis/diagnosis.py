"""Find problems in what the runs did, such as divergence or a task that was never learned."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from curlora.experiment.analysis.changes import change_of
from curlora.experiment.analysis.comparisons import Comparison
from curlora.experiment.analysis.study import MethodRuns, Study
from curlora.findings.rows import outdated_scores
from curlora.findings.wording import join_words, make_finding, stored_findings
from curlora.stats.intervals import Estimate, by_seed, estimate_proportion, estimate_sum
from curlora.stats.paired import PairedStatistic, Trajectory
from curlora.store.finding_records import Finding
from curlora.store.manifest import TaskInfo
from curlora.store.measurements import CUT_SHORT

NEARLY_ALL = 0.99


def diagnose(study: Study, comparisons: Sequence[Comparison]) -> list[Finding]:
    """Return all of a study's findings: those stored before training, then those about the runs.

    Args:
        study: The runs, finished or not.
        comparisons: The study's paired tests, which show whether each method beat its controls.
    """
    found = [*stored_findings(study.records), *outdated_scores(study.tasks.values())]
    for method in study.methods:
        found += _incomplete_runs(study, method)
    for method in study.main_methods:
        for task in study.tasks.values():
            found += _replies_cut_short(method, task.name)
            commonest = majority_class(task)
            # If nearly all rows have one class, a constant answer is not the method's fault.
            if commonest and commonest[1] < NEARLY_ALL:
                trained_here = study.is_trained_here(method) and task.train is not None
                found += _constant_answers(method, task.name, trained_here)
                found += _near_majority(method, task.name, *commonest, trained_here)
    return [*found, *_no_gain(study, comparisons), *_unpicked_sweeps(study), *_mixed_scales(study)]


def majority_class(task: TaskInfo) -> tuple[str, float] | None:
    """Return the commonest gold class and its share of the rows; None without fixed classes."""
    counts = task.eval.classes
    if not task.classes or not counts:
        return None
    label = max(counts, key=counts.__getitem__)
    return label, counts[label] / task.eval.rows


def _incomplete_runs(study: Study, method: MethodRuns) -> Iterator[Finding]:
    """Yield findings that list a method's diverged, failed and unfinished runs."""

    def name(run: Trajectory) -> str:
        order = f" in order {run.info.order}" if len(study.orders) > 1 else ""
        return f"seed {run.info.seed}{order}"

    for status, code, verb in (
        ("diverged", "diverged", "diverged"),
        ("failed", "runs-missing", "failed"),
        ("unfinished", "runs-missing", "did not finish"),
    ):
        lost = [run for run in method.runs if run.info.status == status]
        if lost:
            problem = next(filter(None, (run.info.problem for run in lost)), "").rstrip(".")
            evidence = (
                f"{method.name}: {len(lost)} of {len(method.runs)} runs {verb} "
                f"({', '.join(map(name, lost))}){f': {problem}' if problem else ''}."
            )
            yield make_finding(code, evidence, method.name, None, study.is_trained_here(method))


def _replies_cut_short(method: MethodRuns, task: str) -> Iterator[Finding]:
    """Yield a finding if any of a method's replies on a task reached `max_new_tokens`.

    The finding names the stage with the most such replies, or the earliest of those that tie.
    """
    counts = []
    for run in method.shown:
        for stage in range(run.last + 1):
            scored = run.rows(task, stage)
            cut = scored.rows.measures.get(CUT_SHORT) if scored else None
            if cut is not None:
                # The stage is negated so that `max` prefers the earliest.
                counts.append((int(cut.sum()), -stage, len(cut), run.stage_name(stage)))
    count, stage, rows, name = max(counts, default=(0, 0, 0, ""))
    if count:
        moment = f"after {name}" if stage else "before training"
        evidence = (
            f"{method.name} on {task}: {count:,} of {rows:,} replies reached `max_new_tokens` "
            f"{moment}."
        )
        yield make_finding("replies-cut-short", evidence, method.name, task)


def _constant_answers(method: MethodRuns, task: str, trained_here: bool) -> Iterator[Finding]:
    """Yield a finding if any of a method's runs gives one answer to nearly all rows of a task."""
    cases = [case for run in method.shown if (case := _first_constant_answer(run, task))]
    if cases:
        runs = f", in {len(cases)} of {len(method.shown)} runs" if len(method.shown) > 1 else ""
        evidence = f"{method.name} on {task}: {cases[0]}{runs}."
        yield make_finding("constant-predictor", evidence, method.name, task, trained_here)


def _first_constant_answer(run: Trajectory, task: str) -> str | None:
    """Describe the first stage at which a run gives one answer to nearly all rows of a task.

    Stages before the task's training are ignored. Return None if there is no such stage.
    """
    for stage in range(run.learned_at.get(task, 1), run.last + 1):
        scored = run.rows(task, stage)
        if scored:
            answers = scored.rows.predictions
            [(label, count)] = Counter(answers).most_common(1)
            if count >= NEARLY_ALL * len(answers):
                after = run.stage_name(stage)
                return f'answers "{label}" on {count:,} of {len(answers):,} rows after {after}'
    return None


def _near_majority(
    method: MethodRuns, task: str, label: str, share: float, trained_here: bool
) -> Iterator[Finding]:
    """Yield a finding if a task's score after training is not detectably above the majority class.

    The baseline is always answering `label`, which is right on `share` of the rows.
    """

    def lead(run: Trajectory) -> PairedStatistic | None:
        rows = run.rows(task, "learned")
        return rows.score - rows.constant_score(label) if rows else None

    def lower_bound(estimate: Estimate) -> float:
        return estimate.value if estimate.low is None else estimate.low

    scores = by_seed(method.shown, lambda run: run.score(task, "learned"))
    if not scores:
        return
    score = estimate_proportion(scores, with_seeds=False)
    paired = estimate_sum([by_seed(method.shown, lead)], with_seeds=False)
    # Pairing is sharper with many rows, and the score interval with few.
    if not (lower_bound(paired) > 0 or lower_bound(score) > share):
        moment = "just after training" if task in method.shown[0].learned_at else "untrained"
        is_below = paired.high is not None and paired.high < 0
        evidence = (
            f"{method.name} on {task}: {score.value:.3f} {moment} is "
            f"{'below' if is_below else 'not detectably above'} the {share:.3f} of always "
            f'answering "{label}".'
        )
        yield make_finding("not-above-majority", evidence, method.name, task, trained_here)


def _no_gain(study: Study, comparisons: Sequence[Comparison]) -> Iterator[Finding]:
    """Yield a finding for each task on which a method does not detectably beat the best control."""
    methods = {method.name: method for method in study.methods}
    gains = defaultdict(list)
    for comparison in comparisons:
        if comparison.question == "learning" and comparison.task:
            gains[comparison.method, comparison.task].append(comparison)
    for (method, task), against_controls in sorted(gains.items(), key=lambda item: item[0][0]):
        least = min(against_controls, key=lambda comparison: comparison.estimate.value)
        change = change_of(least, study)
        if change.verdict != "higher":
            words = {"lower": "worse than", "maybe lower": "perhaps worse than"}
            doubt = f"; {change.doubt}" if change.verdict in ("within", "not detectable") else ""
            evidence = (
                f"{method} on {task}: {words.get(change.verdict, 'no detectable gain over')} "
                f"{least.against} ({change.amount}{doubt})."
            )
            trained_here = study.is_trained_here(methods[method])
            yield make_finding("no-gain-over-frozen", evidence, method, task, trained_here)


def _unpicked_sweeps(study: Study) -> Iterator[Finding]:
    """Yield a finding for each sweep in which no setting was picked on held-out training rows."""
    picked = {pick.family for pick in study.picks}
    for family, methods in study.sweeps.items():
        if family not in picked:
            problem = f"its {len(methods)} settings are compared on evaluation rows alone."
            yield make_finding("selected-on-eval", f"{family}: {problem}")


def _mixed_scales(study: Study) -> Iterator[Finding]:
    """Yield a finding if the means over tasks mix metrics that are on different scales."""
    if len(study.scales) > 1:
        metrics = sorted({task.metric for task in study.tasks.values() if task.train})
        evidence = f"The means over tasks mix {join_words(metrics)}, which are not on one scale."
        yield make_finding("mixed-scales", evidence)
