"""`curlora.run`."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from curlora.analysis.checks import check_findings
from curlora.analysis.results import Results
from curlora.api.reporting import LiveResults, write_report
from curlora.data.inputs import data_folder, load_inputs, refuse_long_inputs
from curlora.data.model_files import find_model
from curlora.errors import InputError
from curlora.experiment import Experiment, ExperimentSource, ModelSettings, load_experiment
from curlora.progress import Progress
from curlora.records.folder import RunFolder
from curlora.records.types import Manifest
from curlora.report.progress import terminal_progress


def run(
    experiment: ExperimentSource,
    out: str | PathLike[str] | None = None,
    *,
    model: str | PathLike[str] | None = None,
    methods: Sequence[str] = (),
    seeds: Sequence[int] = (),
    data_dir: str | PathLike[str] | None = None,
    device: str = "auto",
    overrides: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Results:
    """Run an experiment, or whatever `out` still lacks of it, and return the results.

    `experiment` is a file, a preset's name, or a mapping with the file's keys. The other
    arguments are those of `curlora run`; `overrides` is `--set`, as `{"training.epochs": 1}`.
    Bad input raises `curlora.InputError`. A run that fails or diverges raises nothing: see its
    `status`.
    """
    loaded = load_experiment(
        experiment, model=model, methods=methods, seeds=seeds, overrides=overrides
    )
    folder = output_folder(loaded, out)
    display = terminal_progress() if progress else Progress()
    return run_experiment(loaded, folder, data_folder(data_dir), device, overwrite, display)


def output_folder(experiment: Experiment, out: str | PathLike[str] | None) -> RunFolder:
    folder = RunFolder(Path("runs", experiment.name) if out is None else Path(out).expanduser())
    if folder.path.is_file():
        raise InputError(f"--out {folder.path}: is a file. Give a folder.")
    if not folder.manifest_file.exists():
        for name in ("experiment.yaml", "results.json", "report.html"):
            if (folder.path / name).exists():
                raise InputError(
                    f"--out {folder.path}: is not a run folder, and its {name} would be replaced. "
                    "Give a new folder."
                )
    return folder


def run_experiment(
    experiment: Experiment,
    folder: RunFolder,
    data_dir: Path | None,
    device: str,
    overwrite: bool,
    progress: Progress,
) -> Results:
    earlier = folder.manifest()
    inputs = load_inputs(experiment, data_dir)
    files = find_model(_pinned(experiment.model, earlier), experiment.document.folder)
    refuse_long_inputs(experiment, inputs, files.max_length)
    findings = check_findings(experiment, inputs, files.tokenizer(), files.max_length)
    notices = [notice for task in inputs.tasks.values() for notice in task.notices]
    for message in (*notices, *(finding.message for finding in findings)):
        progress.say(message)
    progress.say(f"Loading {experiment.model.name}")

    from curlora.runner.session import Session

    Session(experiment, files, inputs, findings, folder, progress).run(
        device, overwrite, LiveResults(folder).update
    )
    return write_report(folder)


def _pinned(settings: ModelSettings, earlier: Manifest | None) -> ModelSettings:
    """The commit that the folder's runs used, even if the Hub's branch has moved since."""
    recorded = earlier and earlier.model
    if not recorded or recorded.folder or recorded.name != settings.name:
        return settings
    if settings.revision not in (None, recorded.settings.get("revision")):
        return settings
    return settings.model_copy(update={"revision": recorded.revision})
