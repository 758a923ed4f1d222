"""Read the files of `--remove`, as the classifier's own files were read."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from curlora.config import DataSource, TaskConfig
from curlora.config.saving import recorded_task
from curlora.config.sources import READING_OPTIONS
from curlora.data.cells import label_key
from curlora.data.parsed_columns import ParsedColumns
from curlora.data.rows import input_columns, read_labelled, read_unlabelled, wanted_columns
from curlora.data.sources import open_source, open_unlabelled, require_path
from curlora.errors import InputError
from curlora.names import format_names
from curlora.store.manifest import TaskInfo


def read_rows_to_remove(
    file: Path, tasks: Sequence[TaskInfo], classes: Collection[str]
) -> ParsedColumns:
    """Read a file with the columns of the latest task that it fits. Labels may be absent.

    Args:
        file: The user's file.
        tasks: The head's trained tasks, oldest first.
        classes: Every name that the head's classes have or had.
    """
    require_path(file)
    errors = []
    for info in reversed(tasks):
        trained_on = info.settings.get("train") or {}
        is_alike = Path(trained_on.get("path", "")).suffix == file.suffix
        options = {k: v for k, v in trained_on.items() if is_alike and k in READING_OPTIONS}
        task = recorded_task(info.name, info.settings)
        task = task.model_copy(update={"group": None, "classes": None})
        try:
            parsed = _read(task, DataSource.model_construct(path=file, **options), classes)
        except InputError as error:
            errors.append(
                f"{error}\n--remove has no settings. Save the file as a plain CSV with "
                f"the columns {format_names(wanted_columns(task))}, or with the texts alone."
            )
            continue
        if not parsed.usable:
            raise InputError(f"{file}: has no rows. Give the rows to remove.")
        return parsed
    raise InputError(errors[0])


def _read(task: TaskConfig, source: DataSource, classes: Collection[str]) -> ParsedColumns:
    """Read a source's texts and, if it has the task's label column, their labels."""
    table = None
    with suppress(InputError):  # it may be a text on each line
        table = open_source(source, task.name, "train", None, wanted_columns(task))
    if table and table.with_nested([task.label]).matching(task.label):
        return read_labelled(task, table, sorted(classes), is_training=False)
    table = open_unlabelled(source, input_columns(task))
    known = set(map(label_key, classes))
    texts = {column for name in task.text for column in table.matching(name)}
    for column in set(table.columns) - texts:
        values = {label_key(str(cell)) for cell in table.cells[column] if cell is not None}
        # Taken for texts alone, the file would remove rows whose labels it does not have.
        if 2 * len(values & known) > len(values):
            raise InputError(
                f'{table.origin}: has classes in "{column}", and no column "{task.label}".'
            )
    return read_unlabelled(task, table)
