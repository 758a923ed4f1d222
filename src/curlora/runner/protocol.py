"""The protocol: measure the model, then train each task and score all that it has seen."""

from dataclasses import dataclass
from pathlib import Path

from curlora.engine.learner import Learner
from curlora.engine.perplexity import score_windows
from curlora.experiment import Method
from curlora.experiment.schema import ExperimentFile
from curlora.methods.adapters import ADAPTERS
from curlora.methods.strategies import build_strategy
from curlora.progress import Progress
from curlora.records import tables
from curlora.records.atomic import write_atomically
from curlora.records.folder import StageFolder
from curlora.runner.snapshots import Snapshot
from curlora.runner.stage_training import StageTraining
from curlora.runner.workbench import Workbench


@dataclass
class Protocol:
    """One run. Every step that the folder already holds is skipped, which is all resuming is."""

    bench: Workbench
    learner: Learner
    method: Method
    stages: list[StageFolder]
    settings: ExperimentFile
    progress: Progress
    title: str

    def __post_init__(self) -> None:
        self.tasks = self.bench.tasks(self.method)
        self.strategy = build_strategy(self.method)
        self._in_model = 0

    def run(self) -> None:
        for number, stage in enumerate(self.stages):
            if number > 0 and stage.info() is None:
                self.train(number)
            for task, key in stage.plan.scores.items():
                if not self._is_stored(stage.predictions_file(task), key):
                    self.score(number, task, key)
            for text, key in stage.plan.perplexity.items():
                if not self._is_stored(stage.windows_file(text), key):
                    self.measure_perplexity(number, text, key)
        if self.settings.keep_weights == "last":
            self._drop_weights(before=len(self.stages) - 1)

    def train(self, number: int) -> None:
        self._load(number - 1)
        stage, seconds = self.stages[number], self.settings.checkpoint_seconds
        earlier = [name for before in self.stages[:number] for name in before.plan.tasks]
        StageTraining(self.learner, self.strategy, stage, self.progress, self.title, seconds).run(
            ADAPTERS[self.method.adapter].trainer,
            [self.tasks[name] for name in stage.plan.tasks],
            [self.tasks[name] for name in earlier],
        )
        self._in_model = number
        if self.settings.keep_weights == "last":
            self._drop_weights(before=number)

    def score(self, number: int, name: str, key: str) -> None:
        self._load(number)
        task, path = self.tasks[name], self.stages[number].predictions_file(name)
        with (
            self.progress.activity(f"{self.title}: score {name}", len(task.data.eval)) as advance,
            self.strategy.scoring(self.learner, task),
        ):
            tables.write_predictions(path, task.predict(self.learner, task.data.eval, advance), key)
        self.bench.evaluations[key] = path

    def measure_perplexity(self, number: int, name: str, key: str) -> None:
        self._load(number)
        text, path = self.bench.windows[name], self.stages[number].windows_file(name)
        title = f"{self.title}: perplexity of {name}"
        with (
            self.progress.activity(title, text.scored_tokens) as advance,
            self.strategy.scoring(self.learner, None),
        ):
            tables.write_windows(path, score_windows(self.learner.model, text, advance), key)
        self.bench.evaluations[key] = path

    def _is_stored(self, path: Path, key: str) -> bool:
        """Whether `path` holds this evaluation, after copying it from another run that has it."""
        if tables.read_table(path, key) is not None:
            return True
        twin = self.bench.evaluations.get(key)
        if twin is None or tables.read_table(twin, key) is None:
            return False
        write_atomically(path, twin.read_bytes())
        return True

    def _load(self, number: int) -> None:
        if self._in_model != number:
            Snapshot.read(self.stages[number].weights_file).restore(self.learner, self.strategy)
            self._in_model = number

    def _drop_weights(self, before: int) -> None:
        for stage in self.stages[:before]:
            stage.weights_file.unlink(missing_ok=True)
