"""The protocol: measure the model, then train each task in turn and score all that it has seen."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

from curlora.config import Run
from curlora.config.schema import ExperimentFile
from curlora.errors import InputError
from curlora.model.learner import Learner
from curlora.progress import Progress
from curlora.runner.resources import RunResources
from curlora.runner.scoring import Scorer
from curlora.runner.snapshots import Snapshot
from curlora.runner.trained import StageTraining
from curlora.store.folder import RunFolder
from curlora.store.types import RunInfo
from curlora.tasks.base import Task


@dataclass
class Protocol:
    """One run. What the folder already holds is skipped, and that is all that resuming is."""

    bench: RunResources
    run: Run
    info: RunInfo
    folder: RunFolder
    settings: ExperimentFile
    progress: Progress

    def __post_init__(self) -> None:
        self._stages = self.folder.stages(self.info)
        self._tasks = self.bench.tasks(self.run.method)
        self._strategy = self.bench.strategy(self.run.method)
        self._in_model = 0

    def stage_by_stage(self) -> Iterator[None]:
        """Pauses whenever the folder holds a whole stage more."""
        self._evaluate_untrained_model()
        self._tell_scores(0)
        with self.bench.learner(self.run.method, self.run.seed) as learner:
            self._begin(learner)
            for number, stage in enumerate(self._stages[1:], start=1):
                if stage.info() is None:
                    self._train(learner, number)
                self._scorer(learner).evaluate(stage, partial(self._weights, learner, number))
                self._tell_scores(number)
                if self.settings.keep_weights == "last":
                    self._stages[number - 1].weights_file.unlink(missing_ok=True)
                yield

    def _evaluate_untrained_model(self) -> None:
        # Runs share this evaluation, and some adapters change the model by rounding as they attach.
        bench, method = self.bench, self.run.method
        bare = bench.learner(method, 0) if method.start_from else bench.adapted("frozen", {}, 0)
        with bare as learner:
            self._scorer(learner).evaluate(self._stages[0], lambda _: nullcontext())

    def _begin(self, learner: Learner) -> None:
        learner.may_store_text = self.settings.store_text
        weights = learner.adapter.parameters().values()
        self.info.trainable_parameters = sum(weight.numel() for weight in weights)
        self.folder.write_run_info(self.info)
        self._strategy.begin(learner)

    def _train(self, learner: Learner, number: int) -> None:
        self._load(learner, number - 1)
        stage, seconds = self._stages[number], self.settings.checkpoint_seconds
        earlier = [name for before in self._stages[:number] for name in before.plan.tasks]
        StageTraining(
            learner,
            self._strategy,
            stage,
            self.progress,
            self.info.title,
            seconds,
            self._steps_until(number - 1),
        ).run(
            self.run.method.spec.load_trainer(),
            [self._tasks[name] for name in stage.plan.tasks],
            [self._tasks[name] for name in earlier],
        )
        self._in_model = number

    def _tell_scores(self, number: int) -> None:
        found = self._stages[number].evaluation()
        values = {f"score/{task}": rows.scores.mean() for task, rows in found.predictions.items()}
        values |= {f"perplexity/{text}": each.perplexity for text, each in found.windows.items()}
        self.progress.measured(self._steps_until(number), values)

    def _steps_until(self, number: int) -> int:
        return sum(stage.steps_taken() for stage in self._stages[1 : number + 1])

    def _scorer(self, learner: Learner) -> Scorer:
        title, store_text = self.info.title, self.settings.store_text
        return Scorer(self.bench, learner, self._tasks, self.progress, title, store_text)

    @contextmanager
    def _weights(self, learner: Learner, number: int, task: Task | None) -> Iterator[None]:
        self._load(learner, number)
        with self._strategy.scoring(learner, task):
            yield

    def _load(self, learner: Learner, number: int) -> None:
        if self._in_model != number:
            if not (file := self._stages[number].weights_file).exists():
                raise InputError(
                    f"{file} is needed and was not kept. Delete {file.parent.parent} to train "
                    "this run again."
                )
            Snapshot.read(file).restore(learner, self._strategy)
            self._in_model = number
