"""Write a report as Markdown."""

from collections.abc import Sequence

from curlora.findings.wording import group_findings
from curlora.render.escaping import escape_markdown, printable
from curlora.render.steps import Step
from curlora.render.tables import Cell, ReportTable
from curlora.store.finding_records import Finding


def markdown_table(table: ReportTable) -> str:
    """Return a table as Markdown, with each cell's detail in brackets after its text."""

    def shown(cell: Cell) -> str:
        return escape_markdown(f"{cell.text} ({cell.detail})" if cell.detail else cell.text)

    rule = ["---" if column < table.labels else "---:" for column in range(len(table.header))]
    lines = [map(escape_markdown, table.header), rule, *(map(shown, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_document(
    name: str,
    summaries: Sequence[str],
    tables: Sequence[ReportTable],
    findings: Sequence[Finding],
    steps: Sequence[Step],
) -> str:
    """Return a whole report as a Markdown document.

    Args:
        name: Its title.
        summaries: Its opening paragraphs, as Markdown. Empty ones are left out.
        tables: Its tables.
        findings: Its findings, which are grouped by their code.
        steps: The commands that it suggests.
    """
    blocks = [f"# {escape_markdown(name)}", *summaries]
    for table in tables:
        title = f"## {escape_markdown(table.title)}"
        blocks += [title, markdown_table(table), escape_markdown(table.note)]
    if findings:
        blocks.append("## Findings")
    for group in group_findings(findings):
        blocks.append(f"`{group.code}`: {escape_markdown(group.remedy)}")
        blocks.append("\n".join(f"- {escape_markdown(line)}" for line in group.evidence))
    if steps:
        blocks.append("## What to do next")
    for step in steps:
        blocks += [escape_markdown(step.reason), f"    {printable(step.command)}"]
    return "\n\n".join(filter(None, blocks)) + "\n"


def summary_paragraph(subject: str, text: str) -> str:
    """Return a Markdown paragraph that has `subject` in bold, followed by `text`."""
    return f"**{escape_markdown(subject)}**: {escape_markdown(text)}"
