"""Build the score tables: by stage, metric, task order and sweep, and beside the paper's."""

import tomllib
from collections import Counter
from collections.abc import Iterator
from importlib.resources import files
from statistics import fmean, stdev
from typing import Any

from curlora.analysis.diagnosis import majority_class
from curlora.analysis.intervals import by_seed
from curlora.analysis.metrics import DEFINITIONS
from curlora.analysis.paired import Runs, Trajectory
from curlora.analysis.study import MethodRuns, StageSequence, Study
from curlora.analysis.wording import join_words
from curlora.config import Experiment, load_experiment
from curlora.config.saving import task_settings
from curlora.report.report import Report
from curlora.report.tables import (
    MISSING,
    PLUS_MINUS,
    Cell,
    Table,
    display_name,
    magnitude_cell,
    metric_cell,
    score_cell,
)


def main_tables(report: Report, *, every_order: bool = True) -> list[Table]:
    """Return the tables that every format shows, for every task order or only the first."""
    orders = list(report.study.orders)[: None if every_order else 1]
    sequences = [sequence for sequence in report.study.sequences if sequence.order in orders]
    tables = [
        *(sequence_table(report, sequence) for sequence in sequences),
        metrics_table(report),
        *order_tables(report),
        *sweep_tables(report),
        *published_tables(report),
    ]
    return [table for table in tables if table.rows]


def sequence_table(report: Report, sequence: StageSequence) -> Table:
    """Tabulate each task's score and the perplexity after each stage, as the paper does."""
    study, run = report.study, sequence.reference
    methods, kinds = sequence.methods, {task.metric for task in study.tasks.values()}
    baselines = {t.name: top[1] for t in study.tasks.values() if (top := majority_class(t))}
    rows = []

    def add(label: str, baseline: float | None, cells: list[Cell]) -> None:
        if any(cell is not MISSING for cell in cells):
            beside = [Cell("" if baseline is None else f"{baseline:.3f}")] if baselines else []
            rows.append([Cell(label), *beside, *cells])

    def add_scores(stage: int) -> None:
        trained = run.record.stages[stage - 1].tasks if stage else []
        for task in dict.fromkeys([*trained, *run.all_tasks]):
            name = f"{task} ({display_name(study.tasks[task].metric)})" if len(kinds) > 1 else task
            cells = [score_cell(report.score(method, sequence, stage, task)) for method in methods]
            add(_row_label(run, name, stage), baselines.get(task), cells)

    def add_perplexities(stage: int) -> None:
        for text in run.texts:
            cells = [magnitude_cell(report.perplexity(m, sequence, stage, text)) for m in methods]
            add(_perplexity_label(run, text, stage), None, cells)

    add_perplexities(0)
    add_scores(0)
    for stage in range(1, run.last + 1):
        add_scores(stage)
        add_perplexities(stage)
    if rows and any(method.done != method.runs for method in methods):
        planned = ([run for run in method.runs if run in sequence.runs] for method in methods)
        add("runs done", None, [_runs_cell(runs) for runs in planned])
    score = display_name(kinds.pop()).capitalize() if len(kinds) == 1 else "Score"
    header = ["", *(["majority"] if baselines else []), *(method.name for method in methods)]
    note = "With 95% intervals."
    note += " Majority is always giving the commonest answer." if baselines else ""
    return Table(f"{score} after each stage{report.title_suffix(sequence)}", header, rows, note)


def measures_table(report: Report, sequence: StageSequence) -> Table:
    """Tabulate macro-F1, balanced accuracy and other measures, when learned and at the end."""
    run, methods = sequence.reference, sequence.methods
    rows = []
    for task in run.all_tasks:
        for stage in dict.fromkeys([run.stage_number("learned", task), run.last]):
            found = [report.measures(m, sequence, stage, task, is_text=False) for m in methods]
            for name in dict.fromkeys(name for measures in found for name in list(measures)[1:]):
                label = Cell(_row_label(run, task, stage), display_name(name))
                rows.append([label, *(score_cell(measures.get(name)) for measures in found)])
    header = ["", *(method.name for method in methods)]
    return Table(f"Macro-F1 and other measures{report.title_suffix(sequence)}", header, rows)


def metrics_table(report: Report) -> Table:
    """Tabulate each method's metrics, leaving out those that no method has."""
    methods, metrics = report.study.main_methods, report.study.metrics
    rows = [
        [Cell(display_name(name)), *(metric_cell(name, metrics[m.name][name]) for m in methods)]
        for name in DEFINITIONS
        if any(metrics[method.name][name] for method in methods)
    ]
    if rows and any(len(method.runs) > 1 or not method.done for method in methods):
        rows.append([Cell("runs done"), *(_runs_cell(m.runs) for m in methods)])
    note = (
        f"Forgetting is the {DEFINITIONS['forgetting']}, where S[i][j] is the score on task j "
        "after task i, of T tasks."
    )
    return Table("Metrics", ["", *(method.name for method in methods)], rows, note)


