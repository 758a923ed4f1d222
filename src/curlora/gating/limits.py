"""Check a method's results against a release's limits, for `curlora gate`.

The point estimate decides, not its interval. A check on anything that is missing fails.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from curlora.errors import InputError, suggest
from curlora.gating.stage_runs import StageRuns
from curlora.gating.verdict import LimitCheck
from curlora.stats.intervals import (
    Estimate,
    by_seed,
    estimate_difference,
    estimate_per_token,
    estimate_proportion,
    estimate_sum,
)
from curlora.stats.paired import (
    PROPORTIONS,
    Measure,
    PairedStatistic,
    Runs,
    ScoredRows,
    Trajectory,
    was_overanswered,
)
from curlora.store.manifest import TaskInfo
from curlora.store.run_records import PlannedStage

_ROUNDING = 1e-9  # In floating point, 0.85 - 0.83 is slightly above 0.02.
_NOT_MEASURED = "it was not measured for every run at that stage"
_BETWEEN_TASKS = "Between tasks, that takes a run with `perplexity.after_each_task: true`"
_SCORED_ONCE = "no task was scored twice. A task with a head has no score before it is trained"
_NO_DRIFT = "it was not measured. `curlora diff` does that, with the `core` suite or --text"
_NO_CLASSES = "no task with classes was scored twice"

_RowStatistic = Callable[[ScoredRows], PairedStatistic | None]
_StageByRun = dict[Trajectory, int]


@dataclass(frozen=True)
class Limits:
    """The thresholds that a candidate must meet. A limit that is None is not checked.

    Args:
        drop: The most that any one task's score may fall from the baseline.
        class_drop: The most that any one class's recall may fall from the baseline.
        ratio: The largest ratio of any text's perplexity to the baseline's.
        scores: The lowest score allowed, by task.
        drift: The most drift from the base model, on any source.
    """

    drop: float | None
    class_drop: float | None
    ratio: float | None
    scores: Mapping[str, float]
    drift: float | None = None


@dataclass(frozen=True)
class Gate:
    """A candidate and the baseline that its drops and perplexity ratios are measured from.

    Args:
        candidate: The runs that are judged.
        baseline: The runs to compare with. If None, each task is compared with its score just
            after it was learned (or else its first score), and perplexity with stage 0.
    """

    candidate: StageRuns
    baseline: StageRuns | None = None

    def judge(self, limits: Limits) -> list[LimitCheck]:
        """Return the checks of the mean over runs against `limits`, whether passed or failed.

        A failed check comes first for each run that is not done, and for a folder that holds only a
        shard of the runs.
        """
        return [*self._missing_runs(), *self._check_limits(limits)]

    def failing_alone(self, limits: Limits) -> dict[str, list[LimitCheck]]:
        """Check each finished run separately, and return its failed checks by the run's title.

        Checks that fail only because something was not measured are left out. The result is empty
        if there is just one run.
        """
        failures: dict[str, list[LimitCheck]] = {}
        if len(self.candidate.runs) == 1:
            return failures
        for run in self.candidate.runs:
            if run.info.status != "done":
                continue
            checks = self._for_run(run)._check_limits(limits)
            failed = [check for check in checks if check.estimate and not check.passed]
            if failed:
                failures[run.info.title] = failed
        return failures

    def _check_limits(self, limits: Limits) -> list[LimitCheck]:
        """Return the checks for every limit that is set. A limit with nothing to check fails."""
        checks = []
        if limits.drop is not None:
            checks += self._check_drops(limits.drop) or [_unmeasured("drop", _SCORED_ONCE)]
        if limits.class_drop is not None:
            checks += self._check_class_drops(limits.class_drop) or [
                _unmeasured("classes", _NO_CLASSES)
            ]
        if limits.ratio is not None:
            unmeasured = _unmeasured("perplexity", "it was not measured")
            checks += self._check_perplexity_ratios(limits.ratio) or [unmeasured]
        if limits.drift is not None:
            checks += [*self._check_drift(limits.drift)] or [_unmeasured("drift", _NO_DRIFT)]
        return checks + [
            self._check_min_score(task, least) for task, least in limits.scores.items()
        ]

    def _for_run(self, run: Trajectory) -> "Gate":
        """Return a gate whose candidate is just `run`.

        If the baseline has a run with the same seed and task order, it is narrowed to that run.
        """
        baseline = self.baseline
        if baseline:
            key = (run.info.seed, run.info.order)
            same = [other for other in baseline.runs if (other.info.seed, other.info.order) == key]
            if same:
                baseline = replace(baseline, runs=same)
        return Gate(replace(self.candidate, runs=[run]), baseline)

    def _missing_runs(self) -> Iterator[LimitCheck]:
        """Yield a failed check for each candidate or baseline run that is not done.

        A folder that holds only a shard of the runs also fails, unless the user chose one seed.
        """
        for side in filter(None, (self.candidate, self.baseline)):
            if side.manifest.shard and not side.is_one_seed:
                problem = "holds only a share of the runs. Judge one of them with --seed"
                yield _unmeasured(f"shard {side.manifest.shard}", problem)
        runs = list(self.candidate.runs)
        if self.baseline:
            runs += self.baseline.runs
        for run in dict.fromkeys(runs):
            if run.info.status != "done":
                reason = f": {run.info.problem}" if run.info.problem else ""
                yield _unmeasured(run.info.title, f"the run is {run.info.status}{reason}")

    def _check_drops(self, most: float) -> list[LimitCheck]:
        """Return a check for each task that its score fell by at most `most` from the baseline.

        Tasks are checked separately, because a mean would hide one that collapsed.
        """
        checks = []
        for task, drop in self._tasks_with_baseline():
            found = drop(lambda rows: rows.score)
            if found and task.metric in PROPORTIONS:
                found = found.clip(-1.0, 1.0)
            checks.append(
                _check_at_most(f"{task.name}: drop in {task.metric}", found, most, task.name)
            )
        return checks

    def _check_class_drops(self, most: float) -> list[LimitCheck]:
        """Check that no class's recall fell by more than `most` from the baseline.

        For each task, return the failed checks or, if all pass, the check of its worst class.
        Without an explicit baseline, a class whose recall fell only because it was predicted too
        often before training (see `was_overanswered`) is skipped.
        """
        now = self.candidate
        checks = []
        for task, drop in self._tasks_with_baseline():
            if not task.classes:
                continue
            by_class = []
            for name in task.eval.classes:
                learned = (was_overanswered(r, task.name, name, now.stage_of(r)) for r in now.runs)
                found = drop(partial(_recall, name))
                if not self.baseline and found and found.value > 0 and all(learned):
                    continue
                if found:
                    found = found.clip(-1.0, 1.0)
                subject = f"{task.name}, class {name}: drop in recall"
                by_class.append(_check_at_most(subject, found, most, task.name))
            by_class.sort(key=lambda check: -check.estimate.value if check.estimate else -math.inf)
            failed = [check for check in by_class if not check.passed]
            checks += failed or by_class[:1]
        return checks

    def _tasks_with_baseline(
        self,
    ) -> Iterator[tuple[TaskInfo, Callable[[_RowStatistic], Estimate | None]]]:
        """Yield each task that is scored at the baseline, with a function that estimates its drop.

        The function takes a statistic of scored rows, and returns its value at the baseline minus
        its value for the candidate. Raise `InputError` if the two score a task by different
        metrics.
        """
        now, base = self.candidate, self.baseline
        metrics = {task.name: task.metric for task in now.manifest.tasks}
        for task in (base or now).manifest.tasks:
            name = task.name
            if metrics.get(name, task.metric) != task.metric:
                raise InputError(
                    f"--against: {name} is scored by {task.metric} there, and by "
                    f"{metrics[name]} here. Score both in the same way."
                )
            after = {run: now.stage_of(run) for run in now.runs}
            if base:
                before = {run: base.stage_of(run) for run in base.runs}
            else:  # a head has no score before its task is trained
                first = {run: run.earlier_stage(name, stage) for run, stage in after.items()}
                before = {
                    run: n for run, n in first.items() if name in _planned_stages(run)[n].scores
                }
                after = {run: after[run] for run in before}
            if any(name in _planned_stages(run)[stage].scores for run, stage in before.items()):
                yield task, partial(_estimate_drop, name, before, after)

    def _check_perplexity_ratios(self, most: float) -> list[LimitCheck]:
        """Return a check for each text that perplexity is at most `most` times the baseline's."""
        now = self.candidate
        before = self.baseline or StageRuns(now.folder, now.manifest, now.runs, 0)
        checks = []
        for text in dict.fromkeys(t.name for side in (now, before) for t in side.manifest.texts):
            found = _difference(
                now.runs, now.log_perplexity(text), before.runs, before.log_perplexity(text)
            )
            subject = f"{text}: perplexity ratio"
            if found is None and any(side.is_between_tasks() for side in (now, before)):
                checks.append(_unmeasured(subject, f"{_NOT_MEASURED}. {_BETWEEN_TASKS}"))
            else:
                checks.append(_check_at_most(subject, found.exp() if found else None, most))
        return checks

    def _check_drift(self, most: float) -> Iterator[LimitCheck]:
        """Yield a check for each prompt set or text that the drift on it is at most `most`.

        Drift is the KL divergence per token from the base model, in the candidate's first run.
        """
        run = self.candidate.runs[0]
        stage = self.candidate.stage_of(run)
        for name in _planned_stages(run)[stage].drift:
            drift = run.evaluations[stage].drift.get(name)
            yield _check_at_most(
                f"{name}: drift",
                estimate_per_token(drift.kl, drift.tokens) if drift else None,
                most,
            )

    def _check_min_score(self, name: str, least: float) -> LimitCheck:
        """Return the check that the candidate's score on the task `name` is at least `least`.

        Raise `InputError` if there is no such task.
        """
        now = self.candidate
        tasks = {task.name: task for task in now.manifest.tasks}
        if name not in tasks:
            raise InputError(f'--min-score: there is no task "{name}". {suggest(name, tasks)}')
        subject = f"{name}: {tasks[name].metric}"
        measure = now.score(name)
        if not all(map(measure, now.runs)):
            return _unmeasured(subject, _NOT_MEASURED)
        scores = by_seed(now.runs, measure)
        is_share = tasks[name].metric in PROPORTIONS
        found = estimate_proportion(scores) if is_share else estimate_sum([scores])
        margin = found.value - least + _ROUNDING
        return LimitCheck(
            subject, f"at least {least:g}", margin >= 0, found, task=name, margin=margin
        )


