"""Render a report as one self-contained HTML page."""

from dataclasses import replace

from curlora.experiment.analysis.metrics import DEFINITIONS
from curlora.experiment.report import detail_tables, score_tables, summary
from curlora.experiment.report.html.figures import Figures, confusion_grids, heat_maps
from curlora.experiment.report.next_steps import next_steps
from curlora.experiment.report.report import Report
from curlora.findings.wording import format_count, group_findings
from curlora.render.page import templates
from curlora.render.tables import display_name


def as_html(report: Report) -> str:
    """Render an experiment's report as one self-contained HTML page.

    Args:
        report: The report.
    Returns:
        The contents of report.html, which has no script and loads nothing.
    """
    study = report.study
    sequences = study.sequences
    figures = Figures(report)
    later = [sequence for sequence in sequences if sequence.order != sequences[0].order]
    later_orders = [score_tables.sequence_table(report, sequence) for sequence in later]
    measures = [score_tables.measures_table(report, sequence) for sequence in sequences]
    classes = score_tables.class_table(report, 1000)
    if len(classes.rows) > 15:
        measures.append(replace(classes, title="Every class that lost rows"))
    page = templates(__name__).get_template("page.html")
    return page.render(
        manifest=report.manifest,
        facts=_facts(report),
        opening=summary.opening(report),
        answers=summary.describe_methods(report),
        caveats=summary.list_caveats(report),
        findings=group_findings(report.results.findings),
        tables=score_tables.main_tables(report, every_order=False, classes=15),
        further_tables=[table for table in (*later_orders, *measures) if table.rows],
        styles=figures.styles,
        trade_off=figures.trade_off(),
        coverage=figures.coverage(),
        sequences=map(figures.scores, sequences),
        losses=map(figures.losses, sequences),
        update_sizes=map(figures.update_sizes, sequences),
        heat_maps={report.title_suffix(s): list(heat_maps(report, s)) for s in sequences},
        tests=list(detail_tables.comparison_tables(report)),
        confusions={m.name: list(confusion_grids(report, m)) for m in study.main_methods},
        lost={m.name: detail_tables.lost_examples(report, m) for m in study.main_methods},
        cost=detail_tables.cost_table(report),
        provenance=detail_tables.provenance_tables(report),
        steps=next_steps(report),
        definitions={display_name(name): formula for name, formula in DEFINITIONS.items()},
    )


def _facts(report: Report) -> list[str]:
    """Return the line under the title: the model, the tasks, and the seed and run counts."""
    study = report.study
    model = report.manifest.model
    tasks = [task.name for task in report.manifest.tasks if task.train]
    if len(study.orders) == 1:
        sequence = " or ".join(" → ".join(report.stage_names(s)) for s in study.sequences)
    else:
        sequence = f"{', '.join(tasks)} in {len(study.orders)} orders"
    seeds = format_count(len({run.info.seed for run in study.runs}), "seed")
    facts = [model.name if model else "", sequence, seeds, format_count(len(study.runs), "run")]
    return [fact for fact in facts if fact]
