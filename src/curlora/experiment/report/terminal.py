"""Print an experiment's report in the terminal."""

from functools import partial

from rich.console import Console

from curlora.experiment.report import summary
from curlora.experiment.report.next_steps import next_steps
from curlora.experiment.report.report import Report
from curlora.experiment.report.score_tables import main_tables
from curlora.findings.wording import group_findings
from curlora.render.terminal import (
    print_sentence,
    print_steps,
    print_table,
)

_EVIDENCE_LINES = 6
_CLASS_LINES = 6


def show(console: Console, report: Report, spread: str = "interval") -> None:
    """Print the summary, the tables of the first task order, the findings and the next steps.

    Args:
        console: Where to print.
        report: The report.
        spread: "interval", or "sd" for tables with the standard deviation over seeds.
    """
    _show_run(console, report, spread)
    print_steps(console, next_steps(report))


def _show_run(console: Console, report: Report, spread: str) -> None:
    """Print a report's summary, brief tables, findings and note, without the next steps."""
    say = partial(print_sentence, console)
    for sentence in summary.opening(report):
        say(sentence)
        console.print()
    for answer in summary.describe_methods(report):
        say((f"{answer.method}: ", "bold"), answer.text)
        console.print()
    say(" ".join(summary.list_caveats(report)))
    for table in main_tables(
        report, every_order=False, spread=spread, classes=_CLASS_LINES, is_brief=True
    ):
        print_table(console, table)
    for group in group_findings(report.results.findings):
        console.print()
        say(f"[{group.code}]", style="bold yellow")
        for line in group.evidence[:_EVIDENCE_LINES]:
            say(line, indent=2)
        more = len(group.evidence) - _EVIDENCE_LINES
        if more > 0:
            say(f"And {more} more, in report.html and results.json.", indent=2)
        say(group.remedy, indent=2, style="dim")
    if report.manifest.note:
        console.print()
        say(report.manifest.note)
