"""Describe an experiment in its run folder: the manifest, and the evaluation rows."""

from curlora.config import Experiment
from curlora.config.saving import training_rows_key
from curlora.data.examples import TaskData
from curlora.experiment.runner.resources import RunResources
from curlora.hashing import digest
from curlora.store import ownership
from curlora.store.finding_records import Finding
from curlora.store.folder import RunFolder
from curlora.store.manifest import Manifest, TaskInfo, TextInfo
from curlora.store.task_records import amended_info, task_info, write_task


def build_manifest(
    experiment: Experiment, resources: RunResources, folder: RunFolder, findings: list[Finding]
) -> Manifest:
    """Return the manifest that describes an experiment's model, tasks, texts and environment.

    Args:
        experiment: The resolved experiment.
        resources: The experiment's model and data.
        folder: The run folder, which a local model's path is made relative to.
        findings: The problems that were found in the data or checkpoints.
    """
    texts = []
    for name, text in resources.inputs.texts.items():
        windows = resources.tokenizer.windows(text)
        texts.append(
            TextInfo(
                name=name,
                digest=text.digest,
                window=windows.window,
                stride=windows.stride,
                scored_tokens=windows.scored_tokens,
            )
        )
    return Manifest(
        name=experiment.document.name,
        note=experiment.file.note,
        published=experiment.file.published,
        select=experiment.file.select,
        store_text=experiment.file.store_text,
        shard=experiment.shard and "{}/{}".format(*experiment.shard),
        model=resources.model_info(folder.path),
        tasks=[_task_info(data, experiment, resources) for data in resources.inputs.tasks.values()],
        texts=texts,
        findings=findings,
        environment=resources.environment(),
        amendments=list(resources.inputs.amendments),
    )


def write_inputs(experiment: Experiment, resources: RunResources, folder: RunFolder) -> None:
    """Save each task's evaluation rows, and hashes of all its rows, in the run folder.

    If the experiment sets `store_text: false`, any stored evaluation rows are deleted instead.
    """
    inputs, store_text = resources.inputs, experiment.file.store_text
    for data in inputs.tasks.values():
        ownership.delete(folder, write_task(folder, data.as_read, inputs.amendments, store_text))


def _task_info(amended: TaskData, experiment: Experiment, resources: RunResources) -> TaskInfo:
    """Return a task's manifest entry, with the keys that show later whether the task changed."""
    data = amended.as_read
    scoring = digest(
        data.eval.digest, data.dev and data.dev.digest, resources.keys.scoring[data.name]
    )
    info = task_info(data)
    info.scoring_key = resources.keys.current(data.name, scoring)
    info.train_key = training_rows_key(data.task, experiment.file.data_seed, experiment.file.dev)
    return amended_info(info, amended)
