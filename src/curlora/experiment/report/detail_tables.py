"""Build the HTML page's detail: every test, the forgotten examples, the cost and provenance."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from curlora.experiment.analysis.changes import change_of
from curlora.experiment.analysis.comparisons import ALL_PAIRS_UP_TO, Comparison, Question
from curlora.experiment.analysis.study import MethodRuns
from curlora.experiment.report.report import Report
from curlora.progress import duration
from curlora.render.provenance import format_setting, listing_table, model_and_data_tables
from curlora.render.tables import (
    MISSING,
    Cell,
    ReportTable,
    display_name,
    magnitude_cell,
    score_cell,
)
from curlora.store.manifest import TaskInfo

_LOST_EXAMPLES = 5
_QUESTIONS: dict[Question, tuple[str, str]] = {
    "learning": ("Learning: each method against the controls", ""),
    "retention": ("Forgetting: each task at the end against just after its training", "earlier"),
    "perplexity": ("Perplexity: the end against the untrained model", "untrained"),
    "methods": ("Each method against the others", ""),
}
"""Each question's title, and what "against" says when a method is compared with itself."""


@dataclass(frozen=True)
class Flips:
    """The rows of one task that changed between just after its training and the end.

    Args:
        runs: How many runs were compared.
        lost: How many rows went from right to wrong, in the average run.
        gained: How many went from wrong to right, in the average run.
        examples: The rows lost in most runs, as (id, text, gold, answer, runs that lost it).
    """

    runs: int
    lost: float
    gained: float
    examples: list[tuple[str, str | None, str, str, int]]


def comparison_tables(report: Report) -> Iterator[ReportTable]:
    """Yield a table of the paired tests' verdicts, estimates and p-values for each question."""

    def row(test: Comparison, itself: str) -> list[Cell]:
        on = test.task or display_name(test.measure)
        change = change_of(test, report.study)
        doubt = change.doubt if change.test.verdict == "not detectable" else ""
        these = Cell(change.test.verdict, doubt)
        cells = [*map(Cell, (test.method, test.against or itself, on)), these, Cell(test.verdict)]
        for found, p in ((part.estimate, part.p_adjusted) for part in (change.test, test)):
            cells.append(
                magnitude_cell(found) if test.is_ratio else score_cell(found, is_change=True)
            )
            if p is None:
                cells.append(MISSING)
            else:
                cells.append(Cell("<0.001" if p < 0.001 else f"{p:.3f}"))
        return cells

    header = ["method", "against", "on", "these runs", "the method"]
    header += ["in these runs", "corrected p", "over seeds", "corrected p"]
    are_many = sum(bool(method.done) for method in report.study.main_methods) > ALL_PAIRS_UP_TO
    note = f"With over {ALL_PAIRS_UP_TO} methods, each is compared with the best one only."
    for question, (title, itself) in _QUESTIONS.items():
        rows = [row(c, itself) for c in report.results.comparisons if c.question == question]
        if rows:
            has_note = are_many and question == "methods"
            yield ReportTable(title, header, rows, note if has_note else "", labels=5)


def lost_examples(report: Report, method: MethodRuns) -> dict[str, Flips]:
    """Return, by task, the rows that a method got right just after training and wrong at the end.

    Only tasks that are scored between 0 and 1, and that lost at least one row, are included.
    """
    inputs = report.study.records.inputs
    by_task = {}
    for task in report.manifest.tasks:
        if report.study.is_proportion(task.name):
            flips = _flips(method, task, inputs.get(task.name, {}))
            if flips:
                by_task[task.name] = flips
    return by_task


def cost_table(report: Report) -> ReportTable:
    """Return a table of each method's parameters, training time and training tokens per run.

    A method that was trained elsewhere has no row.
    """
    by_id = {run.id: run for run in report.results.runs}
    rows = []
    for method in report.study.methods:
        runs = [by_id[run.info.id] for run in method.shown]
        runs = [run for run in runs if run.cost.adapter_parameters is not None]
        if not runs:
            continue
        trainable = runs[0].trainable_parameters
        processes = max(run.cost.processes for run in runs)
        shared = f"on {processes} processes" if processes > 1 else ""
        cells = [
            MISSING if trainable is None else Cell(f"{trainable:,}"),
            Cell(f"{max(run.cost.adapter_parameters or 0 for run in runs):,}"),
            Cell(duration(fmean(run.cost.train_seconds for run in runs)), shared),
            Cell(f"{fmean(run.cost.train_tokens for run in runs):,.0f}"),
        ]
        rows.append([Cell(method.name, "" if method.done else "so far"), *cells])
    header = ["method", "trainable parameters", "stored parameters", "training time", "tokens"]
    return ReportTable("Cost of one run", header, rows, "Heads and padding are not counted.")


def provenance_tables(report: Report) -> list[ReportTable]:
    """Return the tables needed to repeat the runs: the model, versions, data and settings."""
    manifest = report.manifest
    tasks = {t.name: {"format": t.format, "metric": t.metric} | t.settings for t in manifest.tasks}
    tables = [
        *model_and_data_tables(manifest),
        listing_table(
            "Tasks", {name: format_setting(settings) for name, settings in tasks.items()}
        ),
        *(
            listing_table(f"Settings of {m.name}", _method_settings(m))
            for m in report.study.methods
        ),
    ]
    return [table for table in tables if table.rows]


def _flips(method: MethodRuns, task: TaskInfo, texts: dict[str, str]) -> Flips | None:
    """Count a task's rows that flipped between right and wrong from its training to the end.

    A row is right if it scores 1. `texts` holds the stored input of each example, by id. Return
    None if no row went from right to wrong.
    """
    lost: Counter[str] = Counter()
    answers = {}
    gained = compared = 0
    for run in method.shown:
        before, after = run.rows(task.name, "learned"), run.rows(task.name, "final")
        if not before or not after or before is after:
            continue
        rows = after.rows
        was_right, is_right = before.rows.scores == 1, after.rows.scores == 1
        compared += 1
        gained += int((is_right & ~was_right).sum())
        for index in (was_right & ~is_right).nonzero()[0]:
            lost[rows.examples[index]] += 1
            answers[rows.examples[index]] = rows.gold[index], rows.predictions[index]
    if not lost:
        return None
    # Without fixed classes the answers are text too, so show them only if the inputs are stored.
    if not (task.classes or texts):
        answers = dict.fromkeys(answers, ("", ""))
    examples = [(k, texts.get(k), *answers[k], n) for k, n in lost.most_common(_LOST_EXAMPLES)]
    return Flips(compared, lost.total() / compared, gained / compared, examples)


def _method_settings(method: MethodRuns) -> dict[str, str]:
    """Return a method's settings as text by name. A value that all tasks share is given once."""
    settings = dict(method.settings)
    by_task: dict[str, dict[str, str]] = defaultdict(dict)
    training = settings.pop("training", {})
    for task, values in training.items():
        for key, value in values.items():
            by_task[key][task] = format_setting(value)
    found = {"seeds": format_setting(sorted({run.info.seed for run in method.runs}))}
    found |= {key: format_setting(value) for key, value in settings.items()}
    for key, shown in by_task.items():
        is_common = len(shown) == len(training) and len(set(shown.values())) == 1
        found[key] = next(iter(shown.values())) if is_common else format_setting(shown)
    return found
