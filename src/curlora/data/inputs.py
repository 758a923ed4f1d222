"""Everything that an experiment reads."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from curlora.data.examples import TaskData
from curlora.data.sources import MissingFileError
from curlora.data.tasks import load_task
from curlora.data.texts import TextData, load_text
from curlora.data.windows import window_size
from curlora.errors import InputError
from curlora.experiment import Experiment, Task


@dataclass(frozen=True)
class Inputs:
    tasks: dict[str, TaskData]
    texts: dict[str, TextData]


def data_folder(given: str | os.PathLike[str] | None) -> Path | None:
    """The folder of built-in data sets, or None for the Hub."""
    name = given or os.environ.get("CURLORA_DATA_DIR")
    if not name:
        return None
    folder = Path(name).expanduser()
    if not folder.is_dir():
        setting = "--data-dir" if given else "CURLORA_DATA_DIR"
        raise InputError(f"{setting}: there is no folder {folder}.")
    return folder


def load_inputs(
    experiment: Experiment,
    data_dir: Path | None,
    recall: Callable[[Task], TaskData | None] = lambda _: None,
) -> Inputs:
    """`recall` may supply, from a run folder, a task whose training file is gone."""
    tasks = {}
    for task in experiment.tasks:
        try:
            tasks[task.name] = load_task(task, experiment.file.data_seed, data_dir)
        except MissingFileError:
            if not (recalled := recall(task)):
                raise
            tasks[task.name] = recalled
    return Inputs(tasks, {text.title: load_text(text, data_dir) for text in experiment.texts})


def refuse_long_inputs(experiment: Experiment, inputs: Inputs, model_limit: int | None) -> None:
    for text in inputs.texts.values():
        window_size(text, model_limit)
    for method in experiment.methods:
        for task, training in method.training.items():
            if model_limit and training.max_length > model_limit:
                raise InputError(
                    f"{task}: `max_length` is {training.max_length:,}, and the model reads at most "
                    f"{model_limit:,} tokens. Lower `training.max_length`."
                )
