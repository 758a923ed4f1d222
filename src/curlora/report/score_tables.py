"""The tables of scores and metrics."""

from collections import Counter
from collections.abc import Iterator
from statistics import fmean, stdev

from curlora.analysis.comparisons import listed
from curlora.analysis.intervals import by_seed
from curlora.analysis.metrics import DEFINITIONS
from curlora.analysis.published import column_of, published_for
from curlora.analysis.statistics import Runs, Trajectory
from curlora.analysis.study import MethodRuns, StageSequence, majority
from curlora.report.report import Report
from curlora.report.tables import (
    MISSING,
    PLUS_MINUS,
    Cell,
    Table,
    magnitude_cell,
    metric_cell,
    score_cell,
    spoken,
)


def main_tables(report: Report, *, every_order: bool = True) -> list[Table]:
    """What every format shows."""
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
    """The paper's table: a row for each task after each stage, between the perplexities."""
    study, run = report.study, sequence.reference
    methods, kinds = sequence.methods, {task.metric for task in study.tasks.values()}
    baselines = {name: found[1] for name, task in study.tasks.items() if (found := majority(task))}
    rows = []

    def add(label: str, baseline: float | None, cells: list[Cell]) -> None:
        if any(cell is not MISSING for cell in cells):
            beside = [Cell("" if baseline is None else f"{baseline:.3f}")] if baselines else []
            rows.append([Cell(label), *beside, *cells])

    def add_scores(stage: int) -> None:
        trained = run.record.stages[stage - 1].tasks if stage else []
        for task in dict.fromkeys([*trained, *run.columns]):
            name = f"{task} ({spoken(study.tasks[task].metric)})" if len(kinds) > 1 else task
            cells = [score_cell(report.score(method, sequence, stage, task)) for method in methods]
            add(_after(run, name, stage), baselines.get(task), cells)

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
        add(
            "runs done",
            None,
            [_runs_cell([r for r in m.runs if r in sequence.runs]) for m in methods],
        )
    score = spoken(kinds.pop()).capitalize() if len(kinds) == 1 else "Score"
    return Table(
        f"{score} after each stage{report.title_suffix(sequence)}",
        ["", *(["majority"] if baselines else []), *(method.name for method in methods)],
        rows,
        "With 95% intervals."
        + (" Majority is always giving the commonest answer." if baselines else ""),
    )


def _after(run: Trajectory, task: str, stage: int) -> str:
    return f"{task} after {run.stage_name(stage)}" if stage else f"{task}, untrained"


def _perplexity_label(run: Trajectory, text: str, stage: int) -> str:
    name = "perplexity" if len(run.texts) <= 1 else f"perplexity of {text}"
    if stage in (0, run.last):
        return f"{'final' if stage else 'initial'} {name}"
    return _after(run, name, stage)


def _runs_cell(runs: Runs) -> Cell:
    statuses = Counter(run.info.status for run in runs)
    lost = [f"{count} {status}" for status, count in statuses.items() if status != "done"]
    return Cell(f"{statuses['done']} of {statuses.total()}", ", ".join(lost))


def metrics_table(report: Report) -> Table:
    methods, metrics = report.study.leading, report.study.metrics
    rows = [
        [Cell(spoken(name)), *(metric_cell(name, metrics[m.name][name]) for m in methods)]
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
    """Methods x orders, as papers print it."""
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
            f"In order {order}, {listed([m.name for m in sequence.methods])} trained "
            f"{' > '.join(report.stage_names(sequence))}."
            for sequence in study.sequences
            if sequence.order == order and sequence.is_custom and sequence.methods
        ]
    has_seeds = len({run.info.seed for run in study.runs}) > 1
    spread = (
        "Mean and standard deviation over seeds." if has_seeds else "One seed, so no deviation."
    )
    for name in ("average_score", "forgetting"):
        yield Table(
            f"{spoken(name).capitalize()} by task order",
            ["method", *(f"order {order}" for order in study.orders), "mean"],
            [
                [Cell(method.name), *(cell(method, order, name) for order in (*study.orders, None))]
                for method in study.leading
            ],
            " ".join([spread, *key]),
        )


def sweep_tables(report: Report) -> Iterator[Table]:
    study = report.study
    names = ["learning_score", "average_score", "forgetting"]
    names += ["perplexity_ratio"] if report.manifest.texts else []
    for pick in report.results.picks:
        rows = []
        for method in study.sweeps[pick.family]:
            dev = pick.dev_scores[method.name]
            rows.append(
                [
                    Cell(method.name, "picked" if method.name == pick.method else ""),
                    Cell("-", _runs_cell(method.runs).detail)
                    if dev is None
                    else Cell(f"{dev:.3f}"),
                    *(metric_cell(name, study.metrics[method.name][name]) for name in names),
                ]
            )
        note = (
            f"Dev is the {spoken(pick.metric)} on held-out training rows, which decides the pick."
        )
        yield Table(
            f"The sweep of {pick.family}", ["method", "dev", *map(spoken, names)], rows, note
        )


def published_tables(report: Report) -> Iterator[Table]:
    study, paper = report.study, published_for(report.study)
    if not paper or not study.orders:
        return
    sequence = study.sequences[0]
    ours = {column_of(method): method for method in reversed(sequence.methods)}
    tasks = list(dict.fromkeys(name for name, _, _ in paper.rows[1:-1]))
    is_same_sequence = not sequence.is_custom and sequence.reference.info.tasks == tasks

    def cell(column: tuple[str, int], name: str, stage: int, published: float) -> Cell:
        method, found = ours.get(column), None
        if method and is_same_sequence:
            found = (report.score if name in tasks else report.perplexity)(
                method, sequence, stage, name
            )
        shown = score_cell(found) if name in tasks else magnitude_cell(found)
        return Cell(shown.text, f"paper {published:.2f}")

    rows = []
    for name, stage, values in paper.rows:
        label = f"{name} after {tasks[stage - 1]}"
        if name not in tasks:
            label = f"{'final' if stage else 'initial'} perplexity"
        cells = (
            cell(c, name, stage, value) for c, value in zip(paper.columns, values, strict=True)
        )
        rows.append([Cell(label), *cells])
    title, note = f"Beside the published results for {paper.title}", f"Published in {paper.source}."
    if paper.differences:
        title += " (NOT THE SAME SET-UP)"
        note = f"This run differs from the paper's in {listed(paper.differences)}. {note}"
    yield Table(title, ["", *(f"{adapter}-{rank}" for adapter, rank in paper.columns)], rows, note)


def measures_table(report: Report, sequence: StageSequence) -> Table:
    """Macro-F1, balanced accuracy and a task's further scores, when learned and at the end."""
    run, methods = sequence.reference, sequence.methods
    rows = []
    for task in run.columns:
        for stage in dict.fromkeys([run.stage_number("learned", task), run.last]):
            found = [report.measures(method, sequence, stage, task) for method in methods]
            for name in dict.fromkeys(name for measures in found for name in list(measures)[1:]):
                label = Cell(_after(run, task, stage), spoken(name))
                rows.append([label, *(score_cell(measures.get(name)) for measures in found)])
    header = ["", *(method.name for method in methods)]
    return Table(f"Macro-F1 and other measures{report.title_suffix(sequence)}", header, rows)
