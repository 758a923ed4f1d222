"""Write settings for a run folder, with no path that breaks when the folder moves."""

import io
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from curlora.config.document import Document
from curlora.config.experiment import Experiment, resolve
from curlora.config.key_defaults import SOURCE_DEFAULTS, TASK_DEFAULTS, without_defaults
from curlora.config.overrides import Overrides
from curlora.config.sources import FROM_PYTHON, TextConfig
from curlora.config.tasks import TaskConfig
from curlora.errors import InputError
from curlora.hashing import digest

_SCORING_SETTINGS = ("eval", "metric", "max_new_tokens", "stop", "decoding", "normalize")


def as_yaml(experiment: Experiment, folder: Path, revision: str | None) -> str:
    """Return the experiment, as it was run, as YAML text that can be run again.

    Args:
        experiment: The experiment, with the command line's overrides.
        folder: Where the file will be saved. Paths in the text are made relative to this folder.
        revision: The model's commit on the Hub, or None for a local model.
    """
    rewriter = _PathRewriter(experiment.document, folder)
    values = {key: value for key, value in experiment.document.values.items() if key != "only"}
    values["model"] = experiment.model.model_dump(exclude_unset=True)
    if revision:
        values["model"]["revision"] = revision
    else:
        values["model"]["name"] = rewriter.written_path(experiment.model.name)
    if "methods" in values:
        values |= _selection(experiment)
        values["methods"] = rewriter.method_setting("methods", values["methods"])
    written = values["tasks"]
    values["tasks"] = [rewriter.validated(task) for task in experiment.file.tasks]
    for task, entry in zip(values["tasks"], written, strict=True):
        if "training" in task:
            task["training"] = entry["training"]  # with its sweeps
    values["perplexity"] = [rewriter.validated(text) for text in experiment.texts] or None

    yaml = YAML(typ="safe", pure=True)
    text = io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(_storable(values), text)
    return text.getvalue()


def _selection(experiment: Experiment) -> dict[str, Any]:
    """Return the top-level YAML keys that limit a saved experiment to the selected methods.

    The result is a shorter `methods` list if that resolves to the same names, and otherwise an
    `only` list. It is empty if all methods were selected.
    """
    if not experiment.is_selection:
        return {}
    document, methods = experiment.document, experiment.methods
    entries = [document.values["methods"][index] for index in sorted({m.entry for m in methods})]
    fewer = replace(document, values=document.values | {"methods": entries, "only": []})
    # A name depends on the other entries, and part of a sweep cannot stand alone.
    with suppress(InputError):
        alone = resolve(fewer, Overrides()).methods
        if [(m.name, m.family) for m in alone] == [(m.name, m.family) for m in methods]:
            return {"methods": entries}
    return {"only": [method.name for method in methods]}


def _storable(value: Any) -> Any:
    """Return a copy of `value` that YAML can hold.

    Python objects, such as data frames, functions and classes, become the text `FROM_PYTHON`.
    """
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_storable(item) for item in value]
    kind = next((kind for kind in (bool, int, float, str) if isinstance(value, kind)), None)
    if kind:  # convert subclasses, such as NumPy floats and enums, to the built-in type
        return kind(getattr(value, "value", value))
    return None if value is None else FROM_PYTHON


@dataclass(frozen=True)
class _PathRewriter:
    """Makes the paths in the experiment `document` relative to `folder`, where it is saved."""

    document: Document
    folder: Path

    def path(self, path: Path) -> str:
        """Return `path` relative to `folder`, or absolute if it is on another Windows drive."""
        try:
            return Path(os.path.relpath(path, self.folder)).as_posix()
        except ValueError:  # on another Windows drive
            return path.absolute().as_posix()

    def written_path(self, path: str) -> str:
        """Rewrite a `path` that starts at the experiment file so that it starts at `folder`."""
        return self.path(self.document.folder / Path(path).expanduser())

    def validated(self, value: Any) -> Any:
        """Convert validated settings into a dict of those that were set, with paths rewritten.

        A `value` that is a path is rewritten, and any other single value is returned unchanged.
        """
        if not isinstance(value, BaseModel):
            return self.path(value) if isinstance(value, Path) else value
        kept = value.model_fields_set | {"source"}
        block = {key: self.validated(item) for key, item in value if key in kept}
        if isinstance(value, TaskConfig) and value.metric_function:
            file, function = value.metric_function
            block["metric"] = f"{self.path(file)}:{function}"
        return block

    def method_setting(self, key: str, value: Any) -> Any:
        """Return the raw `value` of a method's setting `key`, with the paths in it rewritten.

        Methods are saved as written, and not as validated, so that their sweeps survive.
        """
        if isinstance(value, list):
            return [self.method_setting(key, item) for item in value]
        match key, value:
            case _, {"sweep": values}:
                return {"sweep": self.method_setting(key, values)}
            case "methods", dict():
                return {name: self.method_setting(name, item) for name, item in value.items()}
            case "start_from", str():
                return self.written_path(value)
            case "methods" | "adapter" | "strategy", str() if ":" in value:
                file, _, name = value.rpartition(":")
                return f"{self.written_path(file)}:{name}"
            case "strategy", {"name": "anchor", "text": text}:
                return value | {"text": self.method_setting("anchor", text)}
            case "strategy", {"name": name}:
                return value | {"name": self.method_setting(key, name)}
            case "anchor", str() | dict():
                return self.validated(self.document.validate(TextConfig, value))
        return value


def task_settings(task: TaskConfig) -> dict[str, Any]:
    """Return a task's settings for the manifest, with each path cut to its file name."""
    settings = task.model_dump(mode="json", exclude={"name", "training"})
    settings = without_defaults(settings, TASK_DEFAULTS)
    for role in settings.keys() & {"train", "eval"}:
        source = settings[role] = without_defaults(settings[role], SOURCE_DEFAULTS)
        if "path" in source:
            source["path"] = Path(source["path"]).name
    return settings


def training_rows_key(task: TaskConfig, data_seed: int, dev: float | None) -> str:
    """Return a hash of the settings that decide which training rows are read from a file.

    Args:
        task: The task. Settings that affect only scoring are left out.
        data_seed: The seed by which rows are sampled and held out.
        dev: The share or number of training rows held out as a dev set, if any.
    """
    settings = {
        key: value for key, value in task_settings(task).items() if key not in _SCORING_SETTINGS
    }
    return digest(settings, task.eval is None, data_seed, dev)


def recorded_task(name: str, settings: dict[str, Any]) -> TaskConfig:
    """Rebuild the task `name` from the `settings` that `task_settings` stored in a manifest.

    The result is enough to predict with. Its training source is only a placeholder.
    """
    dropped = ("builtin", "eval", "holdout", "metric", "watch", "split_by_class", "whole", "step")
    kept = {key: value for key, value in settings.items() if key not in dropped}
    return TaskConfig.model_validate(kept | {"name": name, "train": "unused"})


def holds_same_settings(file: Path, text: str) -> bool:
    """Return whether a YAML file has the same values as `text`, ignoring comments and layout.

    Args:
        file: An experiment file, which may be missing or broken.
        text: What `as_yaml` returned.
    """
    yaml = YAML(typ="safe", pure=True)
    try:
        return bool(yaml.load(file.read_bytes()) == yaml.load(text))
    except (OSError, YAMLError):
        return False
