"""The sentences and tables about a classifier that is kept up: its latest task and amendments."""

from curlora.experiment.analysis.latest_task import LatestTask, WorseClass
from curlora.experiment.report.report import Report
from curlora.findings.wording import describe_interval, format_count, format_signed, join_words
from curlora.render.tables import Cell, ReportTable, score_cell

_CLASSES_NAMED = 3


def describe_latest_task(report: Report) -> list[str]:
    """Return sentences on whether the leading method is better than before its latest task."""
    leader = _leader(report)
    if not leader:
        return []
    method, latest = leader
    low, high = latest.change.interval or (0, 0)
    verdict = "not detectably better or worse"
    if low > 0 or high < 0:
        verdict = "better" if low > 0 else "worse"
    amount = describe_interval(latest.change.value, latest.change.interval, "points")
    text = (
        f"On the {format_count(latest.rows, 'held-out row')} of {latest.task}, {method} is "
        f"{verdict} than it was after {latest.previous}: {latest.after:.3f} against "
        f"{latest.before:.3f} ({amount})."
    )
    if latest.new_class_rows:
        text += f" New classes have {latest.new_class_rows:,} of those rows."
    if not latest.worse:
        return [f"{text} No class got worse."]
    named = [
        f'"{each.name}" ({each.before:,} to {each.after:,} of {each.rows:,} right, confused with '
        f'"{next(iter(each.confused_with))}")'
        for each in latest.worse[:_CLASSES_NAMED]
    ]
    more = len(latest.worse) - len(named)
    if more:
        named.append(f"{more:,} more")
    return [f"{text} On all held-out rows so far, these classes got worse: {join_words(named)}."]


def latest_task_tables(report: Report, classes: int) -> list[ReportTable]:
    """Return a table of each method before and after the latest task, and one of worse classes.

    Args:
        report: The report.
        classes: The most classes to list.
    """
    leader = _leader(report)
    if not leader:
        return []
    method, latest = leader
    rows = [
        [
            *map(Cell, (result.method, f"{found.before:.3f}", f"{found.after:.3f}")),
            score_cell(found.change),
        ]
        for result in report.results.methods
        if (found := result.latest_task)
    ]
    header = ["method", f"after {latest.previous}", "now", "change"]
    worse = list(map(_class_row, latest.worse[:classes]))
    return [
        ReportTable(f"Accuracy on {latest.task}", header, rows if len(rows) > 1 else []),
        ReportTable(
            f"Classes that got worse with {latest.task}, for {method}",
            ["class", "confused with", "rows", "right before", "right now", "change"],
            worse if len(worse) > _CLASSES_NAMED else [],
            "On the held-out rows of all tasks so far. A change of a row or two is often chance.",
            labels=2,
        ),
    ]


def amendments_table(report: Report) -> ReportTable:
    """Return a table of what `curlora amend` has done to the folder, oldest first."""
    rows = [
        [Cell(each.date), Cell(each.tasks[-1]), Cell(" ".join(each.sentences()))]
        for each in report.manifest.amendments
    ]
    note = "Earlier stages were amended too. All scores are on the corrected classes and rows."
    return ReportTable("Amendments", ["date", "after", "change"], rows, note, labels=3)


def _leader(report: Report) -> tuple[str, LatestTask] | None:
    """Return the name and the result of `ridge` or, without that, of the most accurate method."""
    found = []
    for method in report.study.main_methods:
        latest = report.result(method).latest_task
        if latest:
            found.append((method.done[0].info.is_ridge, latest.after, method.name, latest))
    return max(found, key=lambda each: each[:2])[2:] if found else None


def _class_row(worse: WorseClass) -> list[Cell]:
    """Return the cells about one class that got worse."""
    others = ", ".join(f"{name} ({count})" for name, count in [*worse.confused_with.items()][:2])
    counts = (f"{count:,}" for count in (worse.rows, worse.before, worse.after))
    change = format_signed(worse.after - worse.before, 0)
    return list(map(Cell, (worse.name, others, *counts, change)))
