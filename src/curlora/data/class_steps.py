"""Load one step of a task that is split by class."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from curlora.config import TaskConfig
from curlora.config.tasks import ClassStep
from curlora.data.examples import Split, TaskData
from curlora.data.tables import format_names, label_key
from curlora.data.tasks import load_task
from curlora.errors import InputError
from curlora.hashing import digest


def load_step(
    task: TaskConfig,
    data_seed: int,
    data_dir: Path | None,
    dev: float | None = None,
    inherited: Sequence[str] = (),
) -> TaskData:
    """Load the whole task, and keep the rows of this step's classes. See `load_task`.

    The classes are shuffled by `data_seed`, and dealt into steps of nearly equal size.
    """
    assert isinstance(task, ClassStep) and task.split_by_class
    steps = task.split_by_class
    whole = load_task(
        task.model_copy(update={"name": task.whole}), data_seed, data_dir, dev, inherited
    )
    classes = sorted(
        whole.train.counts | whole.eval.counts, key=lambda name: digest(data_seed, label_key(name))
    )
    if steps >= len(classes):  # the first step needs two
        raise InputError(
            f"{task.whole}: `split_by_class` is {steps}, and there are {len(classes)} classes. "
            "Give fewer steps than classes."
        )
    places = np.array_split(np.arange(len(classes)), steps)[task.step - 1]
    own = {classes[place] for place in places}

    def kept(split: Split, role: str) -> Split:
        if not (rows := [row for row in split.examples if row.label in own]):
            raise InputError(
                f"{task.name}: there are no {role} rows of {format_names(sorted(own))}. "
                "Add rows, or lower `split_by_class`."
            )
        return Split(rows)

    return TaskData(
        task,
        list(dict.fromkeys([*inherited, *sorted(own)])),
        kept(whole.train, "training"),
        kept(whole.eval, "evaluation"),
        whole.notices,
        whole.dev and kept(whole.dev, "`dev`"),
    )
