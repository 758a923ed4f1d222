"""What the results.json of every kind of folder holds: its runs' scores, and its findings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, PrivateAttr

from curlora.errors import InputError
from curlora.stats.intervals import (
    bounded_exp,
)
from curlora.stats.paired import RATIOS, PairedStatistic, Trajectory
from curlora.store.finding_records import Finding
from curlora.store.manifest import FORMAT, Records
from curlora.store.run_records import Status

if TYPE_CHECKING:
    from pandas import DataFrame


class PerplexitySeries(BaseModel):
    """One text's perplexity through a run.

    Args:
        initial: The untrained model's perplexity.
        after_task: The perplexity after each stage; None where it was not measured.
    """

    initial: float | None
    after_task: list[float | None]


class Perplexities(PerplexitySeries):
    """The first text's perplexity, with the other texts' under `by_text`."""

    by_text: dict[str, PerplexitySeries] = {}


class Cost(BaseModel):
    """The training time, training tokens and adapter size of one run, over all its stages.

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


@dataclass
class _Source:
    """Holds the records from which results were computed, and is ignored by `==`."""

    records: Records | None = field(default=None, compare=False, repr=False)


class FolderResults(BaseModel):
    """The part of results.json that an experiment's folder and a diff's folder both have.

    Args:
        format: The version of the run folder's format.
        runs: One entry for each method, seed and task order. A diff has one.
        findings: Problems found in the data, the settings or the models.
    """

    format: int = FORMAT
    runs: list[RunResult]
    findings: list[Finding]
    _source: _Source = PrivateAttr(default_factory=_Source)

    def keep_records(self, records: Records) -> None:
        """Keep the records that these results came from, so that `predictions` can list them."""
        self._source = _Source(records)

    def predictions(self) -> "DataFrame":
        """Return every prediction, in a pandas data frame.

        It has a row for each evaluation example, each time that it was scored, with the columns
        method, seed, order, stage, trained, task, example, text, gold, prediction and score.
        Further measures follow, and each class's probability as `p(CLASS)`.
        """
        from curlora.stats.row_table import row_table

        if self._source.records is None:
            raise InputError("results.json has no rows. Use `curlora.load_results` on its folder.")
        return row_table(self._source.records)


def run_result(run: Trajectory, metrics: Mapping[str, PairedStatistic | None]) -> RunResult:
    """Collect one run's scores, perplexities and cost as plain numbers.

    Args:
        run: The run, finished or not.
        metrics: Its metrics, from `run_metrics`.
    Returns:
        The run's entry in results.json.
    """
    stages = range(run.last + 1)
    scores = [[_value(run.score(task, stage)) for task in run.all_tasks] for stage in stages]
    series = {}
    for text in run.texts:
        before, *after = (_exp(run.log_perplexity(text, stage)) for stage in stages)
        series[text] = PerplexitySeries(initial=before, after_task=after)
    perplexity = None
    if series:
        first = series.pop(run.texts[0])
        perplexity = Perplexities(**dict(first), by_text=series)
    trained = [stage.info for stage in run.record.stages if stage.info]
    return RunResult(
        **run.info.model_dump(include=set(RunResult.model_fields) - {"stages", "tasks"}),
        tasks=run.all_tasks,
        stages=[stage.tasks for stage in run.record.stages],
        initial_scores=scores[0],
        scores=scores[1:],
        perplexity=perplexity,
        metrics={k: _exp(v) if k in RATIOS else _value(v) for k, v in metrics.items()},
        cost=Cost(
            train_seconds=sum(stage.train_seconds for stage in trained),
            train_tokens=sum(stage.train_tokens for stage in trained),
            adapter_parameters=trained[-1].adapter_parameters if trained else None,
            processes=max((stage.processes for stage in trained), default=1),
        ),
    )


def _value(statistic: PairedStatistic | None) -> float | None:
    """Return a statistic's value, or None if the statistic is missing."""
    return statistic.value if statistic else None


def _exp(statistic: PairedStatistic | None) -> float | None:
    """Return the exponential of a statistic's value, or None if the statistic is missing."""
    return bounded_exp(statistic.value) if statistic else None