def order_tables(report: Report) -> Iterator[Table]:
    """Tabulate methods against task orders, with the standard deviation over seeds."""
    study = report.study
    if len(study.orders) < 2:
        return

    def cell(method: MethodRuns, order: int | None, name: str) -> Cell:
        runs = [run for run in method.runs if order in (None, run.info.order)]
        values = [r.value for r in by_seed(runs, lambda run: study.run_metrics[run][name]).values()]
        if not values:
            return MISSING
        details = [f"{PLUS_MINUS}{stdev(values):.3f}"] if len(values) > 1 else []
        if any(run.info.status != "done" for run in runs):
            details.append(f"({_runs_cell(runs).text} runs)")
        return Cell(f"{fmean(values):.3f}", " ".join(details))

    key = []
    for order, tasks in study.orders.items():
        key.append(f"Order {order}: {' > '.join(tasks)}.")
        key += [
            f"In order {order}, {join_words([m.name for m in sequence.methods])} trained "
            f"{' > '.join(report.stage_names(sequence))}."
            for sequence in study.sequences
            if sequence.order == order and sequence.is_custom and sequence.methods
        ]
    spread = "One seed, so no deviation."
    if len({run.info.seed for run in study.runs}) > 1:
        spread = "Mean and standard deviation over seeds."
    note, orders = " ".join([spread, *key]), (*study.orders, None)
    header = ["method", *(f"order {order}" for order in study.orders), "mean"]
    for name in ("average_score", "forgetting"):
        rows = [[Cell(m.name), *(cell(m, o, name) for o in orders)] for m in study.main_methods]
        yield Table(f"{display_name(name).capitalize()} by task order", header, rows, note)


def sweep_tables(report: Report) -> Iterator[Table]:
    """Tabulate every setting of each sweep that has a pick."""
    study = report.study
    names = ["learning_score", "average_score", "forgetting"]
    names += ["perplexity_ratio"] if report.manifest.texts else []
    for pick in report.results.picks:
        rows = []
        for method in study.sweeps[pick.family]:
            dev, metrics = pick.dev_scores[method.name], study.metrics[method.name]
            label = Cell(method.name, "picked" if method.name == pick.method else "")
            score = Cell("-", _runs_cell(method.runs).detail) if dev is None else Cell(f"{dev:.3f}")
            rows.append([label, score, *(metric_cell(n, metrics[n]) for n in names)])
        metric, header = display_name(pick.metric), ["method", "dev", *map(display_name, names)]
        note = f"Dev is the {metric} on held-out training rows, which decides the pick."
        yield Table(f"The sweep of {pick.family}", header, rows, note)


def published_tables(report: Report) -> Iterator[Table]:
    """Set the paper's numbers beside ours, and say how the runs differ from its procedure."""
    study = report.study
    if not study.manifest.published or not study.sequences:
        return
    data = tomllib.loads((files(__package__) / "published.toml").read_text(encoding="utf-8"))
    paper, sequence = data["tables"][study.manifest.published], study.sequences[0]
    columns = [(adapter, rank) for adapter, rank in data["columns"]]
    tasks = list(dict.fromkeys(name for name, _, _ in paper["rows"][1:-1]))
    is_same_sequence = not sequence.is_custom and sequence.reference.info.tasks == tasks
    ours = {_adapter_and_rank(method): method for method in reversed(sequence.methods)}

    def cell(column: tuple[str, int], name: str, stage: int, published: float) -> Cell:
        method, look_up = ours.get(column), report.score if name in tasks else report.perplexity
        found = look_up(method, sequence, stage, name) if method and is_same_sequence else None
        shown = score_cell(found) if name in tasks else magnitude_cell(found)
        return Cell(shown.text, f"paper {published:.2f}")

    rows = []
    for name, stage, values in paper["rows"]:
        label = f"{name} after {tasks[stage - 1]}"
        if name not in tasks:
            label = f"{'final' if stage else 'initial'} perplexity"
        cells = (cell(c, name, stage, value) for c, value in zip(columns, values, strict=True))
        rows.append([Cell(label), *cells])
    title = f"Beside the published results for {paper['title']}"
    note = f"Published in {data['source']}."
    if differences := list(dict.fromkeys(_differences(study, load_experiment(paper["preset"])))):
        title += " (NOT THE SAME SET-UP)"
        note = f"This run differs from the paper's in {join_words(differences)}. {note}"
    yield Table(title, ["", *(f"{adapter}-{rank}" for adapter, rank in columns)], rows, note)


def _adapter_and_rank(method: MethodRuns) -> tuple[Any, Any]:
    return method.settings.get("adapter"), method.settings.get("rank")


def _differences(study: Study, paper: Experiment) -> Iterator[str]:
    """Name each way in which the runs differ from the paper's preset."""
    model, tasks = study.manifest.model, [task.name for task in paper.tasks]
    if model and model.name != paper.model.name:
        yield f"the model ({model.name}, not {paper.model.name})"
    if model and model.dtype != paper.model.dtype:
        yield f"the precision ({model.dtype})"
    if any(run.info.tasks != tasks for run in study.runs):
        yield "the tasks or their order"
    for task in paper.tasks:
        if task.name in study.tasks and study.tasks[task.name].settings != task_settings(task):
            yield f"{task.name}'s rows or labels"
    originals = {(m.adapter, m.options.get("rank")): m.settings() for m in paper.methods}
    for method in study.main_methods:
        if original := originals.get(_adapter_and_rank(method)):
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


def _row_label(run: Trajectory, task: str, stage: int) -> str:
    return f"{task} after {run.stage_name(stage)}" if stage else f"{task}, untrained"


def _perplexity_label(run: Trajectory, text: str, stage: int) -> str:
    name = "perplexity" if len(run.texts) <= 1 else f"perplexity of {text}"
    if stage in (0, run.last):
        return f"{'final' if stage else 'initial'} {name}"
    return _row_label(run, name, stage)


def _runs_cell(runs: Runs) -> Cell:
    statuses = Counter(run.info.status for run in runs)
    lost = [f"{count} {status}" for status, count in statuses.items() if status != "done"]
    return Cell(f"{statuses['done']} of {statuses.total()}", ", ".join(lost))
