"""Write an experiment's report as Markdown, LaTeX or CSV."""

from collections.abc import Sequence
from functools import partial

from curlora.experiment.analysis.classes import ClassChange
from curlora.experiment.report import summary
from curlora.experiment.report.html import as_html
from curlora.experiment.report.html.figures import Figures
from curlora.experiment.report.next_steps import next_steps
from curlora.experiment.report.report import Report
from curlora.experiment.report.score_tables import main_tables
from curlora.experiment.report.terminal import show
from curlora.render.escaping import escape_markdown
from curlora.render.latex import latex_document
from curlora.render.markdown import markdown_document, summary_paragraph
from curlora.render.views import Views, csv_text
from curlora.stats.intervals import Estimate

_CSV_HEADER = "method,order,stage,after,task,measure,value,low,high,seeds,runs_done,runs"


def views_of(report: Report) -> Views:
    """Return the functions that draw an experiment's report in each format."""
    return Views(
        report.results,
        text=lambda console, spread: show(console, report, spread),
        markdown=partial(as_markdown, report),
        latex=partial(as_latex, report),
        csv=partial(as_csv, report),
        html=partial(as_html, report),
        figures=lambda: Figures(report).all(),
    )


def as_markdown(report: Report, spread: str = "interval") -> str:
    """Return a report as Markdown: the summary, every task order's tables, findings and next steps.

    Args:
        report: The report.
        spread: "interval", or "sd" for tables with the standard deviation over seeds.
    """
    summaries = [
        *map(escape_markdown, summary.opening(report)),
        *(summary_paragraph(each.method, each.text) for each in summary.describe_methods(report)),
        escape_markdown(" ".join(summary.list_caveats(report))),
        escape_markdown(report.manifest.note or ""),
    ]
    tables = main_tables(report, spread=spread)
    findings = report.results.findings
    return markdown_document(report.manifest.name, summaries, tables, findings, next_steps(report))


def as_latex(report: Report, spread: str = "interval") -> str:
    """Return a report's tables as LaTeX, with the picks, caveats and findings as comments above.

    Args:
        report: The report.
        spread: "interval", or "sd" for tables with the standard deviation over seeds.
    """
    remarks = [*summary.opening(report), *summary.list_caveats(report)]
    remarks += [f"[{found.code}] {found.message}" for found in report.results.findings]
    return latex_document(report.manifest.name, remarks, main_tables(report, spread=spread))


def as_csv(report: Report) -> str:
    """Return a report as CSV, with one row for each estimate.

    The rows of a method's overall metrics have no order, stage or task.
    """
    rows: list[Sequence[object]] = [_CSV_HEADER.split(",")]
    for method in report.results.methods:
        runs = (method.runs.get("done", 0), sum(method.runs.values()))
        observations = (*method.scores, *method.perplexities)
        groups = [((o.order, o.stage, o.after, o.task), o.measures) for o in observations]
        metrics = {name: found for name, found in method.metrics.items() if found}
        classes = [
            ((None, None, None, each.task), _class_estimates(each)) for each in method.classes
        ]
        for place, estimates in (*groups, ((None,) * 4, metrics), *classes):
            for name, found in estimates.items():
                rows.append((method.method, *place, name, *found.model_dump().values(), *runs))
    return csv_text(rows)


def _class_estimates(change: ClassChange) -> dict[str, Estimate]:
    """Return a class's recalls and row counts as estimates, by their measure's name in the CSV."""
    values = {"recall_before": change.before, "recall_after": change.after}
    values |= {"lost": change.lost, "gained": change.gained}
    values |= {f"lost_to[{answer}]": count for answer, count in change.went_to.items()}
    estimates = {
        name: Estimate(value=value, low=None, high=None, seeds=change.change.seeds)
        for name, value in values.items()
    }
    estimates["recall_change"] = change.change
    return {f"class[{change.name}].{name}": estimate for name, estimate in estimates.items()}
