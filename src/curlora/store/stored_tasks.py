"""Recover a task whose training file is gone, from what the run folder stored about it."""

from dataclasses import dataclass
from pathlib import Path

from curlora.config import Experiment, TaskConfig
from curlora.config.saving import training_rows_key
from curlora.data.examples import AbsentSplit, Example, Split, TaskData
from curlora.data.tasks import load_eval
from curlora.store.files import read_table
from curlora.store.folder import RunFolder
from curlora.store.types import Manifest, SplitInfo


@dataclass(frozen=True)
class StoredTaskLoader:
    """Given to `load_inputs`, which calls it when a task's file is missing."""

    folder: RunFolder
    manifest: Manifest | None
    experiment: Experiment
    data_dir: Path | None

    def __call__(self, task: TaskConfig) -> TaskData | None:
        """Return the task without its training rows, if the folder has the same task."""
        seed, dev = self.experiment.file.data_seed, self.experiment.file.dev
        recorded = {info.name: info for info in self.manifest.tasks} if self.manifest else {}
        info = recorded.get(task.name)
        if not (info and info.train and info.train_key == training_rows_key(task, seed, dev)):
            return None
        if task.eval:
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


def _stored(path: Path, split: SplitInfo) -> Split | None:
    table = read_table(path, split.digest)
    if table is None:
        return None
    examples = []
    for number, row in enumerate(table.to_pylist(), start=1):
        values = {key: tuple(v) if isinstance(v, list) else v for key, v in row.items()}
        examples.append(Example(**values, where=f"{path}, row {number}"))  # type: ignore[arg-type]
    return Split(examples)
