"""Put a diff into sentences and tables, for every output format."""

import math
from collections.abc import Iterator

from rich.filesize import decimal

from curlora.diff.reasons import FELL_ON
from curlora.diff.results import (
    RULE,
    CheckResult,
    Diff,
    DriftResult,
    ModelDiff,
)
from curlora.findings.wording import format_signed, join_words
from curlora.render.changes import Change
from curlora.render.tables import MISSING, Cell, ReportTable, display_name
from curlora.stats.intervals import Estimate
from curlora.stats.paired import PROPORTIONS
from curlora.stats.paired_test import PairedTest
from curlora.store.types import DiffInfo

_MAX_NAMED = 4  # fallen checks that a sentence lists
_BRIEF_CHECKS = 4
_FEW_ROWS = 10  # no fall can be confirmed on fewer, so none is vouched for
_BRIEF_CLASSES = 10


def focus(diff: Diff) -> ModelDiff:
    """Return the model to show in detail: the last one measured, which would be shipped."""
    measured = [model for model in diff.models if model.status != "unmeasured"]
    return (measured or diff.models)[-1]


def describe_model(model: ModelDiff) -> str:
    """Return a sentence with the verdict on one model, and one for each of its tasks."""
    if model.status == "unmeasured":
        return f"{model.name} is not measured yet. Run the same command again."
    drift = max(model.drift, key=lambda each: each.kl.value, default=None)
    size = f" (drift {format_nats(drift.kl.value)})" if drift else ""
    other, _ = model.sides
    if model.status == "broken":
        sentence = f"{model.name} is broken: {'; '.join(harms(model))}{size}"
    elif model.status == "inconclusive":
        sentence = f"{model.name} is inconclusive: {'; '.join(harms(model))}{size}"
    elif model.classes:
        sentence = f"{model.name} shows no detectable fall on any of {len(model.classes):,} classes"
    elif model.status == "moved":
        how = [reason.summary for reason in model.reasons if reason.cause != "drift"]
        why = f": {'; '.join(dict.fromkeys(how[:_MAX_NAMED]))}" if how else ""
        sentence = (
            f"{model.name} has moved from the {other}{size}, with {_describe_checks(model)}{why}"
        )
    elif drift:
        sentence = (
            f"{model.name} is intact: it is close to the {other}{size}, with "
            f"{_describe_checks(model)}"
        )
    else:
        sentence = f"{model.name} shows {_describe_checks(model)}"
    return " ".join([f"{sentence}.", *map(_task_sentence, model.tasks)])


def harms(model: ModelDiff) -> list[str]:
    """Return a phrase for each reason that gives a model its status, such as "it no longer stops".

    The checks that fell share one phrase, and drift has one only if there is no other.
    """
    summaries = [
        r.summary for r in model.reasons if r.status == model.status and r.cause != "drift"
    ]
    fallen = [each.removeprefix(FELL_ON) for each in summaries if each.startswith(FELL_ON)]
    phrases = [each for each in dict.fromkeys(summaries) if not each.startswith(FELL_ON)][
        :_MAX_NAMED
    ]
    if len(fallen) > _MAX_NAMED:
        fallen = [*fallen[:_MAX_NAMED], f"{len(fallen) - _MAX_NAMED} more"]
    if fallen:
        phrases.append(FELL_ON + join_words(fallen))
    return phrases or [reason.summary for reason in model.reasons[:1]]


def describe_not_measured(diff: Diff) -> str:
    """Return the sentence that says what the verdicts do not cover, or ""."""
    return f"Not looked at: {'; '.join(diff.not_measured)}." if diff.not_measured else ""


def describe_sound_checks(model: ModelDiff) -> str:
    """Return the sentence that lists the checks which the brief table leaves out, or ""."""
    names = [
        c.name for c in model.checks if c.base_can and not _is_notable(c) and c.rows >= _FEW_ROWS
    ]
    return f"No detectable fall on {join_words(names)}." if names else ""