def _recall(label: str, rows: ScoredRows) -> PairedStatistic | None:
    """Return the recall of the class `label`, or None if no row has that gold class."""
    return rows.by_class[label].score if label in rows.by_class else None


def _estimate_drop(
    task: str, before: _StageByRun, after: _StageByRun, statistic: _RowStatistic
) -> Estimate | None:
    """Estimate how far a statistic of a task's rows fell, or return None if a run lacks the rows.

    `before` and `after` give the stage to read in each baseline run and in each candidate run.
    """

    def at(stages: _StageByRun) -> Measure:
        def measure(run: Trajectory) -> PairedStatistic | None:
            rows = run.rows(task, stages[run])
            return statistic(rows) if rows else None

        return measure

    return _difference(list(before), at(before), list(after), at(after))


def _planned_stages(run: Trajectory) -> list[PlannedStage]:
    """Return the plan of each of a run's stages, indexed by stage number from stage 0."""
    return [run.info.initial, *run.info.stages]


def _difference(
    runs: Runs, measure: Measure, others: Runs, other_measure: Measure
) -> Estimate | None:
    """Estimate the paired difference of `measure` on `runs` minus `other_measure` on `others`.

    Return None unless every run has its statistic.
    """
    if not (all(map(measure, runs)) and all(map(other_measure, others))):
        return None
    return estimate_difference(by_seed(runs, measure), by_seed(others, other_measure))


def _check_at_most(
    subject: str, found: Estimate | None, most: float, task: str | None = None
) -> LimitCheck:
    """Return the check that an estimate is at most `most`. It fails if the estimate is None."""
    if found is None:
        return _unmeasured(subject, _NOT_MEASURED)
    margin = most - found.value + _ROUNDING
    return LimitCheck(subject, f"at most {most:g}", margin >= 0, found, task=task, margin=margin)


def _unmeasured(subject: str, problem: str) -> LimitCheck:
    """Return a failed check that has no estimate, with `problem` as the reason."""
    return LimitCheck(subject, "", passed=False, problem=problem)
