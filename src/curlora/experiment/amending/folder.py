"""Carry out an amendment on a whole run folder, as one transaction."""

from collections.abc import Mapping, Sequence

from curlora.data.amendments import amend_task
from curlora.data.examples import TaskData
from curlora.data.inputs import Inputs
from curlora.experiment.amending.plan import Plan
from curlora.experiment.amending.runs import RunAmender
from curlora.experiment.analysis.label_changes import refreshed_findings
from curlora.experiment.runner.dropping_text import drop_text
from curlora.experiment.runner.stored import Stored
from curlora.model.loading import quiet_libraries
from curlora.progress import Progress
from curlora.store.files import write_record
from curlora.store.folder import RunFolder
from curlora.store.run_records import RunInfo
from curlora.store.task_records import amended_info, write_task
from curlora.store.transaction import all_or_nothing


def amend_folder(
    folder: RunFolder,
    plan: Plan,
    tasks: Mapping[str, TaskData],
    kept: Sequence[Stored],
    discarded: Sequence[RunInfo],
    progress: Progress,
) -> None:
    """Amend a folder's runs, rows and manifest. A kill or an error leaves all of that, or none.

    Args:
        folder: The run folder, which the caller has locked.
        plan: What to do.
        tasks: All the tasks that have a head, as they were read, by name.
        kept: The runs to amend.
        discarded: The runs to delete.
        progress: Shows progress.
    """
    manifest, amendment = folder.require_manifest(), plan.amendment
    amendments = [*manifest.amendments, amendment]
    amended = {name: amend_task(data, amendments) for name, data in tasks.items()}
    own = {name: data for name, data in amended.items() if data.task.head_name == amendment.head}
    with all_or_nothing(folder.path) as change, quiet_libraries():
        for stored in kept if own else ():
            learned = plan.removal.learned
            RunAmender(stored, amendment, own, learned, plan.needs_scoring, change).amend(progress)
            stored.free_model()
        for data in tasks.values():
            change.delete(write_task(folder, data, amendments, manifest.store_text, change.staged))
        if amendment.drops_text:
            drop_text(folder, change)
            manifest.store_text = False
        change.delete(file for run in discarded for file in folder.run_files(run))
        change.delete(folder.report_files)  # they are written anew from the records
        manifest.runs = [stored.run.id for stored in kept]
        manifest.amendments = amendments
        manifest.tasks = [
            amended_info(info, amended[info.name]) if info.name in own else info
            for info in manifest.tasks
        ]
        inputs = Inputs(amended, {}, amendments=amendments)
        manifest.findings = refreshed_findings(manifest.findings, inputs, folder.path)
        write_record(change.staged(folder.manifest_file), manifest)
    if folder.last_error() and (amendment.drops_text or amendment.removed):  # it may quote a row
        folder.last_command_file.write_text("its message was deleted\n", encoding="utf-8")
