"""Define and compute `Results`, which the API returns and results.json stores."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, PrivateAttr

from curlora.analysis.classes import ClassChange, class_changes
from curlora.analysis.comparisons import Comparison, compare
from curlora.analysis.diagnosis import diagnose
from curlora.analysis.diff import compute_diff
from curlora.analysis.diff_results import Diff
from curlora.analysis.intervals import (
    Estimate,
    bounded_exp,
    by_seed,
    estimate_perplexity,
    estimate_share,
    estimate_sum,
)
from curlora.analysis.metrics import RATIOS
from curlora.analysis.paired import PairedStatistic, Runs, Trajectory, runs_by_stage
from curlora.analysis.refit import LossParts, advice, loss_parts
from curlora.analysis.shared_heads import ClassesSeen, classes_seen
from curlora.analysis.study import PROPORTIONS, MethodRuns, Pick, Study
from curlora.errors import InputError
from curlora.store.types import CUT_SHORT, FORMAT, Finding, Records, Status, TaskInfo

if TYPE_CHECKING:
    from pandas import DataFrame

_SHARES = (*PROPORTIONS, CUT_SHORT, "acc_norm", "flexible_extract")
_CLASS_MEASURES = ("macro_f1", "balanced_accuracy")


class PerplexitySeries(BaseModel):
    """One text's perplexity through a run.

    Args:
        initial: Of the untrained model.
        after_task: After each stage; None where it was not measured.
    """

    initial: float | None
    after_task: list[float | None]


class Perplexities(PerplexitySeries):
    """The first text's perplexity, with the other texts' under `by_text`."""

    by_text: dict[str, PerplexitySeries] = {}


class Cost(BaseModel):
    """What one run's training took, over all its stages.

    Args:
        train_seconds: The time spent training.
        train_tokens: The tokens trained on, without padding.
        adapter_parameters: How many numbers the adapter stores at the end; None if no stage was
            trained here.
        processes: The most processes that shared its training.
    """

    train_seconds: float
    train_tokens: int
    adapter_parameters: int | None
    processes: int = 1


class RunResult(BaseModel):
    """One method's scores and metrics for one seed and task order.

    Args:
        id: The name of the run's folder.
        method: The method's name.
        seed: The run's seed.
        order: The task order's number, from 0.
        status: "done", "unfinished", "diverged" or "failed".
        problem: Why the run diverged or failed.
        tasks: The trained tasks in that order, then those that are only evaluated.
        stages: The tasks that each stage trained.
        settings: The method's settings.
        trainable_parameters: How many parameters are trained, heads aside; None if unknown.
        initial_scores: The untrained model's score on each of `tasks`; None where not scored.
        scores: The scores after each stage, of shape (stages, tasks); None where not scored.
        perplexity: None if the experiment has no perplexity text.
        metrics: The metrics of docs/metrics.md by name; None where undefined.
        cost: The training's time and size.
    """

    id: str
    method: str
    seed: int
    order: int
    status: Status
    problem: str | None
    tasks: list[str]
    stages: list[list[str]]
    settings: dict[str, Any]
    trainable_parameters: int | None
    initial_scores: list[float | None]
    scores: list[list[float | None]]
    perplexity: Perplexities | None
    metrics: dict[str, float | None]
    cost: Cost


class Observation(BaseModel):
    """One task or text after one stage, averaged over a method's seeds.

    Args:
        order: The task order's number.
        stage: The stage's number; 0 is the untrained model.
        after: What the method trained in that stage, or a checkpoint's name.
        task: The task or perplexity text.
        measures: The estimates by name, with the task's own metric first.
    """

    order: int
    stage: int
    after: str
    task: str
    measures: dict[str, Estimate]


class MethodResult(BaseModel):
    """One method's results, averaged over its seeds.

    Args:
        method: The method's name.
        runs: How many of its runs have each status.
        metrics: Each metric over the finished runs; None where undefined.
        scores: Each task after each stage.
        perplexities: Each text after each stage at which it was measured.
        classes: Each class's change, worst first.
        classes_seen: For a head that gains classes, its accuracy over all so far, by stage.
        loss_parts: With `refit_heads`, what each task lost in its head and in the model.
    """

    method: str
    runs: dict[Status, int]
    metrics: dict[str, Estimate | None]
    scores: list[Observation]
    perplexities: list[Observation]
    classes: list[ClassChange] = []
    classes_seen: list[ClassesSeen] = []
    loss_parts: list[LossParts] = []


@dataclass
class _Source:
    """The records behind some results. They do not count when results are compared."""

    records: Records | None = field(default=None, compare=False, repr=False)


class Results(BaseModel):
    """Everything that an experiment measured.

    Args:
        format: The version of the run folder's format.
        runs: One entry for each method, seed and task order.
        findings: Problems found in the data, the settings or the runs.
        methods: One entry for each method, with 95% intervals.
        comparisons: Every paired test.
        picks: The best setting of each sweep, if `select` is set.
        diff: For a folder of `curlora diff`, what that returned.
    """

    format: int = FORMAT
    runs: list[RunResult]
    findings: list[Finding]
    methods: list[MethodResult] = []
    comparisons: list[Comparison] = []
    picks: list[Pick] = []
    diff: Diff | None = None
    _source: _Source = PrivateAttr(default_factory=_Source)

    def predictions(self) -> "DataFrame":
        """Return every prediction, in a pandas data frame.

        It has a row for each evaluation example, each time that it was scored, with the columns
        method, seed, order, stage, trained, task, example, text, gold, prediction and score.
        Further measures follow, and each class's probability as `p(CLASS)`.
        """
        from curlora.analysis.row_table import row_table

        if self._source.records is None:
            raise InputError("results.json has no rows. Use `curlora.load_results` on its folder.")
        return row_table(self._source.records)


def summarise(study: Study) -> Results:
    """Compute all the results of a study.

    Args:
        study: The runs, finished or not.
    Returns:
        The contents of results.json.
    """
    comparisons = compare(study)
    results = Results(
        runs=[run_result(run, study.run_metrics[run]) for run in study.runs],
        findings=diagnose(study, comparisons),
        methods=[_method_result(study, method) for method in study.methods],
        comparisons=comparisons,
        picks=study.picks,
    )
    results.findings += [f for m in results.methods for f in advice(m.method, m.loss_parts)]
    if study.manifest.diff:
        results.diff = compute_diff(study)
        found = results.diff.findings
        results.findings = [Finding(code=f.code, method=f.model, message=f.message) for f in found]
    results._source = _Source(study.records)
    return results


def run_result(run: Trajectory, metrics: Mapping[str, PairedStatistic | None]) -> RunResult:
    """Collect one run's scores, perplexities and cost as plain numbers.

    Args:
        run: The run, finished or not.
        metrics: Its metrics, from `run_metrics`.
    Returns:
        The run's entry in results.json.
    """
    stages = range(run.last + 1)
    initial, *matrix = ([_value(run.score(task, s)) for task in run.all_tasks] for s in stages)
    series = {}
    for text in run.texts:
        before, *after = (_exp(run.log_perplexity(text, stage)) for stage in stages)
        series[text] = PerplexitySeries(initial=before, after_task=after)
    first = series.pop(run.texts[0]) if series else None
    trained = [stage.info for stage in run.record.stages if stage.info]
    return RunResult(
        **run.info.model_dump(include=set(RunResult.model_fields) - {"stages", "tasks"}),
        tasks=run.all_tasks,
        stages=[stage.tasks for stage in run.record.stages],
        initial_scores=initial,
        scores=matrix,
        perplexity=first and Perplexities(**dict(first), by_text=series),
        metrics={k: _exp(v) if k in RATIOS else _value(v) for k, v in metrics.items()},
        cost=Cost(
            train_seconds=sum(stage.train_seconds for stage in trained),
            train_tokens=sum(stage.train_tokens for stage in trained),
            adapter_parameters=trained[-1].adapter_parameters if trained else None,
            processes=max((stage.processes for stage in trained), default=1),
        ),
    )


def _value(statistic: PairedStatistic | None) -> float | None:
    return statistic.value if statistic else None


def _exp(statistic: PairedStatistic | None) -> float | None:
    return bounded_exp(statistic.value) if statistic else None


def _method_result(study: Study, method: MethodRuns) -> MethodResult:
    scores, perplexities = [], []
    for (order, stage, after), runs in runs_by_stage(method.shown):
        place = {"order": order, "stage": stage, "after": after}
        for task in study.tasks.values():
            if measures := _estimate_measures(runs, task, stage):
                scores.append(Observation(**place, task=task.name, measures=measures))
        for text in runs[0].texts:
            if found := estimate_perplexity(runs, text, stage):
                short = estimate_perplexity(runs, text, stage, short=True)
                measures = {"perplexity": found} | ({"short_perplexity": short} if short else {})
                perplexities.append(Observation(**place, task=text, measures=measures))
    return MethodResult(
        method=method.name,
        runs=Counter(run.info.status for run in method.runs),
        metrics=study.metrics[method.name],
        scores=scores,
        perplexities=perplexities,
        classes=class_changes(method.done, study.manifest.tasks),
        classes_seen=classes_seen(method.shown, study.manifest.tasks),
        loss_parts=loss_parts(method.done, study.manifest.tasks),
    )


def _estimate_measures(runs: Runs, task: TaskInfo, stage: int) -> dict[str, Estimate]:
    """Estimate a task's score, its class measures and any further measures at one stage."""
    statistics: dict[str, dict[Trajectory, PairedStatistic]] = defaultdict(dict)
    for run in runs:
        if scored := run.rows(task.name, stage):
            named = {task.metric: scored.score} | (scored.class_measures() if task.classes else {})
            further = {name: scored.mean(values) for name, values in scored.rows.measures.items()}
            for name in dict.fromkeys([*named, *further]):
                statistics[name][run] = named.get(name) or further[name]
    found = {}
    for name, by_run in statistics.items():
        seeds = by_seed(runs, by_run.get)
        found[name] = estimate_share(seeds) if name in _SHARES else estimate_sum([seeds])
    return {k: e.clip(0.0, 1.0) if k in _CLASS_MEASURES else e for k, e in found.items()}
