"""Put a repair into sentences and a table, for the terminal and for the model's card."""

from collections.abc import Iterator

from rich.console import Console

from curlora.diff.results import CheckResult, ModelDiff
from curlora.diff.summary import describe_sound_checks, format_nats
from curlora.diff.terminal import print_evidence, print_findings
from curlora.render.tables import MISSING, Cell, ReportTable, display_name
from curlora.render.terminal import print_sentence, print_table
from curlora.repair.results import KEPT, Repair, TaskResult


def describe_outcome(repair: Repair) -> str:
    """Return a sentence that says whether the repair succeeded, failed or was not needed."""
    if repair.problems:
        return f"{repair.before.name} is not repaired: {'; '.join(repair.problems)}."
    if (repair.scale, repair.steps) == (1, 0):
        return f"{repair.before.name} is intact, and needs no repair."
    if repair.tasks:
        return f"{repair.before.name} is repaired."
    return f"{repair.before.name} is intact again. Without --task, what it kept is unknown."


def what_was_done(repair: Repair) -> str:
    """Return a sentence that says how the update was scaled, and for how long it was trained."""
    if repair.steps:
        return (
            f"Its update was multiplied by {repair.scale:g}, and then trained for {repair.steps} "
            "steps: towards the fine-tune on its task's prompts, and towards the base on other "
            "requests."
        )
    if repair.scale == 1:
        return "Its weights are unchanged."
    return f"Its update was multiplied by {repair.scale:g}, and nothing was trained."


def describe_task(task: TaskResult) -> str:
    """Return a sentence that says how much of its gain on a task the repaired model keeps."""
    if task.after - task.before > 2 * task.standard_error + 1e-6:
        return (
            f"On {task.name} it rose from {task.before:.2f} to {task.after:.2f}, over "
            f"{task.rows:,} held-out rows."
        )
    kept = task.gain_kept
    if kept is None:
        return f"On {task.name} the fine-tune was no better than the base. Is that the right task?"
    doubt = f", which so few cannot tell from {KEPT:.0%}" if task.is_kept and kept < KEPT else ""
    return (
        f"It keeps {kept:.0%} of its gain on {task.name}, over {task.rows:,} held-out rows{doubt} "
        f"({task.lost:,} lost, {task.gained:,} gained)."
    )


def repair_table(repair: Repair) -> ReportTable:
    """Return the table of task scores, drift and checks for the base, before and after."""
    rows = [
        [
            Cell(f"{task.name} ({display_name(task.metric)})"),
            *_score_cells(task.base, task.before, task.after),
        ]
        for task in repair.tasks
    ]
    names = ("drift", "drift on the first token", "collapsed answers")
    figures = zip(names, _drift_cells(repair.before), _drift_cells(repair.after), strict=True)
    rows += [[Cell(name), MISSING, before, after] for name, before, after in figures]
    earlier = {check.name: check for check in repair.before.checks}
    for check in repair.after.checks:
        if check.base_can and (check.name in earlier or check.is_damaged):
            before = _check_cell(earlier[check.name]) if check.name in earlier else MISSING
            rows.append([Cell(check.name), *_score_cells(check.base), before, _check_cell(check)])
    return ReportTable("Before and after", ["", "base", "before", "after"], rows)


def _check_cell(check: CheckResult) -> Cell:
    """Return a cell with a model's score on a check, after "FELL" if the check is damaged."""
    prefix = "FELL " if check.is_damaged else ""
    return Cell(f"{prefix}{check.tuned:.2f}")


def _score_cells(*values: float) -> Iterator[Cell]:
    return (Cell(f"{value:.2f}") for value in values)


def _drift_cells(model: ModelDiff) -> list[Cell]:
    """Return three cells: mean drift, first-token drift, and the share of collapsed answers."""
    drift = model.main_drift
    if not drift:
        return [MISSING] * 3
    nats = (format_nats(each.value) for each in (drift.kl, drift.first_token_kl))
    return [*map(Cell, nats), Cell(f"{drift.collapsed or 0:.0%}")]


def show_repair(console: Console, repair: Repair) -> None:
    """Print whether a repair succeeded, what was done, the before/after table and any findings."""
    print_sentence(console, describe_outcome(repair), style="bold")
    for sentence in (what_was_done(repair), *map(describe_task, repair.tasks)):
        print_sentence(console, sentence)
    print_table(console, repair_table(repair))
    if sound := describe_sound_checks(repair.after):
        console.print()
        print_sentence(console, sound)
    print_evidence(console, [(r.cause, r.detail, r.examples) for r in repair.evidence])
    shown = {reason.cause for reason in repair.evidence}
    print_findings(console, [each for each in repair.findings if each.code not in shown])
