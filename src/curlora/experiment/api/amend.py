"""`curlora.amend`: correct a trained classifier, without its old files."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path

from curlora.data.amendments import Amendment
from curlora.data.inputs import resolve_data_dir
from curlora.errors import InputError
from curlora.experiment.amending.classes import choose_head
from curlora.experiment.amending.plan import Plan, Request, plan_amendment, plan_text_only
from curlora.experiment.amending.stored_rows import (
    other_tasks_with,
    stored_tasks,
    with_rows_from_files,
)
from curlora.experiment.api.report import write_report
from curlora.experiment.api.run import run_folder
from curlora.progress import Progress
from curlora.render.console import terminal_progress
from curlora.store.folder import RunFolder
from curlora.store.ownership import locked
from curlora.store.run_records import RunInfo

File = str | PathLike[str]


def amend(
    experiment: File,
    *,
    rename: Mapping[str, str] | Sequence[str] = (),
    retire: str | Sequence[str] = (),
    remove: File | Sequence[File] = (),
    other_labels: bool = False,
    drop_text: bool = False,
    head: str | None = None,
    out: File | None = None,
    overwrite: bool = False,
    model: File | None = None,
    data_dir: File | None = None,
    device: str = "auto",
    progress: bool = True,
) -> Amendment:
    """Rename, merge or retire a classifier's classes, take rows out, or delete the stored text.

    All of it is done, in every run and stage of the folder, or else none of it.

    Args:
        experiment: The run folder, or the experiment file that was run.
        rename: Each class's new name by its old one, or texts of the form `OLD=NEW`. If the new
            name is a class already, the two are merged.
        retire: Classes that must never be predicted again.
        remove: Files with rows to take out. A file with only texts takes out every copy of them.
        other_labels: The files of `remove` have the right labels. Take out their texts wherever
            those have another label.
        drop_text: Delete every stored text, and store none from now on.
        head: Which classifier, if the folder has several.
        out: The experiment file's run folder, if that is not the default one.
        overwrite: Delete the runs of methods that cannot be amended exactly, instead of raising.
        model: Where the base model is, if it has moved.
        data_dir: A folder to read the built-in data sets from, in place of the Hub.
        device: `auto` (CUDA if there is one, else the CPU), or any of torch's device names.
        progress: Show progress and notices on stderr.
    Returns:
        The folder's record of what was done.
    Raises:
        InputError: A class or a row is unknown, or the change cannot be made exactly.
    """
    files = [remove] if isinstance(remove, str | PathLike) else remove
    request = Request(
        [rename] if isinstance(rename, str) else rename,
        [retire] if isinstance(retire, str) else retire,
        [Path(file).expanduser() for file in files],
        other_labels,
        drop_text,
    )
    if not (request.changes_classifier or drop_text):
        raise InputError("Say what to amend: --rename, --retire, --remove or --drop-text.")
    if other_labels and not files:
        raise InputError("--other-labels has no effect without --remove FILE.")
    display = terminal_progress() if progress else Progress()
    folder, experiment_file = find_folder(Path(experiment).expanduser(), out)
    with locked(folder):
        manifest = folder.require_manifest()
        tasks = stored_tasks(folder, manifest)
        if request.remove or request.rename:
            tasks = with_rows_from_files(tasks, folder, experiment_file, resolve_data_dir(data_dir))
        plan = plan_text_only(manifest)
        if request.changes_classifier:
            name = choose_head(manifest, head)
            own = [data for data in tasks.values() if data.task.head_name == name]
            plan = plan_amendment(request, name, own, manifest)
        runs = folder.run_infos(manifest)
        discarded = _runs_to_discard(folder, plan, runs, overwrite)

        from curlora.experiment.amending.folder import amend_folder
        from curlora.experiment.runner.stored import Stored

        assert manifest.model
        # In the precision of training, or else other features would be subtracted than were added.
        loading = (None if model is None else fspath(model), device, manifest.model.dtype)
        kept = [Stored(folder, run, *loading) for run in runs if run not in discarded]
        amend_folder(folder, plan, tasks, kept, discarded, display)
        write_report(folder)
        for notice in _notices(folder, plan, discarded):
            display.say(notice)
    return plan.amendment


def _notices(folder: RunFolder, plan: Plan, discarded: Sequence[RunInfo]) -> Iterator[str]:
    """Yield what the user should know once a folder is amended."""
    manifest = folder.require_manifest()
    yield from plan.removal.notices
    others = other_tasks_with(folder, manifest, plan.amendment)
    if others:
        yield (
            f"Some of those texts are also in {', '.join(others)}, and stay there. Remove them "
            "from another classifier with --head, and from any other task with --drop-text."
        )
    if discarded:
        methods = ", ".join(dict.fromkeys(run.method for run in discarded))
        yield (
            f"Deleted the runs of {methods}. Take them out of `methods`, or the next command "
            "trains them anew on the corrected rows, for which it needs all the files."
        )
    runs = folder.run_infos(manifest) if plan.amendment.drops_text else []
    strategies = ((run, each) for run in runs for each in run.settings.get("strategy") or ())
    for method in dict.fromkeys(run.method for run, each in strategies if each["name"] == "replay"):
        yield f"{method} has lost its replayed rows. To go on, it needs the earlier training files."


def find_folder(given: Path, out: File | None) -> tuple[RunFolder, Path]:
    """Return the run folder and the experiment file, of which the user has `given` one."""
    if given.is_dir():
        if out is not None:
            raise InputError(f"--out has no effect, since {given} is the run folder. Remove it.")
        folder = RunFolder(given)
        given = folder.experiment_file
    else:
        folder = run_folder(out, given)
        if not folder.has_manifest:
            raise InputError(
                f"{given}: has no run folder at {folder.path}. Give the folder that `curlora run` "
                "wrote."
            )
    if folder.require_manifest().kind != "experiment":
        raise InputError(
            f"{folder.path}: holds nothing that was trained here, so nothing to amend."
        )
    return folder, given


def _runs_to_discard(
    folder: RunFolder, plan: Plan, runs: Sequence[RunInfo], overwrite: bool
) -> list[RunInfo]:
    """Return the runs that cannot be amended, or raise `InputError` unless they may be deleted."""
    plan.refuse_continued_head(runs)
    inexact = plan.inexact_runs(runs)
    if len(inexact) == len(runs) > 0:
        raise InputError(
            f"{plan.why_inexact(inexact)} Correct the files and train again, or use `ridge`. "
            "Nothing was changed."
        )
    if inexact and not overwrite:
        raise InputError(
            f"{plan.why_inexact(inexact)} To amend `ridge` and delete the other runs, use "
            "{option}. Nothing was changed.",
            option="--overwrite",
        )
    for run in runs:
        is_halfway = any(stage.checkpoint_file.exists() for stage in folder.stages(run))
        if is_halfway and plan.amendment.head and run not in inexact and run.status != "diverged":
            raise InputError(
                f"{run.title} was stopped while it trained. Finish it with `curlora run "
                f"{folder.experiment_file} --out {folder.path}`. Nothing was changed."
            )
    return inexact
