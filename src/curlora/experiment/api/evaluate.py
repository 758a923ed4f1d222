"""`curlora.evaluate`: the same analysis, for checkpoints that were trained elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from curlora.checkpoints.saved_models import record_saved_models
from curlora.checkpoints.stages import refuse_run_without_weights
from curlora.checkpoints.trainer_folders import Training, find_trainings
from curlora.config import Experiment, ExperimentSource
from curlora.config.document import open_document
from curlora.config.experiment import resolve_for_scoring
from curlora.config.overrides import Overrides
from curlora.data.inputs import DataDir, Inputs
from curlora.errors import InputError
from curlora.experiment.analysis.results import Results
from curlora.experiment.api.prepare import experiment_folder, prepare
from curlora.experiment.api.report import write_report
from curlora.names import format_names
from curlora.progress import Progress
from curlora.render.console import terminal_progress
from curlora.store.folder import RunFolder
from curlora.store.last_command import recording_outcome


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
    """Score the experiment's model, and then each checkpoint, on its tasks and texts.

    Args:
        experiment: An experiment file, a preset's name, or a mapping with the file's keys.
        checkpoints: Whole models or adapters, as folders or Hub ids. With one for each trained
            task, they count as the model after those tasks. A trainer's folder gives its
            checkpoints and then its final weights, as in `diff`; but where each of several tasks
            has a folder, each gives its last model.
        out: The run folder. By default one under `runs/`.
        model: A Hub id or a folder, in place of the experiment's model.
        data_dir: A folder to read the built-in data sets from, in place of the Hub.
        device: `auto` (CUDA if there is one, else the CPU), or any of torch's device names.
        overrides: Settings that win over the file's, as `{"training.epochs": 1}`.
        overwrite: Replace work in `out` that was done differently, instead of raising.
        progress: Show progress on stderr.
    Returns:
        The results, with the checkpoints as the stages of one run.
    """
    folder = checkpoints_folder(out, experiment)
    with recording_outcome(folder, "experiment"):
        loaded = resolve_for_scoring(
            open_document(experiment), Overrides(model, (), overrides or {})
        )
        display = terminal_progress() if progress else Progress()
        names = [fspath(checkpoint) for checkpoint in checkpoints]
        return evaluate_series(loaded, names, folder, data_dir, device, overwrite, display)


def checkpoints_folder(out: str | PathLike[str] | None, experiment: ExperimentSource) -> RunFolder:
    """Return the run folder of `evaluate`: `out`, or else runs/EXPERIMENT-checkpoints."""
    return experiment_folder(out, experiment, "-checkpoints")


def evaluate_series(
    experiment: Experiment,
    checkpoints: Sequence[str],
    folder: RunFolder,
    data_dir: DataDir,
    device: str,
    overwrite: bool,
    progress: Progress,
) -> Results:
    """Score a series of checkpoints on an experiment, write the report, and return the results.

    Args:
        experiment: The resolved experiment, which gives the base model, tasks and texts.
        checkpoints: Folders or Hub ids, in the order of training.
        folder: The run folder.
        data_dir: A folder to read the built-in data sets from, in place of the Hub.
        device: The value of `--device`.
        overwrite: Replace work in `folder` that was done differently, instead of raising.
        progress: Shows notices and progress bars.
    """
    if not checkpoints:
        raise InputError("There is no checkpoint to evaluate. Give at least one.")
    trainings: list[Training] = []
    for name in checkpoints:
        refuse_run_without_weights(name)
        trainings += find_trainings(name, progress.say)
    trained = [task.name for task in experiment.tasks if not task.watch]
    stored = [] if overwrite else _stored_titles(folder)
    given = checkpoints
    checkpoints = _choose_models(trainings, len(trained), stored, progress)
    session = prepare(experiment, folder, data_dir, progress)
    saved = record_saved_models(folder, checkpoints, session.files.folder, given)
    session = replace(session, saved=saved)
    if trained and len(trained) != len(checkpoints):
        progress.say(
            f"There are {len(checkpoints)} checkpoints for {len(trained)} tasks, so every task is "
            "compared with the base model. For `forgetting`, give one checkpoint after each task."
        )
        session = replace(session, inputs=_all_watched(session.inputs))
    with session.evaluate(checkpoints, device, overwrite):
        return write_report(folder).results


def _choose_models(
    trainings: list[Training], task_count: int, stored: list[str], progress: Progress
) -> list[str]:
    """Return the paths or Hub ids of the models to score, in order.

    With one training for each of several tasks, each gives its last model. Otherwise every
    checkpoint is scored. If `stored`, the titles already in the run folder, shows that final
    weights were scored without their checkpoints, that choice is kept so that the evaluation
    resumes.
    """
    if len(trainings) == task_count and task_count > 1:
        models = [training.last for training in trainings]
        notice = "There is a folder for each task, so each stands for its last model."
    else:
        models = [model for training in trainings for model in training.in_order()]
        notice = None
    # A stored evaluation may hold final weights without their checkpoints, and must resume.
    earlier: list[str] = []
    for training in trainings:
        earlier += [training.final] if training.final else training.steps
    if earlier != models and _have_titles(earlier, stored):
        progress.say(
            f"Going on with the models that --out holds: {format_names(stored)}. To read the "
            "folders anew, add --overwrite."
        )
        return earlier
    if notice and any(training.steps for training in trainings):
        progress.say(notice)
    return models


def _stored_titles(folder: RunFolder) -> list[str]:
    """Return the titles of the checkpoints that a run folder has as its stages."""
    manifest = folder.manifest()
    runs = filter(None, map(folder.run_info, manifest.runs if manifest else []))
    return [stage.title for run in runs for stage in run.stages if stage.title]


def _have_titles(names: list[str], titles: list[str]) -> bool:
    """Return whether `names` and `titles` match pairwise, each title ending its name's path."""
    paths = [Path(name).absolute().as_posix() for name in names]
    return len(paths) == len(titles) and all(
        path.endswith(f"/{title}") or name == title
        for name, path, title in zip(names, paths, titles, strict=True)
    )


def _all_watched(inputs: Inputs) -> Inputs:
    """Return the inputs with `watch` set on every task, so that none counts as trained."""
    tasks = {
        name: replace(data, task=data.task.model_copy(update={"watch": True}))
        for name, data in inputs.tasks.items()
    }
    return replace(inputs, tasks=tasks)
