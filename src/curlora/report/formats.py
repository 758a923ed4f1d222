"""Write a report as Markdown, LaTeX, CSV or JSON, and print the format that was asked for."""

import csv
import io
import sys

from curlora.analysis.wording import group_findings
from curlora.report import summary
from curlora.report.console import stdout
from curlora.report.escaping import escape_formula, escape_markdown, printable
from curlora.report.report import Report
from curlora.report.score_tables import main_tables
from curlora.report.tables import PLUS_MINUS, Cell, Table
from curlora.report.terminal import show

_CSV_HEADER = "method,order,stage,after,task,measure,value,low,high,seeds,runs_done,runs"
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
_LATEX_ESCAPES = str.maketrans(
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


def print_in_format(format_name: str, report: Report) -> None:
    """Print a report to stdout.

    Args:
        format_name: "text", "markdown", "csv", "latex" or "json".
        report: The report.
    """
    console = stdout()  # This also makes stdout escape what its encoding lacks.
    if format_name == "text":
        show(console, report)
        return
    # Redirected output is a file, which must not depend on the machine's code page.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    writers = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex, "json": as_json}
    sys.stdout.write(writers[format_name](report))


def as_markdown(report: Report) -> str:
    """Return the summary, the tables of every task order, and the findings."""
    summaries = summary.describe_methods(report)
    blocks = [
        f"# {escape_markdown(report.manifest.name)}",
        *map(escape_markdown, summary.describe_picks(report)),
        *(
            f"**{escape_markdown(each.method)}**: {escape_markdown(each.text)}"
            for each in summaries
        ),
        escape_markdown(" ".join(summary.list_caveats(report))),
        escape_markdown(report.manifest.note or ""),
    ]
    for table in main_tables(report):
        blocks += [
            f"## {escape_markdown(table.title)}",
            markdown_table(table),
            escape_markdown(table.note),
        ]
    if groups := group_findings(report.results.findings):
        blocks.append("## Findings")
    for group in groups:
        blocks.append(f"`{group.code}`: {escape_markdown(group.remedy)}")
        blocks.append("\n".join(f"- {escape_markdown(line)}" for line in group.evidence))
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_latex(report: Report) -> str:
    """Return booktabs tables, with the picks, caveats and findings as comments above them."""
    remarks = ["Needs \\usepackage{booktabs,graphicx}."]
    remarks += [*summary.describe_picks(report), *summary.list_caveats(report)]
    remarks += [f"[{found.code}] {found.message}" for found in report.results.findings]
    preface = "\n".join(f"% {printable(remark)}" for remark in remarks)
    return "\n\n".join([preface, *map(_latex_table, main_tables(report))]) + "\n"


def as_csv(report: Report) -> str:
    """Return one row for each estimate. A metric's row has no order, stage or task."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(_CSV_HEADER.split(","))
    for method in report.results.methods:
        runs = (method.runs.get("done", 0), sum(method.runs.values()))
        observations = (*method.scores, *method.perplexities)
        groups = [((o.order, o.stage, o.after, o.task), o.measures) for o in observations]
        metrics = {name: found for name, found in method.metrics.items() if found}
        for place, estimates in (*groups, ((None,) * 4, metrics)):
            for name, found in estimates.items():
                row = (method.method, *place, name, *found.model_dump().values(), *runs)
                writer.writerow(map(_csv_cell, row))
    return output.getvalue()


def as_json(report: Report) -> str:
    return report.results.model_dump_json(indent=1) + "\n"


def _csv_cell(value: object) -> object:
    return escape_formula(printable(value).strip()) if isinstance(value, str) else value


def markdown_table(table: Table) -> str:
    """Return one table, with each cell's detail in brackets."""

    def shown(cell: Cell) -> str:
        return escape_markdown(f"{cell.text} ({cell.detail})" if cell.detail else cell.text)

    rule = ["---" if column < table.labels else "---:" for column in range(len(table.header))]
    lines = [map(escape_markdown, table.header), rule, *(map(shown, row) for row in table.rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _latex_table(table: Table) -> str:
    columns = "l" * table.labels + "r" * (len(table.header) - table.labels)
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_escape_tex(f'{table.title}. {table.note}')}}}",
        _SHRINK_TO_FIT + "{%",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        " & ".join(map(_escape_tex, table.header)) + r" \\",
        r"\midrule",
        *(" & ".join(map(_latex_cell, row)) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def _latex_cell(cell: Cell) -> str:
    text = _escape_tex(cell.text)
    if text.startswith("-") and text[1:2].isdigit():
        text = f"$-${text[1:]}"
    return rf"{text} {{\scriptsize {_escape_tex(cell.detail)}}}" if cell.detail else text


def _escape_tex(text: str) -> str:
    return printable(text).strip().translate(_LATEX_ESCAPES)
