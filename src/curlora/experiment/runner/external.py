"""The source of weights for `curlora evaluate`: models and adapters that were trained elsewhere."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from curlora.checkpoints.finding import Checkpoint
from curlora.config import Method
from curlora.experiment.runner.protocol import WeightSource, plan_evaluations
from curlora.experiment.runner.resources import RunResources
from curlora.model.learner import Learner
from curlora.model.tensors import DivergedError
from curlora.store.run_records import RunInfo


class External(WeightSource):
    """A series of checkpoints, as the stages of one run. Stage 0 is the base model.

    Args:
        resources: The base model and the data.
        checkpoints: In the order of training.
    """

    def __init__(self, resources: RunResources, checkpoints: Sequence[Checkpoint]) -> None:
        super().__init__()
        self._resources = resources
        self.checkpoints = [Checkpoint.of_base(), *checkpoints]

    def plan(self, method: Method) -> RunInfo:
        """Return the plan of a run under `method` that measures everything on every checkpoint.

        Checkpoint n counts as the model after the nth trained task.
        """
        resources = self._resources
        stages = []
        for checkpoint in self.checkpoints:
            key = resources.keys.start(checkpoint.digest)
            stages.append(plan_evaluations(resources, method, key, trained=[], every_text=True))
        tasks = [name for name, data in resources.inputs.tasks.items() if not data.task.watch]
        for number, checkpoint in enumerate(self.checkpoints[1:], start=1):
            stage = stages[number]
            stage.title = checkpoint.title
            stage.tasks = tasks[number - 1 : number]
            stage.identity = {f"checkpoint {number}": f"{stage.title} ({checkpoint.digest[:12]})"}
        return RunInfo(
            id=method.name,
            method=method.name,
            seed=0,
            tasks=tasks,
            settings=method.settings(),
            initial=stages[0],
            stages=stages[1:],
        )

    def try_loading(self, skip: Collection[str]) -> None:
        """Load each checkpoint once, so that an unloadable one raises `InputError` early.

        Checkpoints whose key is in `skip` are known to load, and are not tried.
        """
        for stage, checkpoint in enumerate(self.checkpoints[1:], start=1):
            if self._resources.keys.start(checkpoint.digest) not in skip:
                with self.load(stage, None):
                    pass

    @contextmanager
    def load(self, stage: int, task: str | None) -> Iterator[Learner]:
        """Yield the checkpoint with number `stage` as a `Learner`. `task` is not used."""
        checkpoint = self.checkpoints[stage]
        try:
            with checkpoint.measuring(self._resources):
                learner = self._keep_open(stage, partial(checkpoint.loaded, self._resources))
                learner.title = checkpoint.title
                yield learner
        except DivergedError as error:
            raise DivergedError(f"{checkpoint.title}: {error}") from None
