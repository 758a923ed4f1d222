"""The contents of results.json."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from curlora.analysis import intervals
from curlora.analysis.comparisons import Comparison, compare
from curlora.analysis.diagnosis import diagnose
from curlora.analysis.intervals import Estimate, bounded_exp
from curlora.analysis.statistics import PairedStatistic, Runs, Trajectory
from curlora.analysis.study import SHARES, MethodRuns, Pick, Study
from curlora.store.types import FORMAT, Finding, Status, TaskInfo


class PerplexitySeries(BaseModel):
    initial: float | None
    after_task: list[float | None]


class Perplexities(PerplexitySeries):
    """The first text's perplexity, and any others' under `by_text`."""

    by_text: dict[str, PerplexitySeries] = {}


class Cost(BaseModel):
    train_seconds: float
    train_tokens: int
    adapter_parameters: int | None
    """The numbers that the adapter stores at the end."""


class RunResult(BaseModel):
    id: str
    method: str
    seed: int
    order: int
    status: Status
    problem: str | None
    tasks: list[str]
    """The trained tasks in order, then those that are only evaluated."""
    stages: list[list[str]]
    settings: dict[str, Any]
    trainable_parameters: int | None
    initial_scores: list[float | None]
    scores: list[list[float | None]]
    """Stages x tasks."""
    perplexity: Perplexities | None
    metrics: dict[str, float | None]
    cost: Cost


class Observation(BaseModel):
    """One task or text after one stage, over a method's seeds."""

    order: int
    stage: int
    """0 is the untrained model."""
    after: str
    task: str
    measures: dict[str, Estimate]
    """The task's score first."""


class MethodResult(BaseModel):
    method: str
    runs: dict[Status, int]
    metrics: dict[str, Estimate | None]
    scores: list[Observation]
    perplexities: list[Observation]


class Results(BaseModel):
    format: int = FORMAT
    runs: list[RunResult]
    findings: list[Finding]
    methods: list[MethodResult] = []
    comparisons: list[Comparison] = []
    picks: list[Pick] = []


def summarise(study: Study) -> Results:
    comparisons = compare(study)
    return Results(
        runs=[run_result(run, study.run_metrics[run]) for run in study.runs],
        findings=diagnose(study, comparisons),
        methods=[_method_result(study, method) for method in study.methods],
        comparisons=comparisons,
        picks=study.picks,
    )


def run_result(run: Trajectory, metrics: Mapping[str, PairedStatistic | None]) -> RunResult:
    stages = range(run.last + 1)
    initial, *matrix = ([_value(run.score(task, s)) for task in run.columns] for s in stages)
    series = {}
    for text in run.texts:
        before, *after = (_exp(run.log_perplexity(text, stage)) for stage in stages)
        series[text] = PerplexitySeries(initial=before, after_task=after)
    first = series.pop(run.texts[0]) if series else None
    trained = [stage.info for stage in run.record.stages if stage.info]
    return RunResult(
        **run.info.model_dump(include=set(RunResult.model_fields) - {"stages", "tasks"}),
        tasks=run.columns,
        stages=[stage.tasks for stage in run.record.stages],
        initial_scores=initial,
        scores=matrix,
        perplexity=first and Perplexities(**dict(first), by_text=series),
        metrics={
            name: _exp(reading) if name == "perplexity_ratio" else _value(reading)
            for name, reading in metrics.items()
        },
        cost=Cost(
            train_seconds=sum(stage.train_seconds for stage in trained),
            train_tokens=sum(stage.train_tokens for stage in trained),
            adapter_parameters=trained[-1].adapter_parameters if trained else None,
        ),
    )


def _value(reading: PairedStatistic | None) -> float | None:
    return reading.value if reading else None


def _exp(reading: PairedStatistic | None) -> float | None:
    return bounded_exp(reading.value) if reading else None


def _method_result(study: Study, method: MethodRuns) -> MethodResult:
    scores, perplexities = [], []
    for (order, stage, after), runs in _runs_by_stage(method):
        place = {"order": order, "stage": stage, "after": after}
        for task in study.tasks.values():
            if measures := _measures(runs, task, stage):
                scores.append(Observation(**place, task=task.name, measures=measures))
        for text in runs[0].texts:
            if found := intervals.perplexity(runs, text, stage):
                perplexities.append(Observation(**place, task=text, measures={"perplexity": found}))
    return MethodResult(
        method=method.name,
        runs=Counter(run.info.status for run in method.runs),
        metrics=study.metrics[method.name],
        scores=scores,
        perplexities=perplexities,
    )


def _runs_by_stage(method: MethodRuns) -> list[tuple[tuple[int, int, str], list[Trajectory]]]:
    """Group runs by (order, stage, stage name), so that only like stages are averaged."""
    groups = defaultdict(list)
    for run in method.shown:
        for stage in range(run.last + 1):
            groups[run.info.order, stage, run.stage_name(stage)].append(run)
    return sorted(groups.items())


def _measures(runs: Runs, task: TaskInfo, stage: int) -> dict[str, Estimate]:
    readings: dict[str, dict[Trajectory, PairedStatistic]] = {}
    for run in runs:
        if scored := run.rows(task.name, stage):
            named = {task.metric: scored.score} | (scored.class_measures() if task.classes else {})
            further = {name: scored.mean(values) for name, values in scored.rows.measures.items()}
            for name in dict.fromkeys([*named, *further]):
                readings.setdefault(name, {})[run] = named.get(name) or further[name]
    found = {name: intervals.estimate(runs, by_run.get) for name, by_run in readings.items()}
    shares = (*SHARES, "macro_f1", "balanced_accuracy")
    return {name: e.as_share() if name in shares else e for name, e in found.items() if e}
