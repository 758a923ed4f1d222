"""Load a task: read its sources, then sample and hold out its train, dev and eval splits."""

from collections.abc import Sequence
from pathlib import Path

from curlora.config import DataSource, RowSource, TaskConfig
from curlora.config.sources import FROM_PYTHON
from curlora.data.encoders import mixes_numbers_and_names
from curlora.data.examples import Split, TaskData
from curlora.data.labels import declared_classes
from curlora.data.old_reading import is_old_reading
from curlora.data.parsed_columns import ParsedColumns
from curlora.data.row_sampling import cluster_rows, pick_held_out, sample_by_class
from curlora.data.rows import (
    input_columns,
    read_labelled,
    read_unlabelled,
    refuse_bad_replies,
    wanted_columns,
)
from curlora.data.sources import keep_matching, open_corpus, open_source, open_unlabelled
from curlora.errors import WHERE_PATHS_START, InputError
from curlora.hashing import stream_seed
from curlora.names import format_names, shorten

# By default, a task with no `eval` source holds out this share of its rows, up to the cap.
_HOLDOUT_SHARE = 0.2
_HOLDOUT_CAP = 2000


class SingleClassError(InputError):
    """All training rows of a task have one class, which is `label`."""

    label: str


class OtherNotationError(InputError):
    """A task's `labels` are numbers and its head's classes are names, or the reverse."""

    labels: list[str]


def load_task(
    task: TaskConfig,
    data_seed: int,
    data_dir: Path | None,
    dev: float | None = None,
    inherited: Sequence[str] = (),
    new_names: Sequence[str] = (),
) -> TaskData:
    """Read a task's sources and divide the rows into splits.

    Args:
        task: The task's settings.
        data_seed: Seeds the sampling and the holding out.
        data_dir: The folder of built-in data sets, or None for the Hub.
        dev: The share or number of training rows to hold out for development, if any.
        inherited: The classes that other tasks have given to this task's head.
        new_names: What `amend` has since renamed classes to. Evaluation rows may have these too.
    """
    _require_metric(task)
    if task.watch or not task.train:
        return _load_eval_only(
            task, data_seed, data_dir, [*dict.fromkeys([*inherited, *new_names])]
        )
    rows = _read_rows(task, task.train, "train", data_dir, [*declared_classes(task), *inherited])
    classes = _find_classes(task, rows, inherited)
    _require_known_classes(task, rows, classes)
    _refuse_other_notation(task, rows, inherited)
    training = rows.usable
    if task.eval:
        known = [*classes, *new_names]
        evaluation, eval_notices = _read_eval(task, task.eval, known, data_seed, data_dir)
    else:
        portion = task.holdout or max(1, min(round(_HOLDOUT_SHARE * len(training)), _HOLDOUT_CAP))
        training, held = _hold_out(task, rows, training, portion, "holdout", data_seed)
        evaluation = rows.split(held)
        eval_notices = []
    training = _sample(task, rows, training, task.train, "train", data_seed)
    development = None
    if dev:
        training, held = _hold_out(task, rows, training, dev, "dev", data_seed)
        development = rows.split(held)
    train = rows.split(training)
    is_shared = bool(task.head) or len(inherited) > 1
    _require_two_classes(task, rows, train, classes, is_shared)
    notices = tuple(dict.fromkeys([*rows.notices, *eval_notices]))
    return TaskData(task, classes, train, evaluation, notices, development)


def load_eval(
    task: TaskConfig, classes: Sequence[str], data_seed: int, data_dir: Path | None
) -> Split:
    """Read a task's evaluation split without opening its training file.

    Args:
        task: The task's settings.
        classes: The classes that the task was trained with.
        data_seed: Seeds the sampling.
        data_dir: The folder of built-in data sets, or None for the Hub.
    """
    if not task.eval_source:
        raise InputError(
            f"{task.name}: its evaluation rows are held out of its training file, so they cannot "
            "be read without it. Put the file back."
        )
    return _read_eval(task, task.eval_source, list(classes), data_seed, data_dir)[0]


def load_unlabelled(task: TaskConfig, source: DataSource) -> ParsedColumns:
    """Read a task's inputs from a source without labels, and return the parsed rows to predict.

    Args:
        task: Names the input columns.
        source: A file with the options for reading it, or rows from Python.
    """
    if not task.spec.has_answers:
        raise InputError(f"{task.name}: is a text to learn, and has no answers to predict.")
    return read_unlabelled(task, open_unlabelled(source, input_columns(task)))


