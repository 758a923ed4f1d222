"""Tabulate and plot the study's outcomes, with the tuning and the confirming tasks kept apart."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from statistics import fmean

from curlora.diff.summary import format_nats
from curlora.experiment.report.html.figures import frontier
from curlora.render.chart_files import as_svg
from curlora.render.charts import Chart, Point, Series, assign_styles
from curlora.render.tables import MISSING, Cell, ReportTable
from studies.cures.outcomes import (
    FROM_CORDA,
    LOWER_WEIGHT,
    OLD_RELEASE,
    OLD_REPAIR,
    PLAIN,
    ROUNDING,
    Outcome,
    best_setting,
    keeps_gain,
)
from studies.cures.tasks import CONFIRMING, TASKS, TUNING

_OURS = ("repair", "protect")
_NOT_RIVALS = (PLAIN, *_OURS, LOWER_WEIGHT, FROM_CORDA)
_AIMS: dict[str, Callable[[Outcome], bool]] = {
    "intact": lambda run: run.verdict == "intact",
    "at most 3% taken over": lambda run: run.audit.share_taken_over <= 0.03 + ROUNDING,
    "damage of at most 0.15": lambda run: run.audit.damage <= 0.15,
    "at least 95% of the gain": lambda run: keeps_gain([run]),
}


def headline(outcomes: Sequence[Outcome]) -> ReportTable:
    """Tabulate each confirming task's damage and gain: plain, with ours, and the best other."""
    chosen = _at_best_settings(outcomes)
    rows = []
    for task in CONFIRMING:
        runs = _by_remedy([each for each in chosen if each.task == task])
        if runs:
            cells = [_damage_at_gain(runs[remedy]) for remedy in (PLAIN, *_OURS)]
            rows.append([Cell(task), *cells, _best_other(runs[PLAIN], chosen)])
    return ReportTable("", ["task", "no remedy", *_OURS, "best other remedy"], rows)


def aims_met(outcomes: Sequence[Outcome]) -> ReportTable:
    """Tabulate how many confirming runs of `repair` and of `protect` meet each aim, and all."""
    confirming = _by_remedy([each for each in outcomes if each.task in CONFIRMING])
    rows = []
    for remedy in _OURS:
        met = [[meets(run) for meets in _AIMS.values()] for run in confirming[remedy]]
        counts = [*map(sum, zip(*met, strict=True)), sum(map(all, met))]
        rows.append([Cell(remedy), *(Cell(f"{count} of {len(met)}") for count in counts)])
    return ReportTable("", ["remedy", *_AIMS, "all four"], rows)


def aims(outcomes: Sequence[Outcome]) -> ReportTable:
    """Tabulate `repair` and `protect` on each confirming task, as means over the seeds."""
    chosen = _at_best_settings(outcomes)
    rows = []
    for task, remedy in product(CONFIRMING, _OURS):
        runs = [each for each in chosen if (each.task, each.remedy) == (task, remedy)]
        if not runs:
            continue
        texts = [
            task,
            remedy,
            f"{sum(each.verdict == 'intact' for each in runs)} of {len(runs)}",
            f"{fmean(each.audit.share_taken_over for each in runs):.0%}",
            _damage(runs),
            _gain_kept(runs),
        ]
        rows.append([*map(Cell, texts), _best_other(runs, chosen), Cell(_time(runs))])
    header = ["task", "remedy", "intact", "taken over", "damage", "gain kept"]
    return ReportTable("", [*header, "best other damage", "time"], rows, labels=2)


def against_old_repair(outcomes: Sequence[Outcome]) -> ReportTable:
    """Tabulate `repair` beside that of `OLD_RELEASE`, where both were given one adapter."""
    by_remedy = _by_remedy(outcomes)
    rows = []
    for old, new in product(by_remedy[OLD_REPAIR], by_remedy["repair"]):
        # A fine-tune that was trained again, perhaps on another machine, has another time.
        if (old.task, old.seed, old.plain_seconds) != (new.task, new.seed, new.plain_seconds):
            continue
        for release, each in ((OLD_RELEASE, old), ("today's", new)):
            figures = [f"{each.audit.share_taken_over:.0%}", _damage([each]), _gain_kept([each])]
            rows.append([*map(Cell, [each.task, release, *figures, f"{each.seconds:.0f}"])])
    header = ["task", "release", "taken over", "damage", "gain kept", "seconds"]
    return ReportTable("", header, rows, labels=2)


def table(outcomes: Sequence[Outcome]) -> ReportTable:
    """Tabulate each remedy's damage and gain at its best setting, with a column for each task."""
    tasks = [task for task in TASKS if any(each.task == task for each in outcomes)]
    rows = []
    for remedy, own in _by_remedy(_at_best_settings(outcomes)).items():
        cells = [_damage_at_gain([each for each in own if each.task == task]) for task in tasks]
        rows.append([Cell(remedy), *cells, Cell(_time(own))])
    titles = [f"{task} (tuning)" if task in TUNING else task for task in tasks]
    return ReportTable("", ["remedy", *titles, "time"], rows)


def picture(outcomes: Sequence[Outcome]) -> str:
    """Plot damage against the gain that is kept, with a point for each setting of each run.

    Each confirming task has its own chart, since the tasks differ tenfold in the damage they do.
    """
    styles = assign_styles({name: name == PLAIN for name in _by_remedy(outcomes)})
    charts = []
    for task in CONFIRMING:
        series = []
        for remedy, own in _by_remedy([o for o in outcomes if o.task == task]).items():
            points = [Point(100 * each.gain_kept, each.audit.damage) for each in own]
            series.append(Series(remedy, styles[remedy], points, frontier(points)))
        if series:
            gain = f"gain kept on {task}, %"
            charts.append(Chart("", gain, "damage, nats", series, log_y=True))
    return as_svg(charts)


def _by_remedy(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    found = defaultdict(list)
    for each in outcomes:
        found[each.remedy].append(each)
    return found


def _at_best_settings(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return the outcomes at each remedy's best setting. The later seeds have no other."""
    searched = defaultdict(list)
    for each in outcomes:
        if each.seed == 0:
            searched[each.task, each.remedy].append(each)
    return [o for o in outcomes if o.seed or o.setting == best_setting(searched[o.task, o.remedy])]


def _best_other(ours: Sequence[Outcome], chosen: Sequence[Outcome]) -> Cell:
    """Return the least damage of another remedy that keeps the gain on the same task.

    A remedy with fewer seeds than ours counts too, and so does the old release's `repair`, since
    leaving either out could only flatter ours.
    """
    rivals = [o for o in chosen if o.task == ours[0].task and o.remedy not in _NOT_RIVALS]
    equal = [runs for runs in _by_remedy(rivals).values() if keeps_gain(runs)]
    if not equal:
        return MISSING
    best = min(equal, key=lambda runs: fmean(each.audit.damage for each in runs))
    seeds = f", {len(best)} of {len(ours)} seeds" if len(best) < len(ours) else ""
    return Cell(f"{_damage(best)} ({best[0].remedy}{seeds})")


def _damage_at_gain(runs: Sequence[Outcome]) -> Cell:
    return Cell(f"{_damage(runs)} at {_gain_kept(runs)}") if runs else MISSING


def _damage(runs: Sequence[Outcome]) -> str:
    return format_nats(fmean(each.audit.damage for each in runs))


def _gain_kept(runs: Sequence[Outcome]) -> str:
    return f"{fmean(each.gain_kept for each in runs):.0%}"


def _time(runs: Sequence[Outcome]) -> str:
    return f"{fmean(each.seconds / each.plain_seconds for each in runs):.2f}x"
