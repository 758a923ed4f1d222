"""How a task is put to the model. Each format owns its encoding, loss and scoring."""

from curlora.engine.formats.base import Task
from curlora.engine.formats.generation import GenerationTask
from curlora.engine.formats.head import HeadTask
from curlora.engine.formats.label_words import LabelWordsTask

__all__ = ["FORMATS", "Task"]

FORMATS: dict[str, type[Task]] = {
    "head": HeadTask,
    "label_words": LabelWordsTask,
    "generation": GenerationTask,
}
