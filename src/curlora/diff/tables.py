"""Put a diff into tables, for every output format."""

import math
from collections.abc import Iterator

from rich.filesize import decimal

from curlora.diff.results import (
    CheckResult,
    Diff,
    ModelDiff,
)
from curlora.diff.summary import change_of, focus, format_interval, format_nats, is_notable
from curlora.findings.wording import format_signed, join_words
from curlora.render.tables import MISSING, Cell, ReportTable
from curlora.stats.intervals import Estimate
from curlora.stats.paired import PROPORTIONS

_BRIEF_CHECKS = 4
_BRIEF_CLASSES = 10


def diff_tables(diff: Diff, is_brief: bool = False) -> list[ReportTable]:
    """Return the tables of a diff. If `is_brief`, only those that the terminal has room for."""
    shown = [focus(diff)] if is_brief else diff.models[::-1]
    overview = _deployments_table if diff.models[0].deployment else _overview_table
    tables = [overview(diff)] if len(diff.models) > 1 else []
    for model in shown:
        tables.append(_checks_table(model, is_brief))
        tables.append(_classes_table(model, _BRIEF_CLASSES if is_brief else None))
        if not is_brief:
            tables += _drift_tables(model)
    return [table for table in tables if table.rows]


def _verdict_text(check: CheckResult) -> str:
    """Return the words for a check's verdict column, such as "FELL" or "too few rows to tell"."""
    change = change_of(check)
    if change.verdict in ("higher", "lower"):
        return "rose" if change.verdict == "higher" else "FELL"
    if not check.base_can:
        return "the base cannot do it"
    words = {
        "maybe higher": "may have risen",
        "maybe lower": "may have fallen",
        "untested": "untested",
    }
    if change.verdict == "not detectable" and check.change.interval:
        worst = -check.change.interval[0]
        if change.scale == "points" and 0 < worst < 0.25:
            return f"no fall above {math.ceil(100 * worst)} points"
        return "too few rows to tell"
    return words.get(change.verdict) or change.bound


def _checks_table(model: ModelDiff, is_brief: bool) -> ReportTable:
    """Return the table of a model's tasks and then its checks, each with the worst change first.

    If `is_brief`, it has only the tasks, the benchmarks and the worst of the checks that fell.
    """
    order = sorted(model.checks, key=lambda c: (c.kind != "task", not c.base_can, c.change.value))
    note = ""
    if is_brief:
        order = [check for check in order if is_notable(check)]
        more = [check for check in order if check.kind == "check"][_BRIEF_CHECKS:]
        order = [check for check in order if check not in more]
        if more:
            note = f"It is also lower on {join_words([check.name for check in more])}."
    header = ["", "verdict", *model.sides, "change", "interval", "lost", "gained", "rows"]
    rows = [_check_row(check) for check in order]
    return ReportTable(f"{model.name} against the {model.sides[0]}", header, rows, note, labels=2)


def _check_row(check: CheckResult) -> list[Cell]:
    """Return the cells of one check's row in `_checks_table`."""

    def format_change(value: float) -> str:
        if check.metric in PROPORTIONS:
            return format_signed(100 * value, 0 if check.rows < 200 else 1)
        return format_signed(value, 2)

    digits = 2 if check.rows < 200 else 3
    texts = [
        f"{check.name} (task)" if check.kind == "task" else check.name,
        _verdict_text(check),
        f"{check.base:.{digits}f}",
        f"{check.tuned:.{digits}f}",
        format_change(check.change.value),
        " to ".join(map(format_change, check.change.interval or ())),
        f"{check.lost:,}",
        f"{check.gained:,}",
        f"{check.rows:,}",
    ]
    return [Cell(text) for text in texts]


