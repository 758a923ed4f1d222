"""The first steps that commands share, which read and check input before torch is imported."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.config import Experiment, ExperimentSource, ModelSettings
from curlora.data.amendments import covering
from curlora.data.examples import AbsentSplit
from curlora.data.inputs import DataDir, Inputs, load_inputs, refuse_long_inputs, resolve_data_dir
from curlora.data.model_files import find_model
from curlora.errors import InputError
from curlora.experiment.analysis.checks import run_checks
from curlora.experiment.analysis.label_changes import label_findings
from curlora.experiment.analysis.old_classes import refuse_dropped_classes, untrained_old_classes
from curlora.experiment.fitting import fit_max_new_tokens, fit_to_model
from curlora.findings.rows import OWN_TRAINING_ROWS
from curlora.progress import Progress
from curlora.store.destinations import require_usable
from curlora.store.finding_records import Finding
from curlora.store.folder import RunFolder
from curlora.store.manifest import Manifest
from curlora.store.migrations import (
    is_as_trained,
    keep_plain_anchors,
    methods_that_dropped,
    scored_with_default_max_new_tokens,
)
from curlora.store.selecting import select_runs, stage_number
from curlora.store.stored_tasks import StoredTaskLoader, amendments_for

Out = str | PathLike[str] | None

if TYPE_CHECKING:
    from curlora.experiment.runner.session import Session
    from curlora.experiment.runner.stored import Stored


def prepare(
    experiment: Experiment, folder: RunFolder, data_dir: DataDir, progress: Progress
) -> "Session":
    """Load and check an experiment's data, find its model, and return a `Session` to run.

    The model's weights are not loaded yet.

    Args:
        experiment: The resolved experiment.
        folder: The run folder, which may hold earlier work to resume.
        data_dir: A folder to read the built-in data sets from, in place of the Hub.
        progress: Shows the notices and findings about the data.
    """
    require_usable(folder, "experiment")
    earlier = folder.manifest()
    amendments = amendments_for(experiment, earlier)
    if earlier and not earlier.store_text and any(each.drops_text for each in amendments):
        experiment = _after_dropping_text(experiment, folder, progress)
    data_dir = resolve_data_dir(data_dir)
    files = find_model(_pinned(experiment.model, earlier), experiment.document.folder)
    files = replace(files, known_as=earlier.model.revision if earlier and earlier.model else None)
    experiment, anchor_notices = keep_plain_anchors(experiment, folder, files)
    fitted = fit_to_model(experiment, files)
    loader = StoredTaskLoader(folder, earlier, experiment, data_dir)
    experiment = fitted.experiment
    known = fitted.known_classes
    inputs = load_inputs(experiment, data_dir, loader, known, loader.text, amendments)
    refuse_long_inputs(experiment, inputs, files.max_length)
    resumed = methods_that_dropped(untrained_old_classes(inputs), folder, files)
    refuse_dropped_classes(inputs, experiment.methods, resumed)
    tokenizer = ModelTokenizer.from_files(files)
    loader.check_new_rows(inputs, tokenizer)
    inputs = fit_max_new_tokens(
        inputs, tokenizer, scored_with_default_max_new_tokens(inputs, earlier)
    )
    findings = run_checks(experiment, inputs, tokenizer)
    findings += label_findings(inputs, folder.path)
    findings += _remembered_findings(inputs, earlier, findings)
    notices = [
        *_gone_notices(inputs, folder, experiment),
        *inputs.notices,
        *fitted.notices,
        *anchor_notices,
        *_changed_since_amended(inputs, earlier),
    ]
    for message in (*notices, *(finding.message for finding in findings)):
        progress.say(message)

    from curlora.experiment.runner.session import Session

    return Session(experiment, files, inputs, findings, folder, progress)


def open_stored(
    path: str | PathLike[str],
    method: str | None,
    seed: int | None,
    order: int | None,
    stage: str | int | None,
    model: str | PathLike[str] | None,
    device: str,
    dtype: str | None = None,
) -> tuple["Stored", int]:
    """Open one run of a run folder, and return its weights and the chosen stage's number.

    Args:
        path: The run folder.
        method: The method's name. If None, the only one besides the controls.
        seed: The run's seed. If None, the first.
        order: The number of the run's task order. If None, the first.
        stage: A stage's number, or the task that it trained. If None, the last.
        model: Where the base model is, if it has moved.
        device: The value of `--device`.
        dtype: A dtype to use in place of the recorded setting.
    """
    folder = RunFolder.open(path)
    run = select_runs(folder.run_infos(folder.require_manifest()), method, seed, order)[0]
    number = stage_number(run, stage)
    if run.traits.is_external or folder.require_manifest().is_imported:
        raise InputError(
            f"{folder.path}: its checkpoints were trained elsewhere, so it has no weights."
        )

    from curlora.experiment.runner.stored import Stored

    return Stored(folder, run, None if model is None else fspath(model), device, dtype), number


def _after_dropping_text(
    experiment: Experiment, folder: RunFolder, progress: Progress
) -> Experiment:
    """Return the experiment with `store_text` off, unless the user has set that themselves."""
    if "store_text" in experiment.file.given():
        if experiment.file.store_text:
            progress.say(
                f"{folder.path} stores text again, as the experiment has `store_text: true`."
            )
        return experiment
    progress.say(f"{folder.path} stores no text, since `amend --drop-text`.")
    return replace(experiment, file=experiment.file.model_copy(update={"store_text": False}))


def _changed_since_amended(inputs: Inputs, earlier: Manifest | None) -> Iterator[str]:
    """Yield a notice for each amended task whose training rows are no longer the recorded ones."""
    for info in earlier.tasks if earlier else ():
        data = inputs.tasks.get(info.name)
        is_amended = bool(covering(info.name, inputs.amendments))
        if data and is_amended and not is_as_trained(data.as_read, info):
            yield (
                f"{info.name}: its rows have changed, and the folder's amendments still apply to "
                "them. To train without those, use another --out."
            )


def _gone_notices(inputs: Inputs, folder: RunFolder, experiment: Experiment) -> Iterator[str]:
    """Yield one notice about all the tasks whose training file is gone, if there are any."""
    absent = (data for data in inputs.tasks.values() if isinstance(data.train, AbsentSplit))
    tasks = [data for data in absent if not data.notices]  # the others have said why
    if not tasks:
        return
    names = ", ".join(data.name for data in tasks)
    notice = f"{names}: the training file is gone; going on from what was trained on it."
    if len(tasks) > 1:
        notice = f"{names}: the training files are gone; going on from what was trained on them."
    kept = sum(len(data.eval) for data in tasks if folder.inputs_file(data.name).exists())
    if kept and experiment.file.store_text:
        notice += (
            f" The folder keeps {kept:,} evaluation rows, to score them. `amend --drop-text` "
            "removes them."
        )
    yield notice


def _remembered_findings(
    inputs: Inputs, earlier: Manifest | None, found: list[Finding]
) -> list[Finding]:
    """Return the earlier manifest's findings that cannot be rechecked, as a data file is gone.

    Only tasks whose evaluation rows are unchanged count. Findings already in `found` are left out.
    """
    if not earlier:
        return []
    eval_digests = {name: data.as_read.eval.digest for name, data in inputs.tasks.items()}
    unchanged = {
        task.name for task in earlier.tasks if eval_digests.get(task.name) == task.eval.digest
    }
    return [
        finding
        for finding in earlier.findings
        if finding.task in unchanged and finding not in found and _needs_lost_rows(finding, inputs)
    ]


def _needs_lost_rows(finding: Finding, inputs: Inputs) -> bool:
    """Return whether rechecking a finding would need rows whose file no longer exists."""
    data = inputs.tasks[str(finding.task)]
    if finding.code in ("inputs-truncated", "answer-in-input", "single-class-eval"):
        return isinstance(data.train, AbsentSplit)
    if finding.code != "train-eval-overlap":
        return False
    if isinstance(data.eval, AbsentSplit):
        return True
    for trained in inputs.tasks.values():
        whose = OWN_TRAINING_ROWS if trained is data else f"among {trained.name}'s training rows"
        if whose in finding.message:  # earlier releases stored no hashes
            return isinstance(trained.train, AbsentSplit) and not trained.train.text_hashes
    return False


def _pinned(settings: ModelSettings, earlier: Manifest | None) -> ModelSettings:
    """Return the model settings, pinned to the Hub commit that the folder's earlier runs used.

    The Hub's branch may have moved since. A local model, another model or another explicit revision
    is left as it is.
    """
    recorded = earlier and earlier.model
    if not recorded or recorded.folder or recorded.name != settings.name:
        return settings
    if settings.revision not in (None, recorded.settings.get("revision")):
        return settings
    return settings.model_copy(update={"revision": recorded.revision})


def experiment_folder(out: Out, experiment: ExperimentSource, suffix: str = "") -> RunFolder:
    """Return an experiment's run folder: `out`, or else runs/NAME with `suffix` appended.

    This reads nothing, so it also works for an invalid experiment.

    Args:
        out: The folder that the user named, if any.
        experiment: An experiment file, a preset's name, or a mapping with the file's keys.
        suffix: Follows the experiment's name in the default folder's.
    """
    if out is not None:
        return RunFolder(Path(out).expanduser())
    name = "experiment" if isinstance(experiment, Mapping) else Path(experiment).stem
    return RunFolder(Path("runs", name + suffix))
