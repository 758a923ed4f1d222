"""Build a report's score tables: by stage, by metric, by class, by task order and by sweep."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from operator import methodcaller
from statistics import fmean, stdev

from curlora.experiment.analysis.diagnosis import majority_class
from curlora.experiment.analysis.metrics import DEFINITIONS
from curlora.experiment.analysis.study import MethodRuns, StageSequence
from curlora.experiment.report.head_tables import classes_seen_tables, loss_parts_table
from curlora.experiment.report.published import published_tables
from curlora.experiment.report.report import Report
from curlora.experiment.report.upkeep import amendments_table, latest_task_tables
from curlora.findings.wording import join_words
from curlora.render.tables import (
    MISSING,
    PLUS_MINUS,
    WITH_INTERVALS,
    Cell,
    ReportTable,
    display_name,
    magnitude_cell,
    metric_cell,
    score_cell,
)
from curlora.stats.intervals import by_seed, estimate_perplexity, estimate_proportion, estimate_sum
from curlora.stats.paired import Runs, Trajectory
from curlora.store.run_records import BARE

_SCREEN_ROWS = 20


def main_tables(
    report: Report,
    *,
    every_order: bool = True,
    spread: str = "interval",
    classes: int = 100,
    is_brief: bool = False,
) -> list[ReportTable]:
    """Return the tables that every format shows.

    Args:
        report: The report.
        every_order: Whether task orders after the first have their tables too.
        spread: "interval", or "sd" for the mean and standard deviation over seeds.
        classes: The most classes to list.
        is_brief: Leave out what would fill a terminal, where another table sums it up.
    """
    orders = list(report.study.orders)
    if not every_order:
        orders = orders[:1]
    sequences = [sequence for sequence in report.study.sequences if sequence.order in orders]
    tables = [
        *latest_task_tables(report, classes),
        amendments_table(report),
        *(table for sequence in sequences for table in classes_seen_tables(report, sequence)),
        *(_abridge(report, sequence_table(report, sequence), is_brief) for sequence in sequences),
        metrics_table(report),
        loss_parts_table(report, is_brief),
        class_table(report, classes),
        *order_tables(report),
        *sweep_tables(report),
        *published_tables(report),
    ]
    return [t.with_deviations() if spread == "sd" else t for t in tables if t.rows]


def _abridge(report: Report, table: ReportTable, is_brief: bool) -> ReportTable:
    """Return a long table of scores by stage with only its last stage, perplexities and run counts.

    The table is unchanged unless `is_brief` is set and a table of accuracy over all classes seen
    already sums up the earlier stages.
    """
    if not (is_brief and report.growing_heads and len(table.rows) > _SCREEN_ROWS):
        return table
    run = report.study.sequences[0].reference
    kept = (f" after {run.stage_name(run.last)}", "perplexity", "runs done")
    rows = [row for row in table.rows if row[0].text.endswith(kept)]
    return replace(table, rows=rows, note=f"{table.note} report.html has the earlier stages.")


def sequence_table(report: Report, sequence: StageSequence) -> ReportTable:
    """Return a table of task scores and perplexities after each stage of `sequence`.

    It has a column for each method, like the paper's table.
    """
    study = report.study
    run = sequence.reference
    methods = sequence.methods
    metric_names = {task.metric for task in study.tasks.values()}
    baselines = {t.name: top[1] for t in study.tasks.values() if (top := majority_class(t))}
    rows = []

    def add(label: str, baseline: float | None, cells: list[Cell]) -> None:
        if any(cell is not MISSING for cell in cells):
            row = [Cell(label)]
            if baselines:
                row.append(Cell("" if baseline is None else f"{baseline:.3f}"))
            rows.append([*row, *cells])

    def add_scores(stage: int) -> None:
        trained = run.record.stages[stage - 1].tasks if stage else []
        for task in dict.fromkeys([*trained, *run.all_tasks]):
            name = (
                f"{task} ({display_name(study.tasks[task].metric)})"
                if len(metric_names) > 1
                else task
            )
            cells = [score_cell(report.score(method, sequence, stage, task)) for method in methods]
            add(_row_label(run, name, stage), baselines.get(task), cells)

    def add_perplexities(stage: int) -> None:
        for text in run.texts:
            cells = [magnitude_cell(report.perplexity(m, sequence, stage, text)) for m in methods]
            add(_perplexity_label(report, run, text, stage), None, cells)

    for text in run.texts:
        bare = [estimate_perplexity(sequence.runs_of(m), text, BARE) for m in methods]
        add(_perplexity_label(report, run, text, BARE), None, list(map(magnitude_cell, bare)))
    for task in run.all_tasks:
        scores = (by_seed(sequence.runs_of(m), methodcaller("score", task, BARE)) for m in methods)
        mean = (
            estimate_proportion
            if study.is_proportion(task)
            else lambda seeds: estimate_sum([seeds])
        )
        bare = [mean(each) if each else None for each in scores]
        add(f"{task}, bare model", baselines.get(task), list(map(score_cell, bare)))
    add_perplexities(0)
    add_scores(0)
    for stage in range(1, run.last + 1):
        add_scores(stage)
        add_perplexities(stage)
    if rows and any(method.done != method.runs for method in methods):
        planned = ([run for run in method.runs if run in sequence.runs] for method in methods)
        add("runs done", None, [_runs_cell(runs) for runs in planned])
    score = display_name(metric_names.pop()).capitalize() if len(metric_names) == 1 else "Score"
    header = ["", "majority"] if baselines else [""]
    header += [method.name for method in methods]
    note = WITH_INTERVALS
    started = [method.name for method in methods if method.runs[0].has_start]
    if started:
        note += f" For {join_words(started)}, untrained and initial mean the starting adapter."
    if baselines:
        note += " Majority is always giving the commonest answer."
    return ReportTable(
        f"{score} after each stage{report.title_suffix(sequence)}", header, rows, note
    )


def measures_table(report: Report, sequence: StageSequence) -> ReportTable:
    """Return a table of each task's secondary measures, just after its training and at the end.

    These are macro-F1, balanced accuracy and any other measure besides the task's metric.
    """
    run = sequence.reference
    methods = sequence.methods
    rows = []
    for task in run.all_tasks:
        for stage in dict.fromkeys([run.stage_number("learned", task), run.last]):
            found = [report.measures(m, sequence, stage, task, is_text=False) for m in methods]
            for name in dict.fromkeys(name for measures in found for name in list(measures)[1:]):
                label = Cell(_row_label(run, task, stage), display_name(name))
                rows.append([label, *(score_cell(measures.get(name)) for measures in found)])
    header = ["", *(method.name for method in methods)]
    return ReportTable(f"Macro-F1 and other measures{report.title_suffix(sequence)}", header, rows)


def metrics_table(report: Report) -> ReportTable:
    """Return a table of each method's continual-learning metrics, without those that none has."""
    methods = report.study.main_methods
    metrics = report.study.metrics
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
    texts = report.manifest.texts
    if len(texts) > 1:
        note += f" The ratios are those of the first text, {texts[0].name}."
    return ReportTable("Metrics", ["", *(method.name for method in methods)], rows, note)


