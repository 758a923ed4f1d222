"""A task as an experiment file gives it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from curlora.errors import suggest
from curlora.experiment.base import Name, OneOrMore, Settings, mistake
from curlora.experiment.builtin import BUILTIN, BUILTIN_TASKS
from curlora.experiment.sources import RowSource
from curlora.experiment.training import Training

_SPLITS = ("train", "eval")


def _names_by_value(labels: Any) -> Any:
    if isinstance(labels, list):
        labels = dict(enumerate(labels))
    if isinstance(labels, dict):
        return {str(value): str(name) for value, name in labels.items()}
    return labels


class Task(Settings):
    shorthand = "name"

    name: Name
    builtin: str | None = None
    """The built-in task to start from, where `name` is not already one."""
    format: Literal["head"] = "head"
    train: RowSource
    eval: RowSource
    text: Annotated[list[str], OneOrMore, Field(min_length=1)] = ["text"]
    """The column, or columns, that the model reads."""
    label: str = "label"
    """The column that holds each row's class."""
    labels: Annotated[dict[str, str], BeforeValidator(_names_by_value)] | None = None
    """A class name for each value in the label column; a list names the values 0, 1, ..."""
    classes: Annotated[list[str], Field(min_length=2)] | None = None
    """The head's outputs in order, if not simply the classes of the training rows."""
    group: str | None = None
    """A column whose equal values mark rows that are not independent of each other."""
    head: Name | None = None
    """Tasks that name the same head share it. By default each task has its own."""
    training: Training = Training()

    @property
    def head_name(self) -> str:
        return self.head or self.name

    @model_validator(mode="after")
    def _refuse_repeated_classes(self) -> Self:
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise mistake("names a class twice. Name each once.", "classes")
        return self


def with_builtin(entry: Any) -> Any:
    """Fill in what a task's entry leaves to the built-in task that it names."""
    task = {"name": entry} if isinstance(entry, str) else entry
    if not isinstance(task, dict):
        return task
    own = [split for split in _SPLITS if _names_a_place(task.get(split))]
    name = task.get("builtin", task.get("name"))
    if name not in BUILTIN_TASKS:
        if isinstance(name, str) and ("builtin" in task or not own):
            raise mistake(
                f'"{name}" is not a built-in task. {suggest(name, BUILTIN_TASKS)} '
                "For a task of your own, give its `train` file."
            )
        return task
    if len(own) == len(_SPLITS) and "builtin" not in task:
        return task
    defaults = BUILTIN[name].task
    filled = {"name": name, **defaults, **task}
    for split in _SPLITS:
        if split not in own and isinstance(filled[split], dict):
            filled[split] = {"builtin": name, **defaults[split], **task.get(split, {})}
    return filled


def _names_a_place(source: Any) -> bool:
    return isinstance(source, str) or (isinstance(source, dict) and "path" in source)
