"""How a task is put to the model. Each format owns its encoding, loss and scoring."""

from curlora.engine.formats.base import Task
from curlora.engine.formats.head import HeadTask

__all__ = ["FORMATS", "Task"]

FORMATS: dict[str, type[Task]] = {"head": HeadTask}
