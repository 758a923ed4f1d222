"""Compare fine-tunes with their base model, and give each a status."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from curlora.diff.answers import collapsed_rows
from curlora.diff.checks.built_in import MIN_BASE_SCORE
from curlora.diff.diagnosis import compare_merged_copies, diagnose
from curlora.diff.measurement import Measurement
from curlora.diff.reasons import find_reasons, not_measured
from curlora.diff.results import (
    CheckResult,
    ClassResult,
    Diff,
    DiffFinding,
    DriftResult,
    ModelDiff,
)
from curlora.stats import sequential
from curlora.stats.intervals import estimate_per_token, estimate_proportion
from curlora.stats.paired import PROPORTIONS, ScoredRows, count_changed_rows
from curlora.stats.paired_test import SMALL, PairedTest, judge
from curlora.store.diff_records import DiffInfo, DriftInfo
from curlora.store.manifest import TaskInfo

_Pair = tuple[TaskInfo, ScoredRows, ScoredRows]
"""A task, with the base model's scored rows and the fine-tune's."""


def compare(base: Measurement, tuned: Mapping[str, Measurement]) -> Diff:
    """Work out what each fine-tune changed, with paired tests, findings and a status.

    Args:
        base: The base model's measurement.
        tuned: Each fine-tune's measurement on the same suite, by its name, in training order.
    """
    diff = Diff(base=base.info.base, models=[])
    for name, tuned_model in tuned.items():
        pairs = _paired_tasks(base, tuned_model)
        sources = [source for source in base.info.sources if _has_drift(tuned_model, source)]
        model = ModelDiff(
            name=name,
            drift=[_drift_result(source, base, tuned_model) for source in sources],
            checks=_check_results(base, pairs),
            classes=_class_results(pairs) if base.info.of_classifiers else [],
            deployment=base.info.deployments.get(name),
        )
        findings = diagnose(base, tuned_model, model)
        stored = [f for each in (base, tuned_model) for f in each.findings if f.method == name]
        model.reasons = find_reasons(base, tuned_model, model, [*stored, *findings])
        model.status = model.reasons[0].status if model.reasons else "intact"
        if model.status != "broken" and not tuned_model.is_complete:
            model.status = "unmeasured"
        diff.models.append(model)
        diff.findings += map(DiffFinding.of, findings)
    for measurement in (base, *tuned.values()):
        diff.findings += map(DiffFinding.of, measurement.findings)
    compare_merged_copies(diff, base.info, tuned)
    diff.not_measured = not_measured(base)
    diff.recommended = _recommended(diff, base.info, tuned)
    return diff


def _has_drift(tuned: Measurement, source: DriftInfo) -> bool:
    """Return whether any token was measured. A server that writes nothing has none."""
    return source.name in tuned.drift and bool(tuned.drift[source.name].tokens.any())


def _drift_result(source: DriftInfo, base: Measurement, tuned: Measurement) -> DriftResult:
    """Summarise a fine-tune's per-row drift on one source as means with 95% intervals."""
    drift = tuned.drift[source.name]
    topics = np.array(source.topics)
    by_topic = {
        topic: estimate_per_token(drift.kl[topics == topic], drift.tokens[topics == topic])
        for topic in set(source.topics) - {""}
        if drift.tokens[topics == topic].any()
    }
    collapsed = collapsed_rows(base.info, base.drift.get(source.name), drift)
    return DriftResult(
        source=source.name,
        tokens=int(drift.tokens.sum()),
        kl=estimate_per_token(drift.kl, drift.tokens),
        first_token_kl=estimate_per_token(drift.first_kl, np.minimum(drift.tokens, 1)),
        same_top_token=estimate_per_token(drift.same_top, drift.tokens, most=1.0),
        by_topic=dict(sorted(by_topic.items(), key=lambda item: (-item[1].value, item[0]))),
        collapsed=None if collapsed is None else len(collapsed) / len(drift.tokens),
    )


def _paired_tasks(base: Measurement, tuned: Measurement) -> list[_Pair]:
    """List the checks, benchmarks and tasks, each with the rows that both models were asked."""
    pairs = []
    for task in base.tasks:
        if task.name in base.predictions and task.name in tuned.predictions:
            rows = tuned.predictions[task.name]
            base_rows = base.predictions[task.name].first(len(rows.scores))
            before = ScoredRows(task.name, task.eval.digest, base_rows)
            after = ScoredRows(task.name, task.eval.digest, rows)
            pairs.append((task, before, after))
    return pairs


