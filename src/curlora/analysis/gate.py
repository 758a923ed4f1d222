"""Check a method's results against a release's limits, for `curlora gate`.

The point estimate decides, not its interval. A check on anything that is missing fails.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from curlora.analysis.intervals import Estimate, by_seed, estimate, estimate_difference
from curlora.analysis.metrics import Measure
from curlora.analysis.paired import Runs, Trajectory
from curlora.analysis.study import PROPORTIONS
from curlora.errors import InputError, suggest
from curlora.store.folder import stage_number
from curlora.store.types import Manifest, PlannedStage

_ROUNDING = 1e-9  # In floating point, 0.85 - 0.83 is slightly above 0.02.
_NOT_MEASURED = "it was not measured for every run at that stage"
_BETWEEN_TASKS = "Between tasks, that takes a run with `perplexity.after_each_task: true`"
_SCORED_ONCE = "no task was scored twice. A task with a head has no score before it is trained"


@dataclass(frozen=True)
class Check:
    """One limit, and whether it was kept.

    Args:
        subject: What was checked, such as "sst2: drop in accuracy".
        limit: The limit in words, such as "at most 0.02"; empty if there is no estimate.
        passed: Whether the estimate's value keeps the limit.
        estimate: What was measured, with its 95% interval.
        problem: Why there is no estimate. Such a check fails.
    """

    subject: str
    limit: str
    passed: bool
    estimate: Estimate | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Verdict:
    """The gate's result. `passed` is true if every check passed.

    Args:
        method: The method that was judged.
        checks: One for each task or text under each limit, and one for each run that is not done.
    """

    method: str
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


@dataclass(frozen=True)
class StageRuns:
    """One method's runs at one stage: the candidate or the baseline.

    Args:
        manifest: The manifest of the runs' folder.
        runs: The runs, over all the seeds and task orders that are judged.
        stage: A stage's number, or the task that it trained; None for the last stage.
        is_one_seed: Whether the user chose one seed, in which case a shard is enough.
    """

    manifest: Manifest
    runs: Runs
    stage: str | int | None = None
    is_one_seed: bool = False

    def stage_of(self, run: Trajectory) -> int:
        return stage_number(run.info, self.stage)

    def is_between_tasks(self) -> bool:
        return any(0 < self.stage_of(run) < len(run.info.stages) for run in self.runs)

    def score(self, task: str) -> Measure:
        return lambda run: run.score(task, self.stage_of(run))

    def log_perplexity(self, text: str) -> Measure:
        return lambda run: run.log_perplexity(text, self.stage_of(run))

    def scored_tasks(self) -> set[str]:
        return {task for run in self.runs for task in _plans(run)[self.stage_of(run)].scores}


@dataclass(frozen=True)
class Gate:
    """A candidate and the baseline that its drops and perplexity ratios are measured from.

    Args:
        candidate: The runs that are judged.
        baseline: By default each task just after it was learned, and otherwise the untrained model.
    """

    candidate: StageRuns
    baseline: StageRuns | None = None

    def judge(
        self, max_drop: float | None, max_ratio: float | None, min_scores: Mapping[str, float]
    ) -> Verdict:
        """Check the candidate against each limit that is given.

        Args:
            max_drop: The most that any one task's score may fall from the baseline.
            max_ratio: The largest ratio of any text's perplexity to the baseline's.
            min_scores: The lowest score allowed, by task.
        Returns:
            The verdict, with every check that was made.
        """
        checks = list(self._missing_runs())
        if max_drop is not None:
            checks += self._drops(max_drop) or [_unmeasured("drop", _SCORED_ONCE)]
        if max_ratio is not None:
            checks += self._ratios(max_ratio) or [_unmeasured("perplexity", "it was not measured")]
        checks += [self._score(task, least) for task, least in min_scores.items()]
        return Verdict(self.candidate.runs[0].info.method, checks)

    def _missing_runs(self) -> Iterator[Check]:
        for side in filter(None, (self.candidate, self.baseline)):
            if side.manifest.shard and not side.is_one_seed:
                problem = "holds only a share of the runs. Judge one of them with --seed"
                yield _unmeasured(f"shard {side.manifest.shard}", problem)
        runs = [*self.candidate.runs, *(self.baseline.runs if self.baseline else ())]
        for run in dict.fromkeys(runs):
            if run.info.status != "done":
                reason = f": {run.info.problem}" if run.info.problem else ""
                yield _unmeasured(run.info.title, f"the run is {run.info.status}{reason}")

    def _drops(self, most: float) -> list[Check]:
        """Check each task separately, because a mean would hide one that collapsed."""
        now, checks = self.candidate, []
        metrics = {task.name: task.metric for task in now.manifest.tasks}
        for task in (self.baseline or now).manifest.tasks:
            if metrics.get(task.name, task.metric) != task.metric:
                raise InputError(
                    f"--against: {task.name} is scored by {task.metric} there, and by "
                    f"{metrics[task.name]} here. Score both in the same way."
                )
            if self.baseline and task.name in self.baseline.scored_tasks():
                before, runs = (self.baseline.runs, self.baseline.score(task.name)), now.runs
            elif not self.baseline and (runs := self._scored_before(task.name)):
                before = (runs, self._earlier_score(task.name))
            else:
                continue
            drop = _difference(*before, runs, now.score(task.name))
            if drop and task.metric in PROPORTIONS:
                drop = drop.clip(-1.0, 1.0)
            checks.append(_at_most(f"{task.name}: drop in {task.metric}", drop, most))
        return checks

    def _earlier_stage(self, run: Trajectory, task: str) -> int:
        """Return the stage that learned the task if it is past, else the first that scored it."""
        now = self.candidate.stage_of(run)
        if run.learned_at.get(task, now) < now:
            return run.learned_at[task]
        plans = _plans(run)[:now]
        return next((number for number, plan in enumerate(plans) if task in plan.scores), 0)

    def _earlier_score(self, task: str) -> Measure:
        return lambda run: run.score(task, self._earlier_stage(run, task))

    def _scored_before(self, task: str) -> Runs:
        """Return the runs with an earlier score. A head has none before its task is trained."""
        runs = self.candidate.runs
        return [run for run in runs if task in _plans(run)[self._earlier_stage(run, task)].scores]

    def _ratios(self, most: float) -> list[Check]:
        now = self.candidate
        before = self.baseline or StageRuns(now.manifest, now.runs, 0)
        checks = []
        for text in dict.fromkeys(t.name for side in (now, before) for t in side.manifest.texts):
            sides = (now.runs, now.log_perplexity(text), before.runs, before.log_perplexity(text))
            found = _difference(*sides)
            subject = f"{text}: perplexity ratio"
            if found is None and any(side.is_between_tasks() for side in (now, before)):
                checks.append(_unmeasured(subject, f"{_NOT_MEASURED}. {_BETWEEN_TASKS}"))
            else:
                checks.append(_at_most(subject, found and found.exp(), most))
        return checks

    def _score(self, name: str, least: float) -> Check:
        now, tasks = self.candidate, {task.name: task for task in self.candidate.manifest.tasks}
        if name not in tasks:
            raise InputError(f'--min-score: there is no task "{name}". {suggest(name, tasks)}')
        subject, measure = f"{name}: {tasks[name].metric}", now.score(name)
        found = estimate(now.runs, measure) if all(map(measure, now.runs)) else None
        if found is None:
            return _unmeasured(subject, _NOT_MEASURED)
        shown = found.clip(0.0, 1.0) if tasks[name].metric in PROPORTIONS else found
        return Check(subject, f"at least {least:g}", found.value >= least - _ROUNDING, shown)


def _plans(run: Trajectory) -> list[PlannedStage]:
    return [run.info.initial, *run.info.stages]


def _difference(runs: Runs, measure: Measure, others: Runs, theirs: Measure) -> Estimate | None:
    """Estimate a paired difference, or return None unless every run has its statistic."""
    if not (all(map(measure, runs)) and all(map(theirs, others))):
        return None
    return estimate_difference(by_seed(runs, measure), by_seed(others, theirs))


def _at_most(subject: str, found: Estimate | None, most: float) -> Check:
    if found is None:
        return _unmeasured(subject, _NOT_MEASURED)
    return Check(subject, f"at most {most:g}", found.value <= most + _ROUNDING, found)


def _unmeasured(subject: str, problem: str) -> Check:
    return Check(subject, "", passed=False, problem=problem)
