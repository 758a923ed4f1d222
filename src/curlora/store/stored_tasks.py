"""Load a task as a run folder knows it: with its file gone, or read by an earlier version."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from curlora.config import Experiment, TaskConfig
from curlora.config.saving import training_rows_key
from curlora.data.examples import AbsentSplit, Example, Split, TaskData
from curlora.data.inputs import TaskLoader
from curlora.data.sources import MissingFileError
from curlora.data.tasks import load_eval
from curlora.errors import InputError
from curlora.store.files import read_table
from curlora.store.folder import RunFolder
from curlora.store.types import Manifest, SplitInfo, TaskInfo


class _FirstReleaseTask(TaskConfig):
    reads_as_first_release = True


@dataclass(frozen=True)
class StoredTaskLoader:
    """Given to `load_inputs`, so that work in the folder is never trained again."""

    folder: RunFolder
    manifest: Manifest | None
    experiment: Experiment
    data_dir: Path | None

    def __call__(self, load: TaskLoader, task: TaskConfig) -> TaskData:
        recorded = {info.name: info for info in self.manifest.tasks} if self.manifest else {}
        if not (info := recorded.get(task.name)):
            return load(task)
        try:
            data = load(task)
        except InputError as error:
            is_gone = isinstance(error, MissingFileError)
            found = self._without_file(task, info) if is_gone else _as_first_read(load, task, info)
            if not found:
                raise
            return found
        return data if _is_as_trained(data, info) else _as_first_read(load, task, info) or data

    def _without_file(self, task: TaskConfig, info: TaskInfo) -> TaskData | None:
        """Return the task without its training rows, if the folder has the same task."""
        seed, dev = self.experiment.file.data_seed, self.experiment.file.dev
        if not (info.train and info.train_key == training_rows_key(task, seed, dev)):
            return None
        if task.eval and not task.split_by_class:
            evaluation: Split | None = load_eval(task, info.classes, seed, self.data_dir)
        else:
            evaluation = _stored(self.folder.inputs_file(task.name), info.eval)
        dev_file = self.folder.inputs_file(task.name, "dev")
        held_out = _stored(dev_file, info.dev) if info.dev else None
        if evaluation is None or (info.dev and held_out is None):
            return None
        train = AbsentSplit(info.train.classes, info.train.digest, info.train.rows)
        notice = f"{task.name}: its training file is gone; going on from what was trained on it."
        return TaskData(task, info.classes, train, evaluation, (notice,), held_out)


def _is_as_trained(data: TaskData, info: TaskInfo) -> bool:
    return not info.train or data.train.digest == info.train.digest


def _as_first_read(load: TaskLoader, task: TaskConfig, info: TaskInfo) -> TaskData | None:
    """Return the task as the first release read it, if those are the rows that were trained on."""
    if task.split_by_class:  # which it did not have
        return None
    with suppress(InputError):
        data = load(_FirstReleaseTask.model_construct(task.model_fields_set, **dict(task)))
        if _is_as_trained(data, info):
            lost = "tools, reasoning and weights" if task.messages else "lists of labels"
            notice = (
                f"{task.name}: is read as it was when this folder was trained, without regard to "
                f"its {lost}. To have them read, use another --out."
            )
            return replace(data, notices=(*data.notices, notice))
    return None


def _stored(path: Path, split: SplitInfo) -> Split | None:
    table = read_table(path, split.digest)
    if table is None:
        return None
    examples = []
    for number, row in enumerate(table.to_pylist(), start=1):
        values = {key: tuple(v) if isinstance(v, list) else v for key, v in row.items()}
        examples.append(Example(**values, where=f"{path}, row {number}"))  # type: ignore[arg-type]
    return Split(examples)
