"""The experiment as it was run, in a form that runs again."""

import io
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from ruamel.yaml import YAML

from curlora.experiment.document import plain
from curlora.experiment.plan import Experiment
from curlora.experiment.sources import FROM_PYTHON, GivenRows
from curlora.experiment.tasks import Task


def as_yaml(experiment: Experiment, folder: Path, revision: str | None) -> str:
    """With the command line's changes, the model's commit, and paths relative to `folder`."""
    values = plain(experiment.document.values)
    values["model"] = experiment.model.model_dump(exclude_unset=True)
    if revision:
        values["model"]["revision"] = revision
    else:
        model_folder = experiment.document.folder / Path(experiment.model.name).expanduser()
        values["model"]["name"] = os.path.relpath(model_folder, folder)
    written = values["tasks"]
    values["tasks"] = [_relocated(task, folder) for task in experiment.tasks]
    for task, entry in zip(values["tasks"], written, strict=True):
        if "training" in task:
            task["training"] = entry["training"]  # with its sweeps
    values["perplexity"] = [_relocated(text, folder) for text in experiment.texts] or None

    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(values, text)
    return text.getvalue()


def _relocated(value: Any, folder: Path) -> Any:
    if isinstance(value, BaseModel):
        kept = value.model_fields_set | {"source"}
        block = {key: _relocated(item, folder) for key, item in value if key in kept}
        if isinstance(value, Task) and value.metric_function:
            file, function = value.metric_function
            block["metric"] = f"{_relocated(file, folder)}:{function}"
        return block
    if isinstance(value, GivenRows) or callable(value):
        return FROM_PYTHON
    return os.path.relpath(value, folder) if isinstance(value, Path) else plain(value)
