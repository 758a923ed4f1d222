"""A task's settings as a run folder keeps them: with no path that the folder would depend on."""

from pathlib import Path
from typing import Any

from curlora.experiment.tasks import Task
from curlora.identity import digest

_SCORING = ("eval", "metric", "max_new_tokens", "stop", "decoding", "normalize")


def task_settings(task: Task) -> dict[str, Any]:
    settings = task.model_dump(mode="json", exclude_defaults=True, exclude={"name", "training"})
    for source in (settings.get("train"), settings.get("eval")):
        if source and "path" in source:
            source["path"] = Path(source["path"]).name
    return settings


def training_rows_key(task: Task, data_seed: int, dev: float | None) -> str:
    """Covers the settings that decide which training rows a file gives."""
    settings = {key: value for key, value in task_settings(task).items() if key not in _SCORING}
    return digest(settings, task.eval is None, data_seed, dev)


def recorded_task(name: str, settings: dict[str, Any]) -> Task:
    """The task as far as it takes to put new rows to the model. Its sources are not real."""
    dropped = ("builtin", "eval", "holdout", "metric", "watch")
    kept = {key: value for key, value in settings.items() if key not in dropped}
    return Task.model_validate(kept | {"name": name, "train": "unused"})