def _require_metric(task: TaskConfig) -> None:
    """Raise `InputError` if the task's custom metric function is no longer available."""
    if task.metric == FROM_PYTHON:
        raise InputError(f"{task.name}: its `metric` was given from Python. Give it again.")
    if task.metric_function and not task.metric_function[0].is_file():
        path = task.metric_function[0]
        raise InputError(f"{task.name}: `metric`: there is no file {path}. {WHERE_PATHS_START}")


def _load_eval_only(
    task: TaskConfig, data_seed: int, data_dir: Path | None, inherited: Sequence[str]
) -> TaskData:
    """Load a task that is evaluated but never trained (`watch: true`)."""
    source = task.eval_source
    assert source
    rows = _read_rows(task, source, "eval", data_dir, [*declared_classes(task), *inherited])
    classes = list(inherited) or _find_classes(task, rows, ())
    _require_known_classes(task, rows, classes)
    if len(classes) == 1:
        raise InputError(
            f'{rows.table.origin}: the column "{task.label}" is "{classes[0]}" in every row, so '
            "there is nothing to choose from. List the classes under `classes`."
        )
    evaluation = rows.split(_sample(task, rows, rows.usable, source, "eval", data_seed))
    return TaskData(task, classes, Split([]), evaluation, tuple(rows.notices))


def _read_rows(
    task: TaskConfig, source: RowSource, role: str, data_dir: Path | None, known: list[str]
) -> ParsedColumns:
    """Open one of a task's sources, apply its `where` filter, and parse the inputs and labels.

    `role` is "train" or "eval", and `known` lists the classes whose spelling is already settled.
    """
    table = None if task.spec.has_answers else open_corpus(source)
    if table is None:
        extra_columns = list(source.where or ())
        if task.tools:
            extra_columns.append(task.tools)
        table = open_source(source, task.name, role, data_dir, wanted_columns(task))
        table = keep_matching(table.with_nested(extra_columns), source)
        refuse_bad_replies(task, table, source)
    return read_labelled(task, table, known, is_training=role == "train" or not known)


def _read_eval(
    task: TaskConfig, source: RowSource, classes: list[str], data_seed: int, data_dir: Path | None
) -> tuple[Split, list[str]]:
    """Read and sample a task's evaluation source. Return the split, and notices for the user."""
    rows = _read_rows(task, source, "eval", data_dir, classes)
    _require_known_classes(task, rows, classes)
    return rows.split(_sample(task, rows, rows.usable, source, "eval", data_seed)), rows.notices


def _find_classes(task: TaskConfig, rows: ParsedColumns, inherited: Sequence[str]) -> list[str]:
    """Return the inherited classes, then the task's declared classes or else those in its rows."""
    if not task.has_classes:
        return []
    task_classes = declared_classes(task, inherited) or sorted(
        {rows.labels[row] for row in rows.usable}
    )
    return list(dict.fromkeys([*inherited, *task_classes]))


def _require_known_classes(task: TaskConfig, rows: ParsedColumns, classes: list[str]) -> None:
    """Raise `InputError` at the first usable row whose label is not among `classes`."""
    if not task.has_classes:
        return
    allowed = set(classes)
    for row in rows.usable:
        if rows.labels[row] not in allowed:
            reason = "is not among the classes" if declared_classes(task) else "was never trained"
            problem = (
                f'holds "{shorten(rows.labels[row])}", which {reason} ({format_names(classes)})'
            )
            remedy = "Correct it, or list every class under `classes`."
            raise rows.table.error(row, task.label, f"{problem}. {remedy}")


def _refuse_other_notation(task: TaskConfig, rows: ParsedColumns, inherited: Sequence[str]) -> None:
    """Raise if the task's labels are numbers and its shared head's are names, or the reverse.

    Otherwise 0 and 1 would silently become new classes beside "negative" and "positive".
    """
    if not inherited or declared_classes(task) or is_old_reading():
        return
    task_classes = sorted({rows.labels[row] for row in rows.usable})
    if mixes_numbers_and_names(task_classes, inherited):
        error = OtherNotationError(
            f"{task.name}: its labels are {format_names(task_classes)}, and its head's classes are "
            f"{format_names([*inherited])}, so they cannot be matched. Say which is which under "
            "`labels` or, if they are new classes, list them under `classes`."
        )
        error.labels = task_classes
        raise error


