"""Refuse work that needs rows whose file is gone, before anything is discarded to make room."""

from curlora.checkpoints.snapshots import Snapshot
from curlora.data.examples import AbsentSplit
from curlora.data.inputs import Inputs
from curlora.errors import InputError
from curlora.store.reconcile import FolderUpdate
from curlora.store.run_records import RunInfo


def refuse_missing_rows(update: FolderUpdate, inputs: Inputs, store_text: bool) -> None:
    """Raise `InputError` if a run needs training rows that are gone.

    Args:
        update: What is about to change in the run folder.
        inputs: The experiment's tasks.
        store_text: Whether the folder may go on holding text.
    """
    gone = [name for name, data in inputs.tasks.items() if isinstance(data.train, AbsentSplit)]
    if not gone:
        return
    for plan in update.asked:
        _refuse_refitting(update, plan, inputs, gone)
        to_train = update.stages_to_train(plan)
        needed = [name for stage in to_train for name in stage.tasks if name in gone]
        if needed:
            raise InputError(
                f"{needed[0]}: its training file is gone, and {plan.title} has yet to train on it "
                "as asked. Put the file back, or leave that run out. Nothing was discarded."
            )
        if to_train:
            _refuse_replaying(update, plan, gone, store_text)
    for run_id, conflict in update.conflicts.items():
        run = update.stored[run_id]
        trained = {task for s in update.folder.stages(run) if s.info() for task in s.plan.tasks}
        lost = {task for stage in update.stages_to_train(run) for task in stage.tasks}
        needed = [name for name in gone if name in trained & lost]
        if needed:
            raise InputError(
                f"{needed[0]}: its training file is gone, so {run.title} could not be trained "
                f"again ({conflict.reason}). Put the file back, or use another --out. Nothing was "
                "discarded."
            )


def _refuse_refitting(update: FolderUpdate, plan: RunInfo, inputs: Inputs, gone: list[str]) -> None:
    """Raise `InputError` if `refit_heads` needs the training rows of a task in `gone`."""
    stages = (stage for run in update.stored.values() for stage in update.folder.stages(run))
    refitted = set()
    for stored in stages:
        for item in stored.plan.items:
            if item.kind == "refit" and stored.holds(item):
                refitted.add(item.key)
    by_head = {inputs.tasks[name].task.head_name: name for name in gone}
    for stage in plan.stages:
        for task, key in stage.refit.items():
            name = by_head.get(inputs.tasks[task].task.head_name)
            if name and key not in refitted:
                raise InputError(
                    f"{name}: its training file is gone, and `refit_heads` needs it. Put the file "
                    "back, or remove that key."
                )


def _refuse_replaying(
    update: FolderUpdate, plan: RunInfo, gone: list[str], store_text: bool
) -> None:
    """Raise `InputError` if `replay` needs a task in `gone`, and cannot use stored tokens."""
    if all(entry["name"] != "replay" for entry in plan.settings.get("strategy") or ()):
        return
    saved = [stage.weights_file for stage in update.folder.stages(plan) if stage.info()]
    if not (saved and saved[-1].exists()):
        return
    weights = Snapshot.read(saved[-1])
    for name in gone:
        if not (store_text and weights.holds_replayed_text(name)):
            raise InputError(
                f"{name}: its training file is gone, and without `store_text`, {plan.title} needs "
                "it to replay its rows. Put the file back, or leave that run out."
            )
