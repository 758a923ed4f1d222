"""Load one step of a class-incremental task, which is a task with `split_by_class`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from curlora.config import TaskConfig
from curlora.config.tasks import ClassStep
from curlora.data.cells import label_key
from curlora.data.examples import Split, TaskData
from curlora.data.old_reading import is_old_reading
from curlora.data.tasks import load_task
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.names import format_names


class StepLoader:
    """Loads the steps of tasks, and reads each task's files only once for all of its steps."""

    def __init__(self) -> None:
        self._whole_tasks: dict[tuple[str, bool], TaskData] = {}

    def __call__(
        self,
        task: TaskConfig,
        data_seed: int,
        data_dir: Path | None,
        dev: float | None = None,
        inherited: Sequence[str] = (),
        new_names: Sequence[str] = (),
    ) -> TaskData:
        """Return one step's rows. The arguments are as in `load_task`."""
        assert isinstance(task, ClassStep)
        key = (task.whole, is_old_reading())
        if key not in self._whole_tasks:
            whole = task.model_copy(update={"name": task.whole})
            self._whole_tasks[key] = load_task(
                whole, data_seed, data_dir, dev, inherited, new_names
            )
        return _step_of(self._whole_tasks[key], task, data_seed, inherited)


def _step_of(
    whole: TaskData, task: ClassStep, data_seed: int, inherited: Sequence[str]
) -> TaskData:
    """Return only the rows of the classes in one step of the task `whole`.

    The classes are shuffled by `data_seed`, and divided into steps of nearly equal size.
    """
    assert task.split_by_class
    steps = task.split_by_class
    classes = sorted(
        whole.train.counts | whole.eval.counts, key=lambda name: digest(data_seed, label_key(name))
    )
    if steps >= len(classes):  # the first step needs two classes
        raise InputError(
            f"{task.whole}: `split_by_class` is {steps}, and there are {len(classes)} classes. "
            "Give fewer steps than classes."
        )
    indices = np.array_split(np.arange(len(classes)), steps)[task.step - 1]
    step_classes = {classes[index] for index in indices}

    def keep_step_rows(split: Split, role: str) -> Split:
        rows = [row for row in split.examples if row.label in step_classes]
        if not rows:
            raise InputError(
                f"{task.name}: there are no {role} rows of {format_names(sorted(step_classes))}. "
                "Add rows, or lower `split_by_class`."
            )
        return Split(rows)

    return TaskData(
        task,
        list(dict.fromkeys([*inherited, *sorted(step_classes)])),
        keep_step_rows(whole.train, "training"),
        keep_step_rows(whole.eval, "evaluation"),
        whole.notices,
        keep_step_rows(whole.dev, "`dev`") if whole.dev else whole.dev,
    )
