"""Limits that a release must keep. The estimate decides, and what is missing never passes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from curlora.analysis import intervals
from curlora.analysis.intervals import Estimate
from curlora.analysis.metrics import Measure
from curlora.analysis.statistics import Runs, Trajectory
from curlora.analysis.study import SHARES
from curlora.errors import InputError, suggest
from curlora.store.selection import stage_number
from curlora.store.types import Manifest

_ROUNDING = 1e-9  # 0.85 - 0.83 is a hair above 0.02


@dataclass(frozen=True)
class Check:
    subject: str
    limit: str
    passed: bool
    estimate: Estimate | None = None
    problem: str | None = None
    """Why there is nothing to judge."""


@dataclass(frozen=True)
class Verdict:
    method: str
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


@dataclass(frozen=True)
class Side:
    """One method's runs at one stage, by default their last."""

    manifest: Manifest
    runs: Runs
    stage: str | int | None = None
    is_one_seed: bool = False

    def number(self, run: Trajectory) -> int:
        return stage_number(run.info, self.stage)

    def is_between_tasks(self) -> bool:
        return any(0 < self.number(run) < len(run.info.stages) for run in self.runs)

    def score(self, task: str) -> Measure:
        return lambda run: run.score(task, self.number(run))

    def log_perplexity(self, text: str) -> Measure:
        return lambda run: run.log_perplexity(text, self.number(run))

    def scored_tasks(self) -> set[str]:
        plans = ([run.info.initial, *run.info.stages][self.number(run)] for run in self.runs)
        return {task for plan in plans for task in plan.scores}


@dataclass(frozen=True)
class Gate:
    candidate: Side
    baseline: Side | None = None
    """By default each task just after it was learned, and the untrained model for the rest."""

    def judge(
        self, max_drop: float | None, max_ratio: float | None, min_scores: Mapping[str, float]
    ) -> Verdict:
        checks = list(self._missing_runs())
        if max_drop is not None:
            checks += self._drops(max_drop) or [_nothing("drop", _SCORED_ONCE)]
        if max_ratio is not None:
            checks += self._ratios(max_ratio) or [_nothing("perplexity", "it was not measured")]
        checks += [self._score(task, least) for task, least in min_scores.items()]
        return Verdict(self.candidate.runs[0].info.method, checks)

    def _missing_runs(self) -> Iterator[Check]:
        for side in filter(None, (self.candidate, self.baseline)):
            if side.manifest.shard and not side.is_one_seed:
                problem = "holds only a share of the runs. Judge one of them with --seed"
                yield _nothing(f"shard {side.manifest.shard}", problem)
        runs = [*self.candidate.runs, *(self.baseline.runs if self.baseline else ())]
        for run in dict.fromkeys(runs):
            if run.info.status != "done":
                reason = f": {run.info.problem}" if run.info.problem else ""
                yield _nothing(run.info.title, f"the run is {run.info.status}{reason}")

    def _drops(self, most: float) -> list[Check]:
        """Task by task, since a mean would hide one that collapsed."""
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
            if drop and task.metric in SHARES:
                drop = drop.as_change_of_share()
            checks.append(_at_most(f"{task.name}: drop in {task.metric}", drop, most))
        return checks

    def _earlier_stage(self, run: Trajectory, task: str) -> int:
        """The stage that learned the task, if that is past; else the first that scored it."""
        now = self.candidate.number(run)
        if run.learned_at.get(task, now) < now:
            return run.learned_at[task]
        plans = [run.info.initial, *run.info.stages][:now]
        return next((number for number, plan in enumerate(plans) if task in plan.scores), 0)

    def _earlier_score(self, task: str) -> Measure:
        return lambda run: run.score(task, self._earlier_stage(run, task))

    def _scored_before(self, task: str) -> Runs:
        """A head has no score before its own stage, so the task just learned has no drop."""
        return [
            run
            for run in self.candidate.runs
            if task in [run.info.initial, *run.info.stages][self._earlier_stage(run, task)].scores
        ]

    def _ratios(self, most: float) -> list[Check]:
        now = self.candidate
        before = self.baseline or Side(now.manifest, now.runs, 0)
        checks = []
        for text in dict.fromkeys(t.name for side in (now, before) for t in side.manifest.texts):
            sides = (now.runs, now.log_perplexity(text), before.runs, before.log_perplexity(text))
            found = _difference(*sides)
            subject = f"{text}: perplexity ratio"
            if found is None and any(side.is_between_tasks() for side in (now, before)):
                checks.append(_nothing(subject, f"{_NOT_MEASURED}. {_BETWEEN_TASKS}"))
            else:
                checks.append(_at_most(subject, found and found.exp(), most))
        return checks

    def _score(self, name: str, least: float) -> Check:
        now, tasks = self.candidate, {task.name: task for task in self.candidate.manifest.tasks}
        if name not in tasks:
            raise InputError(f'--min-score: there is no task "{name}". {suggest(name, tasks)}')
        subject, measure = f"{name}: {tasks[name].metric}", now.score(name)
        found = intervals.estimate(now.runs, measure) if all(map(measure, now.runs)) else None
        if found is None:
            return _nothing(subject, _NOT_MEASURED)
        shown = found.as_share() if tasks[name].metric in SHARES else found
        return Check(subject, f"at least {least:g}", found.value >= least - _ROUNDING, shown)


_NOT_MEASURED = "it was not measured for every run at that stage"
_BETWEEN_TASKS = "Between tasks, that takes a run with `perplexity.after_each_task: true`"
_SCORED_ONCE = "no task was scored twice. A task with a head has no score before it is trained"


def _difference(runs: Runs, measure: Measure, others: Runs, theirs: Measure) -> Estimate | None:
    if not (all(map(measure, runs)) and all(map(theirs, others))):
        return None
    return intervals.difference(runs, measure, others, theirs)


def _at_most(subject: str, found: Estimate | None, most: float) -> Check:
    if found is None:
        return _nothing(subject, _NOT_MEASURED)
    return Check(subject, f"at most {most:g}", found.value <= most + _ROUNDING, found)


def _nothing(subject: str, problem: str) -> Check:
    return Check(subject, "", passed=False, problem=problem)
