"""Render a diff as one self-contained HTML page."""

from curlora.diff.report import DiffReport
from curlora.diff.results import Diff
from curlora.diff.summary import describe_model, describe_not_measured
from curlora.diff.tables import diff_tables
from curlora.render.charts import Chart, Figure, Point, Series, Style, distinct_names
from curlora.render.page import templates
from curlora.render.provenance import model_and_data_tables

_CHANGED_SHOWN = 12


def diff_page(report: DiffReport) -> str:
    """Return the contents of a diff's report.html, which has no script and loads nothing."""
    diff = report.diff
    changed = {}
    for model in reversed(diff.models):
        answers = report.changed_answers(model.name)
        if answers:
            changed[model.name] = answers[:_CHANGED_SHOWN]
    page = templates("curlora.diff").get_template("diff.html")
    return page.render(
        manifest=report.manifest,
        diff=diff,
        model=report.focus,
        verdict=describe_model(report.focus),
        not_measured=describe_not_measured(diff),
        levels=report.info.levels,
        sentences=report.details(),
        gain=diff_figure(report),
        tables=diff_tables(diff),
        changed=changed,
        provenance=model_and_data_tables(report.manifest),
        steps=report.next_steps(),
    )


def diff_figure(report: DiffReport) -> Figure:
    """Return a diff's one figure, which is empty for a served model or a GGUF file."""
    return Figure("", []) if report.focus.deployment else gain_against_drift(report.diff)


def gain_against_drift(diff: Diff) -> Figure:
    """Return charts of each checkpoint's gain against its drift, one for each task.

    Without a task, the figure shows drift by checkpoint, or is empty for a single checkpoint.
    """
    measured = [(model, model.main_drift.kl) for model in diff.models if model.main_drift]
    names = [model.name for model, _ in measured]
    style = Style.numbered(1)
    charts = []
    labels = distinct_names(names, 14)
    for task in dict.fromkeys(task.name for model, _ in measured for task in model.tasks):
        points = [Point(0, 0, label="base", tooltip="the base model")]
        for (model, kl), label in zip(measured, labels, strict=True):
            for result in model.tasks:
                if result.name != task:
                    continue
                gain = result.change
                tooltip = f"{model.name}: gain {gain.value:z.3f}, drift {kl.value:.3f}"
                points.append(
                    Point(kl.value, gain.value, kl.interval, gain.interval, label, tooltip)
                )
        charts.append(
            Chart(task, "drift", "gain on the task", [Series("checkpoints", style, points, points)])
        )
    if charts:
        return Figure(
            "Gain against drift", charts, "Higher gained more, and further left kept more."
        )
    points = [
        Point(n, kl.value, None, kl.interval, "", f"{m.name}: {kl.value:.3f}")
        for n, (m, kl) in enumerate(measured)
    ]
    chart = Chart("", "checkpoint", "drift", [Series("checkpoints", style, points, points)], names)
    note = "With --task, `curlora diff` shows the gain beside it."
    return Figure("Drift", [chart] if len(points) > 1 else [], note)
