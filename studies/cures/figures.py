"""Tabulate and plot the study's outcomes, with the tuning and the confirming tasks kept apart."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from curlora.diff.summary import format_nats
from curlora.experiment.report.html.figures import frontier
from curlora.render.chart_files import as_svg
from curlora.render.charts import Chart, Point, Series, assign_styles
from curlora.render.tables import MISSING, Cell, ReportTable
from studies.cures.outcomes import PLAIN, Outcome, best_setting
from studies.cures.tasks import CONFIRMING, TUNING

_GROUPS = {"tuning": TUNING, "confirming": CONFIRMING}


def table(outcomes: Sequence[Outcome]) -> ReportTable:
    """Tabulate each remedy at its best setting for each task, as means over the runs."""
    rows = []
    for group, tasks in _GROUPS.items():
        for remedy, own in _by_remedy([o for o in outcomes if o.task in tasks]).items():
            best = [each for each in own if each.setting == _chosen_setting(own, each.task)]
            verdicts = [each.verdict for each in best if each.verdict]
            intact = f"{verdicts.count('intact')} of {len(verdicts)}"
            texts = [
                remedy,
                f"{len(best)} {group}",
                f"{fmean(each.gain_kept for each in best):.0%}",
                format_nats(fmean(each.audit.damage for each in best)),
                f"{fmean(each.audit.share_taken_over for each in best):.0%}",
                f"{fmean(each.seconds / each.plain_seconds for each in best):.2f}x",
            ]
            rows.append([*map(Cell, texts), Cell(intact) if verdicts else MISSING])
    header = ["remedy", "runs", "gain kept", "damage", "taken over", "time", "intact"]
    return ReportTable("", header, rows, labels=2)


def picture(outcomes: Sequence[Outcome]) -> str:
    """Plot damage against the gain that is kept, with a point for each setting of each run."""
    styles = assign_styles({name: name == PLAIN for name in _by_remedy(outcomes)})
    charts = []
    for group, tasks in _GROUPS.items():
        series = []
        for remedy, own in _by_remedy([o for o in outcomes if o.task in tasks]).items():
            points = [Point(100 * each.gain_kept, each.audit.damage) for each in own]
            series.append(Series(remedy, styles[remedy], points, frontier(points)))
        if series:
            gain = f"gain kept on the {group} tasks, %"
            charts.append(Chart("", gain, "damage, nats", series, log_y=True))
    return as_svg(charts)


def _by_remedy(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    found = defaultdict(list)
    for each in outcomes:
        found[each.remedy].append(each)
    return found


def _chosen_setting(outcomes: Sequence[Outcome], task: str) -> float:
    return best_setting([each for each in outcomes if (each.task, each.seed) == (task, 0)])