def _classes_table(model: ModelDiff, most: int | None) -> ReportTable:
    """Return the table of a classifier's recall by class, worst first, with up to `most` rows."""
    rows = []
    for each in model.classes[:most]:
        name = f"{each.task}: {each.name}" if len(model.tasks) > 1 else each.name
        went_to = next((f"{name} ({count:,})" for name, count in each.went_to.items()), "")
        verdict = _verdict_text(each) if each.base_can else "new"
        numbers = (f"{each.base:.2f}", f"{each.tuned:.2f}", f"{each.lost:,}", f"{each.gained:,}")
        rows.append([*map(Cell, (name, verdict, went_to, *numbers, f"{each.rows:,}"))])
    header = ["class", "verdict", "lost to", "base", "tuned", "lost", "gained", "rows"]
    note = "The verdicts are corrected for the number of classes."
    more = len(model.classes) - len(rows)
    if more:
        note += f" report.html has {more:,} more."
    return ReportTable(
        f"Recall of {model.name} by class, worst first", header, rows, note, labels=3
    )


def _task_names(diff: Diff) -> list[str]:
    return list(dict.fromkeys(task.name for model in diff.models for task in model.tasks))


def _task_scores(model: ModelDiff, tasks: list[str]) -> list[str]:
    """Return a model's score on each of these tasks, or "-" where it has none."""
    scores = {task.name: f"{task.tuned:.2f}" for task in model.tasks}
    return [scores.get(task, "-") for task in tasks]


def _overview_table(diff: Diff) -> ReportTable:
    """Return a table with a row for each checkpoint: its status, task scores and drift."""
    tasks = _task_names(diff)
    rows = []
    for model in diff.models:
        drift = model.main_drift
        cells = [model.name, model.status, *_task_scores(model, tasks)]
        cells.append(format_nats(drift.kl.value) if drift else "-")
        cells.append("-" if not drift or drift.collapsed is None else f"{drift.collapsed:.0%}")
        cells.append(str(len(model.damaged)) if model.checks else "-")
        rows.append(list(map(Cell, cells)))
    return ReportTable(
        "Each checkpoint",
        ["", "status", *tasks, "drift", "collapsed", "checks fallen"],
        rows,
        labels=2,
    )


def _deployments_table(diff: Diff) -> ReportTable:
    """Return the table of size against damage, with the smallest file first and servers last."""
    tasks = _task_names(diff)
    rows = []
    for model in diff.models:
        assert model.deployment
        size, drift = model.deployment.size, model.main_drift
        cells = [model.name, model.status, decimal(size) if size else "-"]
        cells += _task_scores(model, tasks)
        cells.append(format_nats(drift.kl.value) if drift else "-")
        cells.append(f"{drift.same_top_token.value:.0%}" if drift else "-")
        cells.append(str(len(model.damaged)) if model.checks else "-")
        rows.append((size or math.inf, list(map(Cell, cells))))
    rows.sort(key=lambda row: row[0])
    header = ["", "status", "size", *tasks, "drift", "same top token", "checks fallen"]
    return ReportTable("Size against damage", header, [cells for _, cells in rows], labels=2)


def _drift_tables(model: ModelDiff) -> Iterator[ReportTable]:
    """Yield the table of a model's drift on each source, and on each topic of the prompts."""
    rows = []
    for found in model.drift:
        figures = map(_estimate_cell, (found.kl, found.first_token_kl, found.same_top_token))
        rows.append([Cell(found.source, f"{found.tokens:,} tokens"), *figures])
        rows += [
            [Cell(f"{found.source}: {t}"), _estimate_cell(kl), MISSING, MISSING]
            for t, kl in found.by_topic.items()
        ]
    slight, far = model.drift_limits
    note = (
        f"Drift is the mean KL divergence from the {model.sides[0]} model's next token, in nats, "
        f"with a 95% interval. Up to {slight:.2g} counts as close, and above {far:.2g} as broken."
    )
    yield ReportTable(
        f"Drift of {model.name}", ["", "drift", "first token", "same top token"], rows, note
    )


def _estimate_cell(found: Estimate) -> Cell:
    return Cell(format_nats(found.value), format_interval(found))