def _check_results(base: Measurement, pairs: list[_Pair]) -> list[CheckResult]:
    """Test the change on each check, benchmark and task, with Holm's correction."""
    info = base.info
    tests = {}
    families: dict[tuple[bool, bool], list[PairedTest]] = {}
    for task, before, after in pairs:
        small = SMALL
        if task.metric not in PROPORTIONS:
            small *= abs(before.score.value) or 1
        tests[task.name] = PairedTest.of([{0: after.score - before.score}], small)
        if task.name in info.looks:
            lost, gained = count_changed_rows(before.rows.scores, after.rows.scores)
            asked, looks = len(after.rows.scores), info.looks[task.name]
            tests[task.name].estimate.p_value = sequential.p_value(lost, gained, asked, looks)
        # A check that the base cannot do must not make a fall in another harder to confirm.
        family = (info.kinds[task.name] == "task", _base_can(base, task))
        families.setdefault(family, []).append(tests[task.name])
    for members in families.values():
        judge(members)
    return [
        CheckResult(
            name=task.name,
            kind=info.kinds[task.name],
            metric=task.metric,
            base_can=_base_can(base, task),
            **_paired_fields(before, after, tests[task.name], task.metric in PROPORTIONS),
        )
        for task, before, after in pairs
    ]


def _class_results(pairs: list[_Pair]) -> list[ClassResult]:
    """Test the change in each class's recall, and return the worst first."""
    classes = [
        (task.name, name, rows, after.by_class[name], name in (before.rows.classes or ()))
        for task, before, after in pairs
        for name, rows in before.by_class.items()
    ]
    tests = [PairedTest.of([{0: new.score - old.score}], SMALL) for _, _, old, new, _ in classes]
    judge(tests)
    results = []
    for (task, name, old, new, base_knows), test in zip(classes, tests, strict=True):
        lost = np.flatnonzero(new.rows.scores < old.rows.scores)
        went_to = Counter(new.rows.predictions[row] for row in lost)
        results.append(
            ClassResult(
                name=name,
                kind="task",
                metric="accuracy",
                task=task,
                went_to=dict(went_to.most_common()),
                base_can=base_knows,
                **_paired_fields(old, new, test, is_proportion=True),
            )
        )
    return sorted(results, key=lambda each: (round(each.change.value, 9), -each.lost))


def _paired_fields(
    before: ScoredRows, after: ScoredRows, test: PairedTest, is_proportion: bool
) -> dict[str, Any]:
    """Return the fields of a `CheckResult` that compare two models' rows."""
    lost, gained = count_changed_rows(before.rows.scores, after.rows.scores)
    return {
        "rows": len(after.rows.scores),
        "base": before.score.value,
        "tuned": after.score.value,
        "lost": lost,
        "gained": gained,
        "change": test.estimate.clip(-1.0, 1.0) if is_proportion else test.estimate,
        **test.model_dump(include={"verdict", "p_adjusted", "within", "rows_needed"}),
    }


def _base_can(base: Measurement, task: TaskInfo) -> bool:
    """Return whether the base model scores high enough on a task for a fall to be visible."""
    kind = base.info.kinds[task.name]
    score = ScoredRows(task.name, task.eval.digest, base.predictions[task.name]).score
    if kind == "check":
        return score.value >= MIN_BASE_SCORE
    if kind == "task" or task.metric not in PROPORTIONS:
        return True
    return (estimate_proportion({0: score}).low or 0) > base.info.chance.get(task.name, 0)


def _recommended(diff: Diff, info: DiffInfo, tuned: Mapping[str, Measurement]) -> str | None:
    """Return the name of the checkpoint to use, or None. `RULE` says how a diff chooses it."""
    if info.max_drift is not None:  # `watch` names the last saved checkpoint within its limit
        for model in reversed(diff.models):
            is_within = model.drift and model.drift[0].kl.value <= info.max_drift
            if is_within and tuned[model.name].location:
                return model.name
        return None
    if info.deployments:
        sizes = {
            m.name: m.deployment.size for m in diff.models if m.deployment and m.status == "intact"
        }
        files = {name: size for name, size in sizes.items() if size}
        return min(files, key=files.__getitem__) if files and len(diff.models) > 1 else None
    unchanged = {f.model for f in diff.findings if f.code == "adapter-changes-nothing"}
    unchanged |= {name for name, measured in tuned.items() if measured.location == info.base}
    sound = [m for m in diff.models if m.status not in ("broken", "unmeasured")]
    sound = [m for m in sound if m.name not in unchanged]
    if any(model.tasks for model in diff.models):
        sound = [m for m in sound if m.gain > 0 and any(t.verdict == "higher" for t in m.tasks)]
    elif len(diff.models) == 1:
        return None  # there is no choice to make, and no gain to show
    if not sound:
        return None
    return max(reversed(sound), key=lambda model: model.gain).name
