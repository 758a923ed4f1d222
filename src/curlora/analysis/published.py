"""The paper's tables, and how a folder's runs differ from the procedure behind them."""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from curlora.analysis.study import MethodRuns, Study
from curlora.config import Experiment, load_experiment


@dataclass(frozen=True)
class Published:
    source: str
    title: str
    columns: list[tuple[str, int]]
    """The adapter and rank of each."""
    rows: list[tuple[str, int, list[float]]]
    """A task or text, the stage, and a value for each column."""
    differences: list[str]
    """Empty if the runs followed the published procedure."""


def published_for(study: Study) -> Published | None:
    if not (name := study.manifest.published):
        return None
    data = tomllib.loads((files(__package__) / "published.toml").read_text(encoding="utf-8"))
    table = data["tables"][name]
    differences = list(dict.fromkeys(_differences(study, load_experiment(table["preset"]))))
    columns = [(adapter, rank) for adapter, rank in data["columns"]]
    return Published(data["source"], table["title"], columns, table["rows"], differences)


def column_of(method: MethodRuns) -> tuple[Any, Any]:
    return method.settings.get("adapter"), method.settings.get("rank")


def _differences(study: Study, paper: Experiment) -> Iterator[str]:
    model, tasks = study.manifest.model, [task.name for task in paper.tasks]
    if model and model.name != paper.model.name:
        yield f"the model ({model.name}, not {paper.model.name})"
    if model and model.dtype != paper.model.dtype:
        yield f"the precision ({model.dtype})"
    if any(run.info.tasks != tasks for run in study.runs):
        yield "the tasks or their order"
    for task in paper.tasks:
        expected = task.model_dump(mode="json", exclude_defaults=True, exclude={"name", "training"})
        if task.name in study.tasks and study.tasks[task.name].settings != expected:
            yield f"{task.name}'s rows or labels"
    originals = {(m.adapter, m.options.get("rank")): m.settings() for m in paper.methods}
    for method in study.leading:
        if original := originals.get(column_of(method)):
            yield from (f"`{key}`" for key in _changed_keys(original, method.settings))
    [wanted], texts = paper.texts, study.manifest.texts
    if not any(
        (text.name, text.window) == (wanted.title, wanted.window)
        and text.scored_tokens in ((wanted.max_tokens or 0) - 1, wanted.max_tokens)
        for text in texts
    ):
        yield "the perplexity text"


def _changed_keys(original: dict[str, Any], actual: dict[str, Any]) -> Iterator[str]:
    for key, value in (actual | original).items():
        if isinstance(original.get(key), dict):
            yield from _changed_keys(value, actual.get(key, value))
        elif (original.get(key) or None) != (actual.get(key) or None):
            yield key
