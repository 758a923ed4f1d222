"""Write a diff's report as Markdown, LaTeX or CSV."""

from collections.abc import Sequence
from functools import partial

from curlora.diff.page import diff_figure, diff_page
from curlora.diff.report import DiffReport
from curlora.diff.results import ClassResult, Diff
from curlora.diff.summary import describe_model, describe_not_measured, describe_sound_checks
from curlora.diff.tables import diff_tables
from curlora.diff.terminal import show_diff
from curlora.render.escaping import escape_markdown
from curlora.render.latex import latex_document
from curlora.render.markdown import markdown_table
from curlora.render.tables import Cell, ReportTable
from curlora.render.views import Views, csv_text

_CELL_LENGTH = 100  # characters
_CSV_HEADER = "model,status,kind,name,measure,base,tuned,change,low,high,verdict,lost,gained,rows"


def diff_views(report: DiffReport) -> Views:
    """Return the functions that draw a diff in each format. It has no seeds, so no `--spread`."""
    return Views(
        report.results(),
        text=lambda console, _: show_diff(console, report),
        markdown=lambda _: _as_markdown(report),
        latex=lambda _: _as_latex(report),
        csv=partial(_as_csv, report.diff),
        html=partial(diff_page, report),
        figures=lambda: [diff_figure(report)],
    )


def _as_markdown(report: DiffReport) -> str:
    """Return a short report for a pull request or a model card. It names no local command."""
    diff, model = report.diff, report.focus
    blocks = [
        f"## {escape_markdown(model.name)}: {model.status}",
        escape_markdown(describe_model(model)),
        escape_markdown(
            " ".join([f"The {model.sides[0]} model is {diff.base}.", *report.details()])
        ),
    ]
    evidence = list(report.evidence())
    blocks.append(
        "\n".join(f"- **{escape_markdown(e.cause)}**: {escape_markdown(e.text)}" for e in evidence)
    )
    rows = []
    for cause, _, examples in evidence:
        for each in examples[:1]:
            texts = (cause, each.prompt, each.base, each.tuned)
            rows.append([Cell(_one_line(text)) for text in texts])
    if rows:
        header = ["", "prompt", *model.sides]
        blocks.append(markdown_table(ReportTable("", header, rows, labels=len(header))))
    for table in diff_tables(diff, is_brief=True):
        blocks += [
            f"**{escape_markdown(table.title)}**",
            markdown_table(table),
            escape_markdown(table.note),
        ]
    blocks += map(escape_markdown, (describe_sound_checks(model), describe_not_measured(diff)))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _one_line(text: str) -> str:
    line = " ".join(text.split()) or "(nothing)"
    return line if len(line) <= _CELL_LENGTH else f"{line[:_CELL_LENGTH]}..."


def _as_latex(report: DiffReport) -> str:
    findings = [f"[{finding.code}] {finding.message}" for finding in report.diff.findings]
    return latex_document(
        report.manifest.name, [*report.caveats(), *findings], diff_tables(report.diff)
    )


def _as_csv(diff: Diff) -> str:
    """Return a row for each drift, check and class of each model, with that model's status."""
    columns = _CSV_HEADER.split(",")
    table: list[Sequence[object]] = [columns]
    for model in diff.models:
        rows: list[dict[str, object]] = []
        for drift in model.drift:
            for measure, found in (("kl", drift.kl), ("first_token_kl", drift.first_token_kl)):
                figures = {"base": 0.0, "tuned": found.value, "change": found.value}
                figures_and_ends = {**figures, "low": found.low, "high": found.high}
                rows.append(
                    {"kind": "drift", "name": drift.source, "measure": measure, **figures_and_ends}
                )
        for check in (*model.checks, *model.classes):
            row = check.model_dump(include=set(columns)) | {"measure": check.metric}
            row |= {
                "change": check.change.value,
                "low": check.change.low,
                "high": check.change.high,
            }
            if isinstance(check, ClassResult):
                row |= {"kind": "class", "name": f"{check.task}: {check.name}", "measure": "recall"}
            rows.append(row)
        for row in rows or [{}]:  # a model with no figures still has a status
            cells = {"model": model.name, "status": model.status} | row
            table.append([cells.get(column) for column in columns])
    return csv_text(table)
