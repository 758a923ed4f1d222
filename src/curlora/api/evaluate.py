"""`curlora.evaluate`: the same analysis for checkpoints that were trained elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from curlora.analysis.results import Results
from curlora.api.prepare import output_folder, prepare
from curlora.api.report import write_report
from curlora.config import Experiment, ExperimentSource, load_experiment
from curlora.config.training import INPUT_SETTINGS
from curlora.data.inputs import Inputs, data_folder
from curlora.errors import InputError
from curlora.progress import Progress
from curlora.report.console import terminal_progress
from curlora.store.folder import RunFolder

_NO_TRAINING = {"methods": ["frozen"], "seeds": [0], "orders": 1, "select": None, "dev": None}


def evaluate(
    experiment: ExperimentSource,
    checkpoints: Sequence[str | PathLike[str]],
    out: str | PathLike[str] | None = None,
    *,
    model: str | PathLike[str] | None = None,
    data_dir: str | PathLike[str] | None = None,
    device: str = "auto",
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Results:
    """Score the experiment's model, then each checkpoint: a model or PEFT adapter, local or not.

    With one checkpoint for each trained task, they count as the model after those tasks, in order.
    """
    loaded, folder = open_evaluation(experiment, out, model, overrides or {})
    display = terminal_progress() if progress else Progress()
    names = [fspath(checkpoint) for checkpoint in checkpoints]
    return evaluate_series(loaded, names, folder, data_folder(data_dir), device, overwrite, display)


def open_evaluation(
    source: ExperimentSource,
    out: str | PathLike[str] | None,
    model: str | PathLike[str] | None,
    overrides: Mapping[str, Any],
) -> tuple[Experiment, RunFolder]:
    for key in overrides:
        if key.partition(".")[0] in _NO_TRAINING:
            raise InputError(f"--set {key}: has no effect, since nothing is trained. Remove it.")
    experiment = load_experiment(source, model=model, overrides={**_NO_TRAINING, **overrides})
    for index, task in enumerate(experiment.tasks):
        if task.spec.has_head:
            raise experiment.document.error(
                ("tasks", index),
                "needs a trained head, which these checkpoints lack. Set `format: label_words`, "
                "or give their predictions to `curlora score`.",
            )
    shown = {
        tuple(
            each.model_dump_json(include=set(INPUT_SETTINGS)) for each in method.training.values()
        )
        for method in experiment.methods
    }
    if len(shown) > 1:
        raise experiment.document.error(
            ("training",), "a sweep changes what the checkpoints are shown. Give one value."
        )
    experiment = replace(experiment, methods=experiment.methods[:1])
    return experiment, output_folder(out, f"{experiment.name}-checkpoints")


def evaluate_series(
    experiment: Experiment,
    checkpoints: Sequence[str],
    folder: RunFolder,
    data_dir: Path | None,
    device: str,
    overwrite: bool,
    progress: Progress,
) -> Results:
    if not checkpoints:
        raise InputError("There is no checkpoint to evaluate. Give at least one.")
    session = prepare(experiment, folder, data_dir, progress)
    trained = [task.name for task in experiment.tasks if not task.watch]
    if trained and len(trained) != len(checkpoints):
        progress.say(
            f"There are {len(checkpoints)} checkpoints for {len(trained)} tasks, so every task is "
            "compared with the base model. For `forgetting`, give one checkpoint after each task."
        )
        session = replace(session, inputs=_all_watched(session.inputs))

    from curlora.runner.external import scored_checkpoints

    with scored_checkpoints(session, checkpoints, device, overwrite):
        return write_report(folder)


def _all_watched(inputs: Inputs) -> Inputs:
    tasks = {
        name: replace(data, task=data.task.model_copy(update={"watch": True}))
        for name, data in inputs.tasks.items()
    }
    return replace(inputs, tasks=tasks)
