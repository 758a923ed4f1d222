"""The contents of results.json."""

import math
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from curlora.records.types import FORMAT, Evaluation, Finding, Manifest, RunRecord, Status


class PerplexitySeries(BaseModel):
    initial: float | None
    after_task: list[float | None]


class Perplexities(PerplexitySeries):
    """The first text's perplexity, and any others' under `by_text`."""

    by_text: dict[str, PerplexitySeries] = {}


class Cost(BaseModel):
    train_seconds: float
    train_tokens: int


class RunResult(BaseModel):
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
    """Stages x tasks."""
    perplexity: Perplexities | None
    metrics: dict[str, float | None]
    cost: Cost


class Results(BaseModel):
    format: int = FORMAT
    runs: list[RunResult]
    findings: list[Finding]


def run_result(manifest: Manifest, run: RunRecord) -> RunResult:
    info = run.info

    def scores(evaluation: Evaluation) -> list[float | None]:
        rows = map(evaluation.predictions.get, info.tasks)
        return [None if row is None else float(row.scores.mean()) for row in rows]

    series = {
        text.name: PerplexitySeries(
            initial=_perplexity(run.initial, text.name),
            after_task=[_perplexity(stage, text.name) for stage in run.stages],
        )
        for text in manifest.texts
    }
    first = series.pop(manifest.texts[0].name) if series else None
    matrix = [scores(stage) for stage in run.stages]
    trained = [stage.info for stage in run.stages if stage.info]
    return RunResult(
        **info.model_dump(include=set(RunResult.model_fields) - {"stages"}),
        stages=[stage.tasks for stage in run.stages],
        initial_scores=scores(run.initial),
        scores=matrix,
        perplexity=first and Perplexities(**dict(first), by_text=series),
        metrics=_metrics(matrix, first) if info.status == "done" else {},
        cost=Cost(
            train_seconds=sum(stage.train_seconds for stage in trained),
            train_tokens=sum(stage.train_tokens for stage in trained),
        ),
    )


def _perplexity(evaluation: Evaluation, text: str) -> float | None:
    windows = evaluation.windows.get(text)
    return (
        None if windows is None else math.exp(-windows.log_likelihood.sum() / windows.tokens.sum())
    )


def _metrics(s: Any, perplexity: Any) -> dict[str, float | None]:
    last = len(s) - 1
    earlier = range(last)
    return {
        "average_score": fmean(s[last]),
        "learning_score": fmean(s[j][j] for j in range(len(s))),
        "backward_transfer": fmean(s[last][j] - s[j][j] for j in earlier) if last else None,
        "forgetting": fmean(max(row[j] for row in s[j:last]) - s[last][j] for j in earlier)
        if last
        else None,
        "perplexity_ratio": perplexity and perplexity.after_task[-1] / perplexity.initial,
    }
