"""One run's readings, stage by stage."""

from collections.abc import Sequence
from typing import Literal

from curlora.analysis.readings import Reading, ScoredRows, log_perplexity
from curlora.experiment import CONTROLS
from curlora.records.types import Evaluation, Manifest, Records, RunRecord

When = int | Literal["learned", "final"]
"""A stage's number (0 is the untrained model), the stage that trained the task, or the last."""


class Trajectory:
    def __init__(self, manifest: Manifest, run: RunRecord) -> None:
        self.record, self.info = run, run.info
        self.evaluations: list[Evaluation] = [run.initial, *run.stages]
        self.last = len(run.stages)
        self.learned_at = {
            task: number for number, stage in enumerate(run.stages, 1) for task in stage.tasks
        }
        watched = [task.name for task in manifest.tasks if task.train is None]
        self.columns = list(dict.fromkeys([*run.info.tasks, *watched]))
        self.texts = [text.name for text in manifest.texts]
        self._scored = {
            (task.name, number): ScoredRows(task.name, task.eval.digest, rows)
            for number, evaluation in enumerate(self.evaluations)
            for task in manifest.tasks
            if (rows := evaluation.predictions.get(task.name))
        }
        self._log_perplexity = {
            (text.name, number): log_perplexity(text.name, text.digest, windows)
            for number, evaluation in enumerate(self.evaluations)
            for text in manifest.texts
            if (windows := evaluation.windows.get(text.name))
        }

    @property
    def is_control(self) -> bool:
        return self.info.settings.get("adapter") in CONTROLS

    @property
    def is_joint(self) -> bool:
        """Whether all the tasks were trained at once, so that none was learned before another."""
        strategies = [entry["name"] for entry in self.info.settings.get("strategy") or ()]
        return "joint" in strategies or (self.last == 1 and len(self.learned_at) > 1)

    def stage_number(self, when: When, task: str = "") -> int:
        if when == "learned":
            return self.learned_at.get(task, 0)
        return self.last if when == "final" else when

    def stage_name(self, number: int) -> str:
        if number == 0:
            return "untrained"
        stage = self.record.stages[number - 1]
        return stage.title or " + ".join(stage.tasks) or f"stage {number}"

    def rows(self, task: str, when: When) -> ScoredRows | None:
        return self._scored.get((task, self.stage_number(when, task)))

    def score(self, task: str, when: When) -> Reading | None:
        rows = self.rows(task, when)
        return rows.score if rows else None

    def log_perplexity(self, text: str, when: When) -> Reading | None:
        return self._log_perplexity.get((text, self.stage_number(when)))


Runs = Sequence[Trajectory]


def trajectories(records: Records) -> list[Trajectory]:
    """A folder's runs, whatever their status."""
    return [Trajectory(records.manifest, run) for run in records.runs]