def _is_notable(check: CheckResult) -> bool:
    """Return whether a result needs a row in the brief table, because it is the user's or fell."""
    return check.kind != "check" or _change(check).verdict in ("lower", "maybe lower")


def _describe_checks(model: ModelDiff) -> str:
    """Return a phrase that sums up the checks and benchmarks of a model that is not broken."""
    if not model.checks:
        return "no check run"
    tested = [check for check in model.checks if check.kind != "task" and check.base_can]
    slight = [check.name for check in tested if check.verdict == "lower"]
    if slight:
        return f"a fall of under 2 points on {join_words(slight)}"
    doubted = [check.name for check in tested if _change(check).verdict == "maybe lower"]
    if doubted:
        return f"no confirmed fall, though {join_words(doubted)} may have fallen"
    if not tested:
        return f"no result, since the {model.sides[0]} can do none of the checks"
    if len(tested) == 1:
        return f"no detectable fall on {tested[0].name}"
    return f"no detectable fall on the {len(tested)} checks that the {model.sides[0]} can do"


def recommendation(diff: Diff, info: DiffInfo | None) -> str:
    """Return the text that says which checkpoint to use, or "" for a diff of a single model.

    Args:
        diff: The comparison.
        info: If it has a `max_drift`, as after `watch`, the text names the last checkpoint within
            that limit, or says that there is none.
    """
    if info and info.max_drift is not None:
        within = f"with a drift of at most {info.max_drift}"
        if diff.recommended:
            return f"The last checkpoint {within} is {info.locations[diff.recommended]}."
        last = focus(diff)
        if last.drift and last.drift[0].kl.value <= info.max_drift:
            return f"The drift of {last.name} is within {info.max_drift}, but it has no checkpoint."
        return f"No checkpoint on disk was measured {within}."
    if len(diff.models) == 1:
        return ""
    if info and info.deployments:
        if not any(each.is_file for each in info.deployments.values()):
            return ""
        if diff.recommended:
            return f"The smallest file that is intact is {diff.recommended}."
        return "No file is recommended, since none is intact."
    if all(model.status == "broken" for model in diff.models):
        return "No checkpoint is recommended, since all are broken."
    return f"Recommended: {diff.recommended or 'none'}. {RULE}"


def diff_tables(diff: Diff, is_brief: bool = False) -> list[ReportTable]:
    """Return the tables of a diff. If `is_brief`, only those that the terminal has room for."""
    shown = [focus(diff)] if is_brief else diff.models[::-1]
    overview = _deployments_table if diff.models[0].deployment else _overview_table
    tables = [overview(diff)] if len(diff.models) > 1 else []
    for model in shown:
        tables.append(_checks_table(model, is_brief))
        tables.append(_classes_table(model, _BRIEF_CLASSES if is_brief else None))
        if not is_brief:
            tables += _drift_tables(model)
    return [table for table in tables if table.rows]


def describe_drift(found: DriftResult) -> str:
    """Return a sentence or two on one drift result: its size, and the topics that moved most."""
    topics = [f"{topic} ({format_nats(kl.value)})" for topic, kl in found.by_topic.items()][:2]
    most = f" It is largest on {join_words(topics)}." if topics and found.kl.value >= 0.001 else ""
    ends = _estimate_cell(found.kl).detail
    interval = f" ({ends})" if ends else ""
    return (
        f"Drift on {found.source}: {format_nats(found.kl.value)} nats a token{interval}, and "
        f"{format_nats(found.first_token_kl.value)} on the first; the top token is the same "
        f"{found.same_top_token.value:.0%} of the time.{most}"
    )


def _task_sentence(task: CheckResult) -> str:
    """Return a sentence that says how a task's score changed from the base to the fine-tune."""
    change = _change(task)
    verb = {"higher": "rose", "lower": "fell"}.get(task.verdict, "went")
    doubt = f" ({change.doubt})" if change.doubt else ""
    scores = f"from {task.base:.2f} to {task.tuned:.2f}{doubt}"
    return f"On its task {task.name}, {display_name(task.metric)} {verb} {scores}."


