"""Score a stage's tasks and measure its perplexity, unless that is stored already."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from curlora.data.examples import Split
from curlora.evaluation.evaluator import score_windows
from curlora.model.learner import Learner
from curlora.progress import Progress
from curlora.runner.resources import RunResources
from curlora.store import files
from curlora.store.files import write_atomically
from curlora.store.folder import StageFolder
from curlora.tasks.base import Task

Weights = Callable[[Task | None], AbstractContextManager[None]]
"""Puts in place the weights that score a task, or perplexity."""


@dataclass
class Scorer:
    bench: RunResources
    learner: Learner
    tasks: dict[str, Task]
    progress: Progress
    title: str
    store_text: bool

    def evaluate(self, stage: StageFolder, weights: Weights) -> None:
        for path, key, work in self._planned(stage, weights):
            if not self._is_stored(path, key):
                work(path, key)
            self.bench.evaluations[key] = path

    def _planned(
        self, stage: StageFolder, weights: Weights
    ) -> Iterator[tuple[Path, str, Callable[[Path, str], None]]]:
        for name, key in stage.plan.scores.items():
            task = self.tasks[name]
            yield (
                stage.predictions_file(name),
                key,
                partial(self._score, weights, task, task.data.eval),
            )
            if task.data.dev and name in stage.plan.dev:
                work = partial(self._score, weights, task, task.data.dev)
                yield stage.dev_file(name), stage.plan.dev[name], work
        for name, key in stage.plan.perplexity.items():
            yield stage.windows_file(name), key, partial(self._measure, weights, name)

    def _score(self, weights: Weights, task: Task, split: Split, path: Path, key: str) -> None:
        title = f"{self.title}: score {task.name}"
        with weights(task), self.progress.activity(title, len(split)) as advance:
            rows = task.predict(self.learner, split, advance)
        if not (self.store_text or task.classes):
            rows = replace(rows, predictions=[""] * len(split), gold=[""] * len(split))
        files.write_predictions(path, rows, key)

    def _measure(self, weights: Weights, name: str, path: Path, key: str) -> None:
        text, title = self.bench.windows[name], f"{self.title}: perplexity of {name}"
        with weights(None), self.progress.activity(title, text.scored_tokens) as advance:
            files.write_windows(path, score_windows(self.learner.model, text, advance), key)

    def _is_stored(self, path: Path, key: str) -> bool:
        """Whether `path` holds this evaluation, after copying it from another run that has it."""
        if files.read_table(path, key) is not None:
            return True
        twin = self.bench.evaluations.get(key)
        if twin is None or files.read_table(twin, key) is None:
            return False
        write_atomically(path, twin.read_bytes())
        return True
