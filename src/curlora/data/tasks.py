"""From a task's tables to its labelled examples."""

from pathlib import Path

from curlora.data.examples import Example, Split, TaskData
from curlora.data.sampling import sample_rows
from curlora.data.sources import locate
from curlora.data.table import Table, read_table
from curlora.errors import InputError
from curlora.experiment import RowSource, Task
from curlora.identity import stream_seed


def load_task(task: Task, data_seed: int, data_dir: Path | None) -> TaskData:
    train = load_split(task, "train", data_seed, data_dir)
    evaluation = load_split(task, "eval", data_seed, data_dir)
    named = dict.fromkeys((task.labels or {}).values())
    classes = task.classes or list(named or train.counts)
    if len(train.counts) < 2:
        raise InputError(f"{task.name}: the training rows have one class. A task needs two.")
    for example in (*train.examples, *evaluation.examples):
        if example.label not in classes:
            raise InputError(
                f'{example.where}: the label "{example.label}" is not among the task\'s classes '
                f"({', '.join(classes)}). Correct it, or list it under `classes`."
            )
    return TaskData(task, classes, train, evaluation)


def load_split(task: Task, role: str, data_seed: int, data_dir: Path | None) -> Split:
    source: RowSource = getattr(task, role)
    table = read_table(locate(source, data_dir))
    if not len(table):
        raise InputError(f"{table.origin}: there are no rows.")
    texts = [table.column(name, "text") for name in task.text]
    groups = table.column(task.group, "group") if task.group else None
    labels = _labels(task, table)
    examples = []
    for row in sample_rows(labels, source.limit, source.sample, stream_seed(data_seed, role)):
        row_texts = tuple("" if column[row] is None else str(column[row]) for column in texts)
        if not "".join(row_texts).strip():
            raise InputError(f"{table.where(row)}: the text is empty. Fill it in, or delete it.")
        group = str(groups[row]) if groups else None
        examples.append(Example(str(row), row_texts, labels[row], table.where(row), group))
    return Split(examples)


def _labels(task: Task, table: Table) -> list[str]:
    labels = []
    for row, value in enumerate(table.column(task.label, "label")):
        if value is None or (task.labels and str(value) not in task.labels):
            raise InputError(
                f'{table.where(row)}: the column "{task.label}" holds {value}, which is not a '
                "class. Correct it, or name it under `labels`."
            )
        labels.append(task.labels[str(value)] if task.labels else str(value))
    return labels
