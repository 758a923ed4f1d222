"""Store one run's evaluations, and tell the loop which work is already done."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from curlora.progress import Progress
from curlora.runtime import in_first_process
from curlora.store import files, ownership
from curlora.store.folder import RunFolder, StageFolder
from curlora.store.manifest import Records
from curlora.store.measurements import Drift, EvalItem, Predictions, Windows
from curlora.store.run_records import BARE, PlannedStage, RunInfo, RunRecord


class SharedResults:
    """An index of stored evaluation files by key, so that a command measures nothing twice."""

    def __init__(self) -> None:
        self._files: dict[str, Path] = {}

    def add(self, item: EvalItem, file: Path) -> None:
        """Record that `file` holds the result of the evaluation `item`."""
        self._files[item.key] = file

    def read(self, item: EvalItem) -> bytes | None:
        """Return the bytes of a file with the result of `item`, or None if no run has stored it."""
        file = self._files.get(item.key)
        if file and files.read_table(file, item.key) is not None:
            return file.read_bytes()
        return None


@dataclass
class RunWriter:
    """Stores one run's evaluations, and tells the training loop which work is already done.

    Stages are given by number, and stage 0 is the model before training.

    Args:
        folder: The run folder, which the caller has locked.
        info: The run's plan.
        store_text: Whether generated answers and gold texts may be stored.
        keep_weights: `all`, or `last` to delete a stage's weights once the next is finished.
        progress: Receives each finished stage's scores.
        shared: Writers that share this object reuse each other's results, so the base model is
            measured only once.
    """

    folder: RunFolder
    info: RunInfo
    store_text: bool = True
    keep_weights: str = "all"
    progress: Progress = field(default_factory=Progress)
    shared: SharedResults = field(default_factory=SharedResults)

    def __post_init__(self) -> None:
        self.stages = self.folder.stages(self.info)

    @in_first_process
    def is_trained(self, stage: int) -> bool:
        """Return whether the folder holds the finished training of stage number `stage`."""
        return self.stages[stage].info() is not None

    @in_first_process
    def missing(self, stage: int, items: Iterable[EvalItem]) -> list[EvalItem]:
        """Return the evaluations that still need measuring, after copying any from other runs.

        Args:
            stage: The stage whose weights the items are measured with.
            items: Some of that stage's planned items.
        """
        folder = self._stage(stage)
        missing = []
        for item in items:
            path = folder.evaluation_file(item)
            if folder.holds(item):
                self.shared.add(item, path)
                continue
            content = self.shared.read(item)
            if content:
                files.write_atomically(path, content)
            else:
                missing.append(item)
        return missing

    @in_first_process
    def write(self, stage: int, item: EvalItem, result: Predictions | Windows | Drift) -> None:
        """Write one evaluation's result to the stage's folder, under the item's key.

        Args:
            stage: The stage whose weights were measured.
            item: What was measured.
            result: What `Evaluator.run` returned.
        """
        path = self._stage(stage).evaluation_file(item)
        if isinstance(result, Predictions):
            kept = result if self.store_text else result.without_text()
            files.write_predictions(path, kept, item.key)
        else:
            files.write_windows(path, result, item.key)
        self.shared.add(item, path)

    @in_first_process
    def finish(self, stage: int) -> None:
        """Report a stage's scores to `progress`, and delete weights that are no longer kept."""
        self.progress.measured(self.steps_until(stage), self.stages[stage].evaluation().summary())
        if self.keep_weights == "last" and stage > 0:
            ownership.delete(self.folder, [self.stages[stage - 1].weights_file])

    @in_first_process
    def steps_until(self, stage: int) -> int:
        """Count the training steps up to the end of `stage`."""
        return sum(each.steps_taken() for each in self.stages[1 : stage + 1])

    def _stage(self, number: int) -> StageFolder:
        """Return the folder of the stage with this number, which may be `BARE`."""
        return self.folder.bare(self.info) if number == BARE else self.stages[number]


def write_records(folder: RunFolder, records: Records) -> None:
    """Write predictions imported from another framework in the layout of a run folder.

    Args:
        folder: Where to write. Earlier records in it are replaced.
        records: The finished runs, and their manifest.
    """
    # By number, since a method's name may be anything.
    infos = [_run_info_with_plan(run, str(number)) for number, run in enumerate(records.runs)]
    new_files = [file for info in infos for file in folder.run_files(info)]
    ownership.claim(folder, [folder.manifest_file, *new_files])
    earlier_files = folder.recorded_files()
    for info, run in zip(infos, records.runs, strict=True):
        # Imported results have no keys, so only the status shows that they are half replaced.
        folder.write_run_info(info.model_copy(update={"status": "unfinished"}))
        writer = RunWriter(folder, info)
        for stage, evaluation in enumerate([run.initial, *run.stages]):
            for item in writer.stages[stage].plan.items:
                writer.write(stage, item, evaluation.of_kind(item)[item.name])
    manifest = records.manifest.model_copy(update={"runs": [info.id for info in infos]})
    files.write_record(folder.manifest_file, manifest)
    for info in infos:
        folder.write_run_info(info)
    ownership.delete(folder, set(earlier_files) - set(folder.recorded_files()))


def _run_info_with_plan(run: RunRecord, run_id: str) -> RunInfo:
    """Return an imported run's `RunInfo` under `run_id`, with a plan that lists its results."""
    initial, *stages = (
        PlannedStage(
            tasks=getattr(each, "tasks", []),
            title=getattr(each, "title", None),
            scores=dict.fromkeys(each.predictions, ""),
            perplexity=dict.fromkeys(each.windows, ""),
        )
        for each in [run.initial, *run.stages]
    )
    return run.info.model_copy(update={"id": run_id, "initial": initial, "stages": stages})
