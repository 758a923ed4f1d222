"""The experiment as it was run, in a form that runs again."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML

from curlora.experiment.document import Document
from curlora.experiment.perplexity import Perplexity
from curlora.experiment.plan import Experiment
from curlora.experiment.sources import FROM_PYTHON
from curlora.experiment.tasks import Task


def as_yaml(experiment: Experiment, folder: Path, revision: str | None) -> str:
    """With the command line's changes, the model's commit, and paths relative to `folder`."""
    move = _Move(experiment.document, folder)
    values = dict(experiment.document.values)
    values["model"] = experiment.model.model_dump(exclude_unset=True)
    if revision:
        values["model"]["revision"] = revision
    else:
        values["model"]["name"] = move.written_path(experiment.model.name)
    values["methods"] = move.method_setting("methods", values["methods"])
    written = values["tasks"]
    values["tasks"] = [move.validated(task) for task in experiment.tasks]
    for task, entry in zip(values["tasks"], written, strict=True):
        if "training" in task:
            task["training"] = entry["training"]  # with its sweeps
    values["perplexity"] = [move.validated(text) for text in experiment.texts] or None

    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(_storable(values), text)
    return text.getvalue()


def _storable(value: Any) -> Any:
    """Rows, functions and classes from Python leave only a note that they were there."""
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_storable(item) for item in value]
    kind = next((kind for kind in (bool, int, float, str) if isinstance(value, kind)), None)
    if kind:  # not NumPy's or an enum's subclass of it
        return kind(getattr(value, "value", value))
    return None if value is None else FROM_PYTHON


@dataclass(frozen=True)
class _Move:
    """Rewrites paths for a file in `folder`."""

    document: Document
    folder: Path

    def path(self, path: Path) -> str:
        try:
            return Path(os.path.relpath(path, self.folder)).as_posix()
        except ValueError:  # on another Windows drive
            return path.absolute().as_posix()

    def written_path(self, path: str) -> str:
        return self.path(self.document.folder / Path(path).expanduser())

    def validated(self, value: Any) -> Any:
        if not isinstance(value, BaseModel):
            return self.path(value) if isinstance(value, Path) else value
        kept = value.model_fields_set | {"source"}
        block = {key: self.validated(item) for key, item in value if key in kept}
        if isinstance(value, Task) and value.metric_function:
            file, function = value.metric_function
            block["metric"] = f"{self.path(file)}:{function}"
        return block

    def method_setting(self, key: str, value: Any) -> Any:
        """Methods are kept as written, since validating them expands their sweeps."""
        if isinstance(value, list):
            return [self.method_setting(key, item) for item in value]
        match key, value:
            case _, {"sweep": values}:
                return {"sweep": self.method_setting(key, values)}
            case "methods", dict():
                return {name: self.method_setting(name, item) for name, item in value.items()}
            case "start_from", str():
                return self.written_path(value)
            case "strategy", str() if ":" in value:
                file, _, name = value.rpartition(":")
                return f"{self.written_path(file)}:{name}"
            case "strategy", {"name": "anchor", "text": text}:
                return value | {"text": self.method_setting("anchor", text)}
            case "strategy", {"name": name}:
                return value | {"name": self.method_setting(key, name)}
            case "anchor", str() | dict():
                return self.validated(self.document.validate(Perplexity, value))
        return value
