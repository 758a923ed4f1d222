"""The answer, the tables and the findings as GitHub-flavoured Markdown."""

import re

from curlora.analysis.findings import grouped
from curlora.report import summary
from curlora.report.report import Report
from curlora.report.score_tables import main_tables
from curlora.report.tables import Cell, Table, printable


def as_markdown(report: Report) -> str:
    blocks = [
        f"# {_escaped(report.manifest.name)}",
        *map(_escaped, summary.picks(report)),
        *(f"**{_escaped(a.method)}**: {_escaped(a.text)}" for a in summary.answers(report)),
        _escaped(" ".join(summary.caveats(report))),
        _escaped(report.manifest.note or ""),
    ]
    for table in main_tables(report):
        blocks += [f"## {_escaped(table.title)}", markdown_table(table), _escaped(table.note)]
    if groups := grouped(report.results.findings):
        blocks.append("## Findings")
    for group in groups:
        blocks.append(f"`{group.code}`: {_escaped(group.remedy)}")
        blocks.append("\n".join(f"- {_escaped(line)}" for line in group.evidence))
    return "\n\n".join(filter(None, blocks)) + "\n"


def markdown_table(table: Table) -> str:
    def shown(cell: Cell) -> str:
        return _escaped(f"{cell.text} ({cell.detail})" if cell.detail else cell.text)

    rule = ["---" if column < table.labels else "---:" for column in range(len(table.header))]
    lines = [map(_escaped, table.header), rule, *(map(shown, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", printable(text).strip())
