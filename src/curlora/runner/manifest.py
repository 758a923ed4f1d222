"""What the folder records about an experiment as a whole."""

import os
import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from curlora.data.examples import Split, TaskData
from curlora.experiment import Experiment, Task
from curlora.experiment.saving import as_yaml
from curlora.records import tables
from curlora.records.atomic import write_atomically
from curlora.records.folder import RunFolder
from curlora.records.types import Finding, Manifest, ModelInfo, SplitInfo, TaskInfo, TextInfo
from curlora.runner.workbench import Workbench

_PACKAGES = ("curlora-continual-eval", "torch", "transformers", "peft", "tokenizers")


def describe(
    experiment: Experiment, bench: Workbench, folder: RunFolder, findings: list[Finding]
) -> Manifest:
    texts = [
        TextInfo(
            name=name,
            digest=bench.inputs.texts[name].digest,
            window=text.window,
            stride=text.stride,
            scored_tokens=text.scored_tokens,
        )
        for name, text in bench.windows.items()
    ]
    return Manifest(
        name=experiment.name,
        note=experiment.file.note,
        published=experiment.file.published,
        model=_model_info(bench, folder.path),
        tasks=[_task_info(data) for data in bench.inputs.tasks.values()],
        texts=texts,
        findings=findings,
        environment=_environment(bench),
    )


def write_inputs(experiment: Experiment, bench: Workbench, folder: RunFolder) -> None:
    """Keep the experiment and, unless it forbids that, the evaluation rows."""
    text = as_yaml(experiment, folder.path, bench.files.commit)
    write_atomically(folder.path / "experiment.yaml", text)
    for name, data in bench.inputs.tasks.items():
        if not experiment.file.store_text:
            folder.inputs_file(name).unlink(missing_ok=True)
            continue
        rows = [asdict(example) for example in data.eval.examples]
        columns = {key: [row[key] for row in rows] for key in rows[0] if key != "where"}
        tables.write_columns(folder.inputs_file(name), columns, data.eval.digest)


def task_settings(task: Task) -> dict[str, Any]:
    """A task's own settings, with each file called by its name alone."""
    settings = task.model_dump(mode="json", exclude_defaults=True, exclude={"name", "training"})
    for source in settings.values():
        if isinstance(source, dict) and "path" in source:
            source["path"] = Path(source["path"]).name
    return settings


def _task_info(data: TaskData) -> TaskInfo:
    def split_info(split: Split) -> SplitInfo:
        return SplitInfo(rows=len(split), classes=split.counts, digest=split.digest)

    return TaskInfo(
        name=data.name,
        head=data.task.head_name,
        classes=data.classes,
        train=split_info(data.train),
        eval=split_info(data.eval),
        settings=task_settings(data.task),
    )


def _model_info(bench: Workbench, folder: Path) -> ModelInfo:
    files = bench.files
    return ModelInfo(
        name=files.settings.name,
        revision=files.revision(),
        dtype=bench.dtype,
        folder=files.folder and os.path.relpath(files.folder, folder),
        settings=files.settings.model_dump(exclude_defaults=True, exclude={"name"}),
    )


def _environment(bench: Workbench) -> dict[str, str]:
    is_cuda = bench.device.type == "cuda"
    return {
        **{package: version(package) for package in _PACKAGES},
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "device": torch.cuda.get_device_name(bench.device) if is_cuda else bench.device.type,
        "threads": str(torch.get_num_threads()),
    }