def class_table(report: Report, most: int) -> ReportTable:
    """Return a table of at most `most` classes that lost rows, largest fall in recall first."""
    methods = report.study.main_methods
    found = [(m.name, each) for m in methods for each in report.classes(m) if each.lost]
    found.sort(key=lambda pair: round(pair[1].change.value, 9))
    rows = []
    for method, each in found[:most]:
        answers = [f"{name} ({_mean_count(count)})" for name, count in each.went_to.items()]
        others = answers[1:2]
        if len(answers) > 2:
            others.append("...")
        went_to = Cell(answers[0], ", ".join(others))
        counts = map(_mean_count, (each.rows, each.lost, each.gained))
        numbers = (f"{each.before:.3f}", f"{each.after:.3f}", *counts)
        rows.append([Cell(f"{each.task}: {each.name}"), Cell(method), went_to, *map(Cell, numbers)])
    header = ["class", "method", "lost to", "recall before", "recall after"]
    note = "From just after a task's training, or else its first score, to the end."
    if any(len(method.done) > 1 for method in methods):
        note += " Counts are means over the runs."
    if len(found) > most:
        note += f" {len(found) - most} more are in results.json."
    title = "Classes that lost rows, worst first"
    return ReportTable(title, [*header, "rows", "lost", "gained"], rows, note, labels=3)


def _mean_count(count: float) -> str:
    """Format a mean count with one decimal, or with none if that would be ".0"."""
    return f"{count:,.1f}".removesuffix(".0")


def order_tables(report: Report) -> Iterator[ReportTable]:
    """Yield tables of the average score and of forgetting, by method and task order.

    Each cell has the mean and standard deviation over seeds. With one order, there is no table.
    """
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
    note = " ".join([spread, *key])
    orders = (*study.orders, None)  # None is the column for the mean over all orders
    header = ["method", *(f"order {order}" for order in study.orders), "mean"]
    for name in ("average_score", "forgetting"):
        rows = [[Cell(m.name), *(cell(m, o, name) for o in orders)] for m in study.main_methods]
        yield ReportTable(f"{display_name(name).capitalize()} by task order", header, rows, note)


def sweep_tables(report: Report) -> Iterator[ReportTable]:
    """Yield a table of each setting's held-out score and metrics, for each sweep with a pick."""
    study = report.study
    names = ["learning_score", "average_score", "forgetting"]
    if report.manifest.texts:
        names.append("perplexity_ratio")
    for pick in report.results.picks:
        rows = []
        for method in study.sweeps[pick.family]:
            dev = pick.dev_scores[method.name]
            metrics = study.metrics[method.name]
            label = Cell(method.name, "picked" if method.name == pick.method else "")
            score = Cell("-", _runs_cell(method.runs).detail) if dev is None else Cell(f"{dev:.3f}")
            rows.append([label, score, *(metric_cell(n, metrics[n]) for n in names)])
        metric = display_name(pick.metric)
        header = ["method", "dev", *map(display_name, names)]
        note = f"Dev is the {metric} on held-out training rows, which decides the pick."
        yield ReportTable(f"The sweep of {pick.family}", header, rows, note)


def _row_label(run: Trajectory, task: str, stage: int) -> str:
    """Return the label of a task's row, such as "sst2 after mrpc" or "sst2, untrained"."""
    return f"{task} after {run.stage_name(stage)}" if stage else f"{task}, untrained"


def _perplexity_label(report: Report, run: Trajectory, text: str, stage: int) -> str:
    """Return the label of a text's perplexity row at a stage, such as "final perplexity"."""
    name = report.perplexity_name
    if len(run.texts) > 1:
        name += f" of {text}"
    if stage == BARE:
        return f"{name}, bare model"
    if stage in (0, run.last):
        return f"{'final' if stage else 'initial'} {name}"
    return _row_label(run, name, stage)


def _runs_cell(runs: Runs) -> Cell:
    """Return a cell that counts the finished runs, such as "2 of 3", with the others' statuses."""
    statuses = Counter(run.info.status for run in runs)
    lost = [f"{count} {status}" for status, count in statuses.items() if status != "done"]
    return Cell(f"{statuses['done']} of {statuses.total()}", ", ".join(lost))
