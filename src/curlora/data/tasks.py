"""From a task's sources to its training, development and evaluation examples."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from curlora.config import RowSource, TaskConfig
from curlora.config.sources import FROM_PYTHON
from curlora.data.cells import listed
from curlora.data.examples import Split, TaskData
from curlora.data.labels import declared_classes, refuse_unknown_classes
from curlora.data.rows import Rows, read_labelled, read_unlabelled, wanted_columns
from curlora.data.sampling import hold_out, related_rows, sample_rows
from curlora.data.sources import open_source, open_unlabelled
from curlora.errors import WHERE_PATHS_START, InputError
from curlora.hashing import stream_seed

_HOLDOUT_SHARE, _HOLDOUT_CAP = 0.2, 2000


def load_task(
    task: TaskConfig,
    data_seed: int,
    data_dir: Path | None,
    dev: float | None = None,
    inherited: Sequence[str] = (),
) -> TaskData:
    """`inherited` are the classes that other tasks have given to this task's head."""
    _require_metric(task)
    if task.watch or not task.train:
        return _load_watched(task, data_seed, data_dir, inherited)
    rows = _read(task, task.train, "train", data_dir, [*declared_classes(task), *inherited])
    classes = _classes(task, rows, inherited)
    training = rows.usable
    if task.eval:
        evaluation, eval_notices = _evaluation(task, task.eval, classes, data_seed, data_dir)
    else:
        portion = task.holdout or max(1, min(round(_HOLDOUT_SHARE * len(training)), _HOLDOUT_CAP))
        training, held = _part(task, rows, training, portion, "holdout", data_seed)
        evaluation, eval_notices = rows.split(held), []
    training = _sample(task, rows, training, task.train, "train", data_seed)
    development = None
    if dev:
        training, held = _part(task, rows, training, dev, "dev", data_seed)
        development = rows.split(held)
    train = rows.split(training)
    _require_two_classes(task, rows, train, classes)
    notices = tuple(dict.fromkeys([*rows.notices, *eval_notices]))
    return TaskData(task, classes, train, evaluation, notices, development)


def load_eval(
    task: TaskConfig, classes: Sequence[str], data_seed: int, data_dir: Path | None
) -> Split:
    """A task's evaluation rows, without its training file."""
    if not task.eval_source:
        raise InputError(
            f"{task.name}: its evaluation rows are held out of its training file, so they cannot "
            "be read without it. Put the file back."
        )
    return _evaluation(task, task.eval_source, list(classes), data_seed, data_dir)[0]


def load_unlabelled(task: TaskConfig, rows_or_path: str | PathLike[str] | Any) -> Split:
    """Rows to predict: a file, a list of strings or dicts, or a data frame. None is left out."""
    columns = [task.messages] if task.messages else [*task.text, *(task.choices or ())]
    rows = read_unlabelled(task, open_unlabelled(rows_or_path, columns))
    return rows.split(rows.usable)


def _require_metric(task: TaskConfig) -> None:
    if task.metric == FROM_PYTHON:
        raise InputError(f"{task.name}: its `metric` was given from Python. Give it again.")
    if task.metric_function and not task.metric_function[0].is_file():
        raise InputError(
            f"{task.name}: `metric`: there is no file {task.metric_function[0]}. "
            + WHERE_PATHS_START
        )


def _load_watched(
    task: TaskConfig, data_seed: int, data_dir: Path | None, inherited: Sequence[str]
) -> TaskData:
    source = task.eval_source
    assert source
    rows = _read(task, source, "eval", data_dir, [*declared_classes(task), *inherited])
    if inherited:
        classes = list(inherited)
        refuse_unknown_classes(task, rows.table, rows.labels, rows.usable, classes)
    else:
        classes = _classes(task, rows, inherited)
    if len(classes) == 1:
        raise InputError(
            f'{rows.table.origin}: the column "{task.label}" is "{classes[0]}" in every row, so '
            "there is nothing to choose from. List the classes under `classes`."
        )
    evaluation = rows.split(_sample(task, rows, rows.usable, source, "eval", data_seed))
    return TaskData(task, classes, Split([]), evaluation, tuple(rows.notices))


