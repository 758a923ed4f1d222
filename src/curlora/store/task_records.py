"""Record a task in a run folder: its description for the manifest, and its rows."""

from dataclasses import fields
from pathlib import Path

from curlora.config.metric_names import metric_name
from curlora.config.saving import task_settings
from curlora.data.examples import Example, Split, TaskData
from curlora.store.files import write_columns
from curlora.store.types import SCORING_VERSION, SplitInfo, TaskInfo


def task_info(data: TaskData) -> TaskInfo:
    """Return the manifest's record of a loaded task: its settings, classes and splits."""
    task = data.task
    return TaskInfo(
        name=data.name,
        format=task.format,
        metric=metric_name(task),
        head=task.head_name if task.spec.has_head else None,
        classes=data.classes,
        train=None if task.watch else split_info(data.train),
        dev=split_info(data.dev) if data.dev else None,
        eval=split_info(data.eval),
        settings=task_settings(task),
        scoring_version=SCORING_VERSION,
        drops_turns=data.drops_turns,
    )


def split_info(split: Split) -> SplitInfo:
    """Return a split's size, its class counts and its digest."""
    return SplitInfo(rows=len(split), classes=split.counts, digest=split.digest)


def write_rows(file: Path, split: Split) -> None:
    """Store a split's rows as a Parquet table, without the paths of the files they came from."""
    names = [field.name for field in fields(Example) if field.name != "where"]
    columns = {name: [getattr(row, name) for row in split.examples] for name in names}
    write_columns(file, columns, split.digest)
