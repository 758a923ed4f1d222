"""Remove users' text from a run folder, and keep its weights and its scores."""

from pathlib import Path

from curlora.checkpoints.snapshots import Snapshot
from curlora.store import files
from curlora.store.folder import RunFolder, StageFolder
from curlora.store.marks import is_marked
from curlora.store.run_records import RunInfo
from curlora.store.transaction import Transaction


def drop_text(folder: RunFolder, change: Transaction) -> None:
    """Delete users' text from a run folder, as if its runs had used `store_text: false`.

    Weights and scores are kept.

    Args:
        folder: The run folder, which the caller has locked.
        change: Collects the changes.
    """
    manifest = folder.require_manifest()
    for run_id in manifest.runs:
        info = files.read_record(change.current(folder.run_file(run_id)), RunInfo)
        if not info:
            continue
        for stage in (folder.bare(info), *folder.stages(info)):
            _drop_from_stage(stage, change)
        change.delete([folder.error_file(info.id)])
        if info.status == "failed":  # its error may quote a row
            info.problem = "it failed"
            files.write_record(change.staged(folder.run_file(run_id)), info)
    rows = [folder.inputs_file(t.name, role) for t in manifest.tasks for role in ("eval", "dev")]
    change.delete([*folder.report_files, *rows])


def _is_users_copy(stage: StageFolder, file: Path, key: str) -> bool:
    """Return whether a file is a copy of a planned one, with something added to its name."""
    originals = (stage.evaluation_file(item) for item in stage.plan.items if item.key == key)
    return file not in stage.files() and any(file.stem.startswith(o.stem) for o in originals)


def _drop_from_stage(stage: StageFolder, change: Transaction) -> None:
    """Rewrite a stage's predictions without their text, and its weights without replayed tokens."""
    # Not only the planned ones: a task that has left the experiment leaves its answers behind.
    for file in filter(is_marked, stage.path.glob("*.parquet")):
        table = files.read_table(change.current(file), None)
        if table is None or "prediction" not in table.column_names:
            continue
        rows, key = files.as_predictions(table), files.stored_key(table)
        if not (rows.classes or _is_users_copy(stage, file, key)):
            files.write_predictions(change.staged(file), rows.without_text(), key)
    for file in filter(is_marked, (stage.weights_file, stage.checkpoint_file)):
        weights = Snapshot.read(change.current(file))
        without = weights.without_replayed_text()
        if without.tensors.keys() != weights.tensors.keys():
            without.write(change.staged(file))