def _require_two_classes(
    task: TaskConfig, rows: ParsedColumns, train: Split, classes: list[str], is_shared: bool
) -> None:
    """Raise if all training rows have one class, unless a shared head has others."""
    if len(train.counts) != 1 or (is_shared and len(classes) > 1):
        return
    if len({rows.labels[row] for row in rows.usable}) > 1:
        remedy = "Raise `limit`, or use `sample: stratified`."
    elif task.head:
        remedy = "List the head's classes under `classes`."
    else:
        remedy = "Add rows of another class, or name another column with `label`."
    [label] = train.counts
    error = SingleClassError(
        f'{rows.table.origin}: the column "{task.label}" is "{label}" in every training row, and a '
        f"task needs more than a single class. {remedy}"
    )
    error.label = label
    raise error


def _strata(task: TaskConfig, rows: ParsedColumns, candidates: Sequence[int]) -> list[str]:
    """Return each candidate row's class for stratifying, or all "" for a task without classes."""
    return [rows.labels[row] for row in candidates] if task.has_classes else [""] * len(candidates)


def _sample(
    task: TaskConfig,
    rows: ParsedColumns,
    candidates: Sequence[int],
    source: RowSource,
    role: str,
    data_seed: int,
) -> Sequence[int]:
    """Return the row indices in `candidates` that the source's `limit` and `sample` keep.

    Notices about dropped rows or classes are added to `rows`.
    """
    if source.limit is None and source.sample != "balanced":
        return candidates
    strata = _strata(task, rows, candidates)
    kept = sample_by_class(strata, source.limit, source.sample, stream_seed(data_seed, role))
    missing_classes = sorted(set(strata) - {strata[row] for row in kept})
    if missing_classes:
        rows.notices.append(
            f"{task.name}: `{role}.limit` leaves no row of {format_names(missing_classes)}."
        )
    if len(kept) < min(source.limit or len(candidates), len(candidates)):
        rows.notices.append(
            f"{task.name}: `{role}.sample: balanced` keeps {len(kept):,} of {len(candidates):,} "
            "rows, since no class may have more than the rarest."
        )
    elif len(kept) < len(candidates) and not source.builtin:
        rows.notices.append(
            f"{task.name}: `{role}.limit` keeps {len(kept):,} of {len(candidates):,} rows."
        )
    return [candidates[row] for row in kept]


def _hold_out(
    task: TaskConfig,
    rows: ParsedColumns,
    candidates: Sequence[int],
    portion: float,
    setting: str,
    data_seed: int,
) -> tuple[list[int], list[int]]:
    """Split the row indices in `candidates`, and return (training rows, held-out rows).

    The split is stratified by class, and rows with equal texts or the same group stay together.

    Args:
        task: The task's settings.
        rows: The parsed rows. A notice about the split is added to them.
        candidates: The indices of the rows to split.
        portion: The share to hold out or, if at least 1, the number of rows.
        setting: The setting that asks for the split: "holdout" or "dev".
        data_seed: Seeds the choice of rows.
    """
    count = int(portion) if portion >= 1 else max(1, round(portion * len(candidates)))
    if count >= len(candidates):
        raise InputError(
            f"{task.name}: holding out {count:,} of {len(candidates):,} rows leaves none to "
            f"train on. Lower `{setting}`, or add rows."
        )
    strata = _strata(task, rows, candidates)
    groups = [rows.groups[row] for row in candidates] if rows.groups else None
    clusters = cluster_rows((rows.texts[row] for row in candidates), groups)
    held = pick_held_out(strata, clusters, count, stream_seed(data_seed, setting))
    if not held:
        remedy = "remove `dev`" if setting == "dev" else "give the task an `eval` file"
        raise InputError(
            f"{rows.table.origin}: no row can be held out, since identical texts and groups stay "
            f"together and every class needs a training row. Add rows, or {remedy}."
        )
    purpose = "`dev`" if setting == "dev" else "evaluation"
    notice = f"{task.name}: {len(held):,} of {len(candidates):,} rows are held out for {purpose}."
    missing_classes = sorted(set(strata) - {strata[row] for row in held})
    if missing_classes:
        notice += f" None of them is {format_names(missing_classes)}."
    rows.notices.append(notice)
    training = [row for index, row in enumerate(candidates) if index not in held]
    return training, [candidates[index] for index in sorted(held)]
