"""Write a report as Markdown, CSV or JSON, and print the format that was asked for."""

import csv
import io
import sys

from curlora.analysis.classes import ClassChange
from curlora.analysis.intervals import Estimate
from curlora.analysis.wording import group_findings
from curlora.errors import InputError
from curlora.report import summary
from curlora.report.console import stdout
from curlora.report.escaping import escape_formula, escape_markdown, printable
from curlora.report.latex import as_latex
from curlora.report.next_steps import next_steps
from curlora.report.report import Report
from curlora.report.score_tables import main_tables
from curlora.report.tables import Cell, Table
from curlora.report.terminal import show

_CSV_HEADER = "method,order,stage,after,task,measure,value,low,high,seeds,runs_done,runs"


def print_in_format(format_name: str, report: Report, spread: str = "interval") -> None:
    """Print a report to stdout.

    Args:
        format_name: "text", "markdown", "csv", "latex" or "json".
        report: The report.
        spread: "interval", or "sd" for tables with the standard deviation over seeds.
    """
    if spread == "sd" and format_name in ("csv", "json"):
        raise InputError(f"--spread has no effect on {format_name}. Use text, markdown or latex.")
    console = stdout()  # This also makes stdout escape what its encoding lacks.
    if format_name == "text":
        show(console, report, spread)
        return
    # Redirected output is a file, which must not depend on the machine's code page.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    if format_name in ("csv", "json"):
        sys.stdout.write(as_csv(report) if format_name == "csv" else as_json(report))
    else:
        sys.stdout.write((as_latex if format_name == "latex" else as_markdown)(report, spread))


def as_markdown(report: Report, spread: str = "interval") -> str:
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
    for table in main_tables(report, spread=spread):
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
    for number, step in enumerate(next_steps(report)):
        blocks += ["## What to do next"] * (number == 0)
        blocks += [escape_markdown(step.reason), f"    {printable(step.command)}"]
    return "\n\n".join(filter(None, blocks)) + "\n"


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
        classes = [((None, None, None, each.task), _class_figures(each)) for each in method.classes]
        for place, estimates in (*groups, ((None,) * 4, metrics), *classes):
            for name, found in estimates.items():
                row = (method.method, *place, name, *found.model_dump().values(), *runs)
                writer.writerow(map(_csv_cell, row))
    return output.getvalue()


def _class_figures(change: ClassChange) -> dict[str, Estimate]:
    plain = {"recall_before": change.before, "recall_after": change.after}
    plain |= {"lost": change.lost, "gained": change.gained}
    plain |= {f"lost_to[{answer}]": count for answer, count in change.went_to.items()}
    figures = {
        k: Estimate(value=v, low=None, high=None, seeds=change.change.seeds)
        for k, v in plain.items()
    }
    return {
        f"class[{change.name}].{k}": v
        for k, v in (figures | {"recall_change": change.change}).items()
    }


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