def _read(
    task: TaskConfig, source: RowSource, role: str, data_dir: Path | None, known: list[str]
) -> Rows:
    table = open_source(source, task.name, role, data_dir, wanted_columns(task))
    return read_labelled(task, table, known, is_training=role == "train" or not known)


def _evaluation(
    task: TaskConfig, source: RowSource, classes: list[str], data_seed: int, data_dir: Path | None
) -> tuple[Split, list[str]]:
    rows = _read(task, source, "eval", data_dir, classes)
    if task.has_classes:
        refuse_unknown_classes(task, rows.table, rows.labels, rows.usable, classes)
    return rows.split(_sample(task, rows, rows.usable, source, "eval", data_seed)), rows.notices


def _classes(task: TaskConfig, rows: Rows, inherited: Sequence[str]) -> list[str]:
    if not task.has_classes:
        return []
    own = declared_classes(task, inherited) or sorted({rows.labels[row] for row in rows.usable})
    classes = list(dict.fromkeys([*inherited, *own]))
    refuse_unknown_classes(task, rows.table, rows.labels, rows.usable, classes)
    return classes


def _require_two_classes(task: TaskConfig, rows: Rows, train: Split, classes: list[str]) -> None:
    """One month of a shared head may have one class; the head as a whole may not."""
    if len(train.counts) != 1 or (task.head and len(classes) > 1):
        return
    if len({rows.labels[row] for row in rows.usable}) > 1:
        remedy = "Raise `limit`, or use `sample: stratified`."
    elif task.head:
        remedy = "List the head's classes under `classes`."
    else:
        remedy = "Add rows of another class, or name another column with `label`."
    raise InputError(
        f'{rows.table.origin}: the column "{task.label}" is "{next(iter(train.counts))}" in every '
        f"training row, and a task needs more than a single class. {remedy}"
    )


def _strata(task: TaskConfig, rows: Rows, among: Sequence[int]) -> list[str]:
    return [rows.labels[row] for row in among] if task.has_classes else [""] * len(among)


def _sample(
    task: TaskConfig, rows: Rows, among: Sequence[int], source: RowSource, role: str, data_seed: int
) -> Sequence[int]:
    if source.limit is None and source.sample != "balanced":
        return among
    strata = _strata(task, rows, among)
    kept = sample_rows(strata, source.limit, source.sample, stream_seed(data_seed, role))
    if lost := sorted(set(strata) - {strata[row] for row in kept}):
        rows.notices.append(f"{task.name}: `{role}.limit` leaves no row of {listed(lost)}.")
    if len(kept) < min(source.limit or len(among), len(among)):
        rows.notices.append(
            f"{task.name}: `{role}.sample: balanced` keeps {len(kept):,} of {len(among):,} rows, "
            "since no class may have more than the rarest."
        )
    return [among[row] for row in kept]


def _part(
    task: TaskConfig, rows: Rows, among: Sequence[int], portion: float, setting: str, data_seed: int
) -> tuple[list[int], list[int]]:
    """The rows that stay for training, and those that `setting` holds out."""
    count = int(portion) if portion >= 1 else max(1, round(portion * len(among)))
    if count >= len(among):
        raise InputError(
            f"{task.name}: holding out {count:,} of {len(among):,} rows leaves none to train on. "
            f"Lower `{setting}`, or add rows."
        )
    strata = _strata(task, rows, among)
    groups = rows.groups and [rows.groups[row] for row in among]
    related = related_rows((rows.texts[row] for row in among), groups)
    held = hold_out(strata, related, count, stream_seed(data_seed, setting))
    if not held:
        remedy = "remove `dev`" if setting == "dev" else "give the task an `eval` file"
        raise InputError(
            f"{rows.table.origin}: no row can be held out, since identical texts and groups stay "
            f"together and every class needs a training row. Add rows, or {remedy}."
        )
    purpose = "`dev`" if setting == "dev" else "evaluation"
    notice = f"{task.name}: {len(held):,} of {len(among):,} rows are held out for {purpose}."
    if lost := sorted(set(strata) - {strata[row] for row in held}):
        notice += f" None of them is {listed(lost)}."
    rows.notices.append(notice)
    return [r for place, r in enumerate(among) if place not in held], [
        among[p] for p in sorted(held)
    ]
