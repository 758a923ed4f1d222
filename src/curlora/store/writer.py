"""Store one run's evaluations, and tell the loop which work is already done."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from curlora.progress import Progress
from curlora.runtime import in_first_process
from curlora.store import files
from curlora.store.folder import RunFolder, StageFolder
from curlora.store.types import (
    BARE,
    Drift,
    EvalItem,
    PlannedStage,
    Predictions,
    Records,
    RunInfo,
    Windows,
)


@dataclass
class RunWriter:
    """The loop's view of the run folder. Stages are given by number, and 0 is before training.

    Args:
        folder: The run folder, which the caller has locked.
        info: The run's plan.
        store_text: Whether generated answers and gold texts may be stored.
        keep_weights: `all`, or `last` to delete a stage's weights once the next is finished.
        progress: Receives each finished stage's scores.
        shared: A file for each evaluation key that any run has stored. Runs that are given the
            same dictionary measure the base model only once.
    """

    folder: RunFolder
    info: RunInfo
    store_text: bool = True
    keep_weights: str = "all"
    progress: Progress = field(default_factory=Progress)
    shared: dict[str, Path] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.stages = self.folder.stages(self.info)

    @in_first_process
    def is_trained(self, stage: int) -> bool:
        return self.stages[stage].info() is not None

    @in_first_process
    def missing(self, stage: int, items: Iterable[EvalItem]) -> list[EvalItem]:
        """Return the items that must be measured, after copying those that another run has.

        Args:
            stage: The stage whose weights the items are measured with.
            items: Some of that stage's planned items.
        """
        folder, missing = self._stage(stage), []
        for item in items:
            path, other = folder.evaluation_file(item), self.shared.get(item.key)
            if folder.holds(item):
                self.shared[item.key] = path
            elif other and files.read_table(other, item.key) is not None:
                files.write_atomically(path, other.read_bytes())
            else:
                missing.append(item)
        return missing

    @in_first_process
    def write(self, stage: int, item: EvalItem, result: Predictions | Windows | Drift) -> None:
        """Store one result under the item's key.

        Args:
            stage: The stage whose weights were measured.
            item: What was measured.
            result: What `Evaluator.run` returned.
        """
        path = self._stage(stage).evaluation_file(item)
        if isinstance(result, Predictions):
            if not (self.store_text or result.classes):
                blank = [""] * len(result.gold)
                result = replace(result, predictions=blank, gold=blank)
            files.write_predictions(path, result, item.key)
        else:
            files.write_windows(path, result, item.key)
        self.shared[item.key] = path

    @in_first_process
    def finish(self, stage: int) -> None:
        """Report a stage's scores to `progress`, and delete weights that are no longer kept."""
        self.progress.measured(self.steps_until(stage), self.stages[stage].evaluation().summary())
        if self.keep_weights == "last" and stage > 0:
            self.stages[stage - 1].weights_file.unlink(missing_ok=True)

    @in_first_process
    def steps_until(self, stage: int) -> int:
        """Count the training steps up to the end of `stage`."""
        return sum(each.steps_taken() for each in self.stages[1 : stage + 1])

    def _stage(self, number: int) -> StageFolder:
        return self.folder.bare(self.info) if number == BARE else self.stages[number]


def write_records(folder: RunFolder, records: Records) -> None:
    """Store the records of another framework's predictions, so that they read as a run's do."""
    for number, run in enumerate(records.runs):
        evaluations = [run.initial, *run.stages]
        initial, *stages = (
            PlannedStage(
                tasks=getattr(each, "tasks", []),
                title=getattr(each, "title", None),
                scores=dict.fromkeys(each.predictions, ""),
                perplexity=dict.fromkeys(each.windows, ""),
            )
            for each in evaluations
        )
        # By number, since a method's name may be anything.
        info = run.info.model_copy(update={"id": str(number), "initial": initial, "stages": stages})
        writer = RunWriter(folder, info)
        for stage, (each, plan) in enumerate(zip(evaluations, [initial, *stages], strict=True)):
            for item in plan.items:
                writer.write(stage, item, each.of_kind(item)[item.name])
        folder.write_run_info(info)
    ids = list(map(str, range(len(records.runs))))
    files.write_json(folder.manifest_file, records.manifest.model_copy(update={"runs": ids}))
