"""Measure a model between training steps, and store the results as a `diff` does."""

import time
from dataclasses import replace
from pathlib import Path

from curlora.callbacks.folder import keep_earlier_records
from curlora.callbacks.live import LiveModel
from curlora.checkpoints.saved_models import record_saved_model
from curlora.diff.answers import collapsed_rows
from curlora.diff.folder import (
    RUN_ID,
    claim_files,
    planned_stage,
    write_index,
    write_inputs,
    write_stage,
)
from curlora.diff.measure import measure
from curlora.diff.measurement import Measurement
from curlora.diff.suite import PROMPTS, Suite
from curlora.model.hardware import environment
from curlora.store import ownership
from curlora.store.folder import RunFolder
from curlora.store.manifest import Manifest
from curlora.store.run_records import PlannedStage

_BEST = "best-model"


class Recorder:
    """Measures a model during training, and writes each measured step to a run folder as a stage.

    The base model is measured when the recorder is created.

    Args:
        live: The trainer's model, before it has trained.
        suite: What to measure.
        folder: Where to write.
        max_drift: The user's limit on drift.
    """

    def __init__(self, live: LiveModel, suite: Suite, folder: RunFolder, max_drift: float) -> None:
        self.folder = folder
        self._live = live
        started = time.monotonic()
        with live.target(as_base=True) as base:
            self._base = measure(base, suite)
            with base.learner() as learner:  # training may change the base's output layer
                references = self._base.references
                references[PROMPTS] = references[PROMPTS].as_logits(learner.language_model)
        self.seconds = time.monotonic() - started
        """How long it took to measure the base model."""
        assert self._base.suite
        self._suite = self._base.suite  # without any check that the base cannot do
        self._info = self._base.info
        self._info.max_drift = max_drift
        self._manifest = Manifest(
            name=Path(live.trainer.args.output_dir).resolve().name,
            model=live.base.model_info(),
            tasks=list(self._base.tasks),
            environment=environment(live.network.device),
            diff=self._info,
        )
        self._base_stage = planned_stage(self._manifest)
        self._stages: list[PlannedStage] = []
        self._is_finished = False

    def begin(self, step: int) -> Path | None:
        """Reset the run folder for training that starts at `step`, and write the base's results.

        A resumed run keeps the measurements up to `step`, if they used the same base and suite.

        Returns:
            The folder where earlier records were archived, or None if none had to be dropped.
        """
        folder = self.folder
        archive = None
        with ownership.locked(folder):
            stored = folder.run_info(RUN_ID)
            earlier = folder.manifest()
            measured = [stage for stage in stored.stages if _step_of(stage) >= 0] if stored else []
            self._stages = []
            self._is_finished = False
            self._info.locations = {}
            self._manifest.saved = []
            if step and earlier and earlier.diff and self._measures_the_same(earlier):
                self._stages = [s for s in measured if _step_of(s) <= step and s.title != _BEST]
                self._info.locations = earlier.diff.locations
                # The steps that are kept must keep their verdicts.
                self._info.rules, self._info.looks = earlier.diff.rules, earlier.diff.looks
                kept = range(1, len(self._stages) + 1)
                self._manifest.saved = [model for model in earlier.saved if model.stage in kept]
            claim_files(folder, self._manifest, len(self._stages) + 1)
            if earlier and len(self._stages) < len(measured):
                archive = keep_earlier_records(folder)
            ownership.delete(folder, folder.report_files)
            write_inputs(folder, self._suite.rows())
            self._base_stage = write_stage(folder, 0, self._base)
            self._save()
        return archive

    def has(self, step: int, *, in_full: bool = False) -> bool:
        """Return whether the latest measurement is of `step` and, if `in_full`, ran the checks."""
        if not self._stages or _step_of(self._stages[-1]) != step:
            return False
        return not in_full or bool(self._stages[-1].scores or self._stages[-1].problem)

    def measure(self, step: int, *, in_full: bool, is_best: bool = False) -> dict[str, float]:
        """Measure and store drift and, if `in_full`, the model's answers and the checks.

        Args:
            step: How many steps have been trained.
            in_full: Whether to measure more than drift.
            is_best: The trainer has loaded its best checkpoint in place of that step's weights.
        Returns:
            The figures to log. There are none if the model's outputs are not finite.
        """
        suite = self._suite if in_full else replace(self._suite, scored=[], reads_answers=False)
        with self._live.target() as target:
            found = measure(target, suite, self._base)
        stages = list(self._stages)
        title = _BEST if is_best else f"step-{step}"
        if self.has(step) and not is_best:  # only its drift was measured before
            title = str(stages.pop().title)
        with ownership.locked(self.folder):
            plan = write_stage(self.folder, len(stages) + 1, found, title)
            plan.identity = {"step": step}
            self._stages = [*stages, plan]
            self._save()
        return self._figures(found)

    def base_figures(self) -> dict[str, float]:
        """Return the base model's own figures, under the names that are logged."""
        return self._figures(self._base)

    def name_after(self, checkpoint: Path) -> None:
        """Name the latest stage after `checkpoint`, and record that its weights are saved there."""
        self._stages[-1].title = checkpoint.name
        self._info.locations[checkpoint.name] = checkpoint.as_posix()
        saved = record_saved_model(self.folder, checkpoint, len(self._stages))
        if saved:
            others = [model for model in self._manifest.saved if model.stage != saved.stage]
            self._manifest.saved = [*others, saved]
        self._save()

    def finish(self) -> None:
        """Mark the run as finished, which makes its last stage the final model."""
        self._is_finished = True
        self._save()

    def _measures_the_same(self, earlier: Manifest) -> bool:
        """Return whether earlier records are of this base model, on these prompts and checks."""

        def identity(manifest: Manifest) -> object:
            rows = {task.name: task.eval.digest for task in manifest.tasks}
            return (
                manifest.model and manifest.model.revision,
                manifest.diff and manifest.diff.sources,
                rows,
            )

        return identity(earlier) == identity(self._manifest)

    def _figures(self, found: Measurement) -> dict[str, float]:
        """Return the metrics to log for a measurement, each named `forgetting/...`."""
        figures = {}
        drift = found.drift.get(PROMPTS)
        if drift:
            figures["kl"] = drift.kl.sum() / drift.tokens.sum()
            figures["first_token_kl"] = drift.first_kl.mean()
        figures |= {name: rows.scores.mean() for name, rows in found.predictions.items()}
        collapsed = collapsed_rows(self._info, self._base.drift[PROMPTS], drift)
        if collapsed is not None:
            figures["collapsed"] = len(collapsed) / len(self._suite.prompts)
        return {f"forgetting/{name}": float(value) for name, value in figures.items()}

    def _save(self) -> None:
        """Write the run folder's index of stages, forgetting checkpoints that have been deleted."""
        titles = {stage.title for stage in self._stages}
        # `save_total_limit` deletes checkpoints.
        self._info.locations = {
            name: path
            for name, path in self._info.locations.items()
            if name in titles and Path(path).is_dir()
        }
        stages = [self._base_stage, *self._stages]
        if self._is_finished:
            write_index(self.folder, self._manifest, stages, "done")
            return
        # Until the end is measured, readers must not take an earlier step for the final model.
        final = planned_stage(self._manifest, "final-model")
        final.identity = {"step": -1}
        write_index(self.folder, self._manifest, [*stages, final], "unfinished")


def _step_of(stage: PlannedStage) -> int:
    return int(stage.identity["step"])