def _change(check: CheckResult) -> Change:
    """Return a check's paired test as a `Change`, which puts the result into words."""
    test = PairedTest(
        estimate=check.change, **check.model_dump(include={"verdict", "within", "rows_needed"})
    )
    return Change(test, "points" if check.metric in PROPORTIONS else "plain")


def _verdict_text(check: CheckResult) -> str:
    """Return the words for a check's verdict column, such as "FELL" or "too few rows to tell"."""
    change = _change(check)
    if change.verdict in ("higher", "lower"):
        return "rose" if change.verdict == "higher" else "FELL"
    if not check.base_can:
        return "the base cannot do it"
    words = {
        "maybe higher": "may have risen",
        "maybe lower": "may have fallen",
        "untested": "untested",
    }
    if change.verdict == "not detectable" and check.change.interval:
        worst = -check.change.interval[0]
        if change.scale == "points" and 0 < worst < 0.25:
            return f"no fall above {math.ceil(100 * worst)} points"
        return "too few rows to tell"
    return words.get(change.verdict) or change.bound


def _checks_table(model: ModelDiff, is_brief: bool) -> ReportTable:
    """Return the table of a model's tasks and then its checks, each with the worst change first.

    If `is_brief`, it has only the tasks, the benchmarks and the worst of the checks that fell.
    """
    order = sorted(model.checks, key=lambda c: (c.kind != "task", not c.base_can, c.change.value))
    note = ""
    if is_brief:
        order = [check for check in order if _is_notable(check)]
        more = [check for check in order if check.kind == "check"][_BRIEF_CHECKS:]
        order = [check for check in order if check not in more]
        if more:
            note = f"It is also lower on {join_words([check.name for check in more])}."
    header = ["", "verdict", *model.sides, "change", "interval", "lost", "gained", "rows"]
    rows = [_check_row(check) for check in order]
    return ReportTable(f"{model.name} against the {model.sides[0]}", header, rows, note, labels=2)


def _check_row(check: CheckResult) -> list[Cell]:
    """Return the cells of one check's row in `_checks_table`."""

    def format_change(value: float) -> str:
        if check.metric in PROPORTIONS:
            return format_signed(100 * value, 0 if check.rows < 200 else 1)
        return format_signed(value, 2)

    digits = 2 if check.rows < 200 else 3
    texts = [
        f"{check.name} (task)" if check.kind == "task" else check.name,
        _verdict_text(check),
        f"{check.base:.{digits}f}",
        f"{check.tuned:.{digits}f}",
        format_change(check.change.value),
        " to ".join(map(format_change, check.change.interval or ())),
        f"{check.lost:,}",
        f"{check.gained:,}",
        f"{check.rows:,}",
    ]
    return [Cell(text) for text in texts]


def _classes_table(model: ModelDiff, most: int | None) -> ReportTable:
    """Return the table of a classifier's recall by class, worst first, with up to `most` rows."""
    rows = []
    for each in model.classes[:most]:
        name = f"{each.task}: {each.name}" if len(model.tasks) > 1 else each.name
        went_to = next((f"{name} ({count:,})" for name, count in each.went_to.items()), "")
        verdict = _verdict_text(each) if each.base_can else "new"
        numbers = (f"{each.base:.2f}", f"{each.tuned:.2f}", f"{each.lost:,}", f"{each.gained:,}")
        rows.append([*map(Cell, (name, verdict, went_to, *numbers, f"{each.rows:,}"))])
    header = ["class", "verdict", "lost to", "base", "tuned", "lost", "gained", "rows"]
    note = "The verdicts are corrected for the number of classes."
    more = len(model.classes) - len(rows)
    if more:
        note += f" report.html has {more:,} more."
    return ReportTable(
        f"Recall of {model.name} by class, worst first", header, rows, note, labels=3
    )


def _task_names(diff: Diff) -> list[str]:
    return list(dict.fromkeys(task.name for model in diff.models for task in model.tasks))


