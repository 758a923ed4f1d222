"""Compare a run's results with the table published in the paper."""

import tomllib
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from curlora.config import Experiment, load_experiment
from curlora.config.saving import task_settings
from curlora.experiment.analysis.study import MethodRuns, Study
from curlora.experiment.report.report import Report
from curlora.findings.wording import join_words
from curlora.render.tables import (
    Cell,
    ReportTable,
    magnitude_cell,
    score_cell,
)


def published_figures() -> dict[str, Any]:
    """Read the paper's tables, which ship with the package."""
    return tomllib.loads((files(__package__) / "published.toml").read_text(encoding="utf-8"))


def published_tables(report: Report) -> Iterator[ReportTable]:
    """Yield a table that compares the report's results with those published in the paper.

    Its note lists how the runs differ from the paper's procedure. Nothing is yielded unless the
    experiment names a published table.
    """
    study = report.study
    if not study.manifest.published or not study.sequences:
        return
    data = published_figures()
    paper = data["tables"][study.manifest.published]
    sequence = study.sequences[0]
    columns = [(adapter, rank) for adapter, rank in data["columns"]]
    tasks = list(dict.fromkeys(name for name, _, _ in paper["rows"][1:-1]))
    is_same_sequence = not sequence.is_custom and sequence.reference.info.tasks == tasks
    methods = {_adapter_and_rank(method): method for method in reversed(sequence.methods)}

    def ours(column: tuple[str, int], name: str, stage: int) -> str:
        """Format our figure for a task or a text, which is a dash if it was not measured."""
        method = methods.get(column)
        is_task = name in study.tasks
        look_up = report.score if is_task else report.perplexity
        found = look_up(method, sequence, stage, name) if method and is_same_sequence else None
        return (score_cell(found) if is_task else magnitude_cell(found)).text

    rows = []
    for name, stage, values in paper["rows"]:
        label = f"{name} after {tasks[stage - 1]}"
        if name not in tasks:
            label = f"{'final' if stage else 'initial'} perplexity"
        pairs = zip(columns, values, strict=True)
        cells = (Cell(ours(column, name, stage), f"paper {value:.2f}") for column, value in pairs)
        rows.append([Cell(label), *cells])
    preset = load_experiment(paper["preset"])
    final = len(tasks)
    further = [(task.name, final) for task in preset.tasks if task.watch]
    further += [(text.title, stage) for text in preset.texts[1:] for stage in (0, final)]
    for name, stage in further:
        when = f"after {tasks[stage - 1]}" if stage else "before training"
        cells = (Cell(ours(column, name, stage), "not in the paper") for column in columns)
        rows.append([Cell(f"{name} {when}"), *cells])
    title = f"Beside the published results for {paper['title']}"
    note = f"Published in {data['source']}."
    differences = list(dict.fromkeys(_differences(study, preset)))
    if differences:
        title += " (NOT THE SAME SET-UP)"
        note = f"This run differs from the paper's in {join_words(differences)}. {note}"
    yield ReportTable(title, ["", *(f"{adapter}-{rank}" for adapter, rank in columns)], rows, note)


def _adapter_and_rank(method: MethodRuns) -> tuple[Any, Any]:
    return method.settings.get("adapter"), method.settings.get("rank")


def _differences(study: Study, paper: Experiment) -> Iterator[str]:
    """Yield a phrase for each way in which a study's runs differ from the paper's preset."""
    model = study.manifest.model
    trained = [task for task in paper.tasks if not task.watch]
    tasks = [task.name for task in trained]
    if model and model.name != paper.model.name:
        yield f"the model ({model.name}, not {paper.model.name})"
    if model and model.dtype != paper.model.dtype:
        yield f"the precision ({model.dtype})"
    if any(run.info.tasks != tasks for run in study.runs):
        yield "the tasks or their order"
    for task in trained:
        if task.name in study.tasks and study.tasks[task.name].settings != task_settings(task):
            yield f"{task.name}'s rows or labels"
    originals = {(m.adapter, m.options.get("rank")): m.settings() for m in paper.methods}
    for method in study.main_methods:
        original = originals.get(_adapter_and_rank(method))
        if original:
            # A further task is either only watched, which changes nothing, or was named above.
            changed = _changed_keys(_for_tasks(original, tasks), _for_tasks(method.settings, tasks))
            yield from (f"`{key}`" for key in changed)
    wanted = paper.texts[0]
    if not any(
        (text.name, text.window) == (wanted.title, wanted.window)
        and text.scored_tokens in ((wanted.max_tokens or 0) - 1, wanted.max_tokens)
        for text in study.manifest.texts
    ):
        yield "the perplexity text"


def _for_tasks(settings: dict[str, Any], tasks: list[str]) -> dict[str, Any]:
    """Return a method's settings, with the training settings of only these tasks."""
    training = settings.get("training", {})
    return settings | {"training": {name: training[name] for name in tasks if name in training}}


def _changed_keys(original: dict[str, Any], actual: dict[str, Any]) -> Iterator[str]:
    """Yield the names of the settings that differ between two nested dictionaries.

    Values that are missing, zero, false or empty all count as the same.
    """
    for key, value in (actual | original).items():
        if isinstance(original.get(key), dict):
            yield from _changed_keys(value, actual.get(key, value))
        elif (original.get(key) or None) != (actual.get(key) or None):
            yield key
