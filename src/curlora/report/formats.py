"""A report on stdout, in the format that was asked for."""

import io
import re
import sys
from collections.abc import Callable

from curlora.analysis.checks import grouped
from curlora.report import summary
from curlora.report.console import stdout
from curlora.report.report import Report
from curlora.report.score_tables import main_tables
from curlora.report.spreadsheet import as_csv
from curlora.report.tables import PLUS_MINUS, Cell, Table, printable
from curlora.report.terminal import show


def print_as(format_name: str, report: Report) -> None:
    console = stdout()
    if format_name == "text":
        show(console, report)
        return
    # Redirected, this is a file, and must not depend on the machine's code page.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    sys.stdout.write(_WRITERS[format_name](report))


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


_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # After a line break, a bare [ or * would be read as that command's argument.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        PLUS_MINUS: r"$\pm$",
    }
)


def as_latex(report: Report) -> str:
    remarks = [
        "Needs \\usepackage{booktabs,graphicx}.",
        *summary.picks(report),
        *summary.caveats(report),
    ]
    remarks += [f"[{found.code}] {found.message}" for found in report.results.findings]
    preface = "\n".join(f"% {printable(remark)}" for remark in remarks)
    return "\n\n".join([preface, *map(_table, main_tables(report))]) + "\n"


def _table(table: Table) -> str:
    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering\small",
            rf"\caption{{{_latex_escaped(f'{table.title}. {table.note}')}}}",
            _SHRINK_TO_FIT + "{%",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            " & ".join(map(_latex_escaped, table.header)) + r" \\",
            r"\midrule",
            *(" & ".join(map(_cell, row)) + r" \\" for row in table.rows),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    )


def _cell(cell: Cell) -> str:
    text = _latex_escaped(cell.text)
    if text.startswith("-") and text[1:2].isdigit():
        text = f"$-${text[1:]}"
    return rf"{text} {{\scriptsize {_latex_escaped(cell.detail)}}}" if cell.detail else text


def _latex_escaped(text: str) -> str:
    return printable(text).strip().translate(_ESCAPES)


_WRITERS: dict[str, Callable[[Report], str]] = {
    "markdown": as_markdown,
    "csv": as_csv,
    "latex": as_latex,
    "json": lambda report: report.results.model_dump_json(indent=1) + "\n",
}
