"""Fills the page's template."""

from collections.abc import Iterator
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from curlora.analysis.checks import grouped
from curlora.analysis.comparisons import counted
from curlora.analysis.metrics import DEFINITIONS
from curlora.analysis.mistakes import Flips, flips
from curlora.analysis.study import MethodRuns
from curlora.report import detail_tables, score_tables, summary
from curlora.report.html import charts
from curlora.report.html.figures import Figures, confusion_grids, heat_maps
from curlora.report.report import Report
from curlora.report.tables import spoken

_LOST_EXAMPLES = 5


def as_html(report: Report) -> str:
    study, sequences, figures = report.study, report.study.sequences, Figures(report)
    later = [sequence for sequence in sequences if sequence.order != sequences[0].order]
    later_orders = [score_tables.sequence_table(report, sequence) for sequence in later]
    measures = [score_tables.measures_table(report, sequence) for sequence in sequences]
    page = templates().get_template("page.html")
    return page.render(
        manifest=report.manifest,
        facts=_facts(report),
        picks=summary.picks(report),
        answers=summary.answers(report),
        caveats=summary.caveats(report),
        findings=grouped(report.results.findings),
        tables=score_tables.main_tables(report, every_order=False),
        further_tables=[table for table in (*later_orders, *measures) if table.rows],
        styles=figures.styles,
        trade_off=figures.trade_off(),
        sequences=map(figures.sequence, sequences),
        losses=map(figures.losses, sequences),
        update_sizes=map(figures.update_sizes, sequences),
        heat_maps={report.title_suffix(s): list(heat_maps(report, s)) for s in sequences},
        tests=list(detail_tables.comparison_tables(report)),
        confusions={m.name: list(confusion_grids(report, m)) for m in study.leading},
        lost={m.name: dict(_lost_rows(report, m)) for m in study.leading},
        cost=detail_tables.cost_table(report),
        provenance=detail_tables.provenance_tables(report),
        definitions={spoken(name): formula for name, formula in DEFINITIONS.items()},
    )


@cache
def templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals.update(frame=charts, tags=charts.tags)
    return environment


def _facts(report: Report) -> list[str]:
    study, model = report.study, report.manifest.model
    tasks = [task.name for task in report.manifest.tasks if task.train]
    if len(study.orders) == 1:
        sequence = " or ".join(" → ".join(report.stage_names(s)) for s in study.sequences)
    else:
        sequence = f"{', '.join(tasks)} in {len(study.orders)} orders"
    seeds = counted(len({run.info.seed for run in study.runs}), "seed")
    facts = [model.name if model else "", sequence, seeds, counted(len(study.runs), "run")]
    return [fact for fact in facts if fact]


def _lost_rows(report: Report, method: MethodRuns) -> Iterator[tuple[str, Flips]]:
    for task in report.manifest.tasks:
        texts = report.study.records.inputs.get(task.name, {})
        found = flips(method.shown, task, texts, _LOST_EXAMPLES)
        if found and found.examples and report.study.is_share(task.name):
            yield task.name, found


__all__ = ["as_html"]
