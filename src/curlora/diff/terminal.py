"""Print a diff in the terminal: one screen, about the last model. The page has the rest."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from curlora.diff.report import DiffReport
from curlora.diff.results import DiffFinding
from curlora.diff.summary import describe_model, describe_not_measured, describe_sound_checks
from curlora.diff.tables import diff_tables
from curlora.render.escaping import printable
from curlora.render.terminal import print_sentence, print_steps, print_table
from curlora.store.finding_records import Answers

_SHOWN_ROWS = 3


def show_diff(console: Console, report: DiffReport) -> None:
    """Print the verdict, the evidence for it, what was not looked at, and what to do next."""
    diff, model = report.diff, report.focus
    print_sentence(console, describe_model(model), style="bold")
    for sentence in report.details():
        print_sentence(console, sentence)
    print_evidence(console, list(report.evidence()), model.sides)
    for table in diff_tables(diff, is_brief=True):
        print_table(console, table)
    sentences = list(filter(None, [describe_sound_checks(model), describe_not_measured(diff)]))
    if sentences:
        console.print()
    for sentence in sentences:
        print_sentence(console, sentence)
    print_steps(console, report.next_steps())


def print_evidence(
    console: Console,
    evidence: Sequence[tuple[str, str, Sequence[Answers]]],
    sides: tuple[str, str] = ("base", "tuned"),
) -> None:
    """Print each (cause, text, rows) of a verdict. The first few get one of their rows."""
    if evidence:
        console.print()
    rows_left = _SHOWN_ROWS
    for cause, text, examples in evidence:
        print_sentence(console, (f"[{cause}] ", "bold yellow"), text)
        if examples and rows_left:
            _print_answers(console, examples[0], sides)
            rows_left -= 1


def print_findings(console: Console, findings: Sequence[DiffFinding]) -> None:
    """Print each finding after its code."""
    if findings:
        console.print()
    for finding in findings:
        print_sentence(console, (f"[{finding.code}] ", "bold yellow"), finding.message)


def _print_answers(console: Console, answers: Answers, sides: tuple[str, str]) -> None:
    """Print a prompt, both models' answers and any right one, each cut to one line."""
    width = max(map(len, ("prompt", *sides)))
    for label, text in (
        ("prompt", answers.prompt),
        (sides[0], answers.base),
        (sides[1], answers.tuned),
        ("right", answers.right),
    ):
        if text is None:
            continue
        line = Text(printable(" ".join(text.split())) or "(nothing)")
        line.truncate(console.width - width - 4, overflow="ellipsis")
        style = "bold" if label == "prompt" else ""
        print_sentence(console, (f"{label:>{width}}  ", "dim"), (line.plain, style))