def _task_scores(model: ModelDiff, tasks: list[str]) -> list[str]:
    """Return a model's score on each of these tasks, or "-" where it has none."""
    scores = {task.name: f"{task.tuned:.2f}" for task in model.tasks}
    return [scores.get(task, "-") for task in tasks]


def _overview_table(diff: Diff) -> ReportTable:
    """Return a table with a row for each checkpoint: its status, task scores and drift."""
    tasks = _task_names(diff)
    rows = []
    for model in diff.models:
        drift = model.main_drift
        cells = [model.name, model.status, *_task_scores(model, tasks)]
        cells.append(format_nats(drift.kl.value) if drift else "-")
        cells.append("-" if not drift or drift.collapsed is None else f"{drift.collapsed:.0%}")
        cells.append(str(len(model.damaged)) if model.checks else "-")
        rows.append(list(map(Cell, cells)))
    return ReportTable(
        "Each checkpoint",
        ["", "status", *tasks, "drift", "collapsed", "checks fallen"],
        rows,
        labels=2,
    )


def _deployments_table(diff: Diff) -> ReportTable:
    """Return the table of size against damage, with the smallest file first and servers last."""
    tasks = _task_names(diff)
    rows = []
    for model in diff.models:
        assert model.deployment
        size, drift = model.deployment.size, model.main_drift
        cells = [model.name, model.status, decimal(size) if size else "-"]
        cells += _task_scores(model, tasks)
        cells.append(format_nats(drift.kl.value) if drift else "-")
        cells.append(f"{drift.same_top_token.value:.0%}" if drift else "-")
        cells.append(str(len(model.damaged)) if model.checks else "-")
        rows.append((size or math.inf, list(map(Cell, cells))))
    rows.sort(key=lambda row: row[0])
    header = ["", "status", "size", *tasks, "drift", "same top token", "checks fallen"]
    return ReportTable("Size against damage", header, [cells for _, cells in rows], labels=2)


def describe_deployment(model: ModelDiff) -> str:
    """Return the sentences that say how a GGUF file or a server was measured, or ""."""
    deployment = model.deployment
    if not deployment:
        return ""
    sentences = []
    if model.drift and deployment.is_file:
        sentences.append("That is of the file's weights, run by Transformers.")
    elif model.drift:
        sentences.append(
            "That is reverse top-k drift, a lower bound: the server wrote, and the reference "
            "scored its likeliest tokens. The server differs from itself by "
            f"{format_nats(deployment.own_drift)}."
        )
    if deployment.strength is not None:
        sentences.append(f"It shows {deployment.strength:z.0%} of the adapter's effect.")
    return " ".join(sentences)


def _drift_tables(model: ModelDiff) -> Iterator[ReportTable]:
    """Yield the table of a model's drift on each source, and on each topic of the prompts."""
    rows = []
    for found in model.drift:
        figures = map(_estimate_cell, (found.kl, found.first_token_kl, found.same_top_token))
        rows.append([Cell(found.source, f"{found.tokens:,} tokens"), *figures])
        rows += [
            [Cell(f"{found.source}: {t}"), _estimate_cell(kl), MISSING, MISSING]
            for t, kl in found.by_topic.items()
        ]
    slight, far = model.drift_limits
    note = (
        f"Drift is the mean KL divergence from the {model.sides[0]} model's next token, in nats, "
        f"with a 95% interval. Up to {slight:.2g} counts as close, and above {far:.2g} as broken."
    )
    yield ReportTable(
        f"Drift of {model.name}", ["", "drift", "first token", "same top token"], rows, note
    )


def _estimate_cell(found: Estimate) -> Cell:
    """Return a cell with an estimate and, as its detail, the interval if that has any width."""
    ends = found.interval
    return Cell(
        format_nats(found.value),
        " to ".join(map(format_nats, ends)) if ends and ends[0] < ends[1] else "",
    )


def format_nats(value: float) -> str:
    """Format a KL divergence with three decimals below 0.1, two below 10, and otherwise one."""
    if value < 0.1:
        return f"{value:.3f}"
    if value < 10:
        return f"{value:.2f}"
    return f"{value:.1f}"
