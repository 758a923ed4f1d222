"""The source of weights for `predict` and `export`: the stages that a run folder holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.checkpoints.snapshots import Snapshot
from curlora.config import TrainingConfig, file_name
from curlora.config.saving import recorded_task
from curlora.data.amendments import retired_classes
from curlora.data.examples import Split, TaskData
from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError, suggest
from curlora.experiment.runner.protocol import WeightSource
from curlora.experiment.runner.resources import RunResources
from curlora.model.learner import Learner
from curlora.model.loading import quiet_libraries
from curlora.model.tensors import Tensors, add_prefix, strip_prefix
from curlora.stats.calibration import Calibration
from curlora.store.folder import RunFolder
from curlora.store.manifest import TaskInfo
from curlora.store.run_records import RunInfo
from curlora.tasks.base import Task


class Stored(WeightSource):
    """A stored run, opened again without its experiment file or its data.

    Args:
        folder: The run folder.
        run: One of its runs.
        model: Where the base model is now, if it has moved.
        device: The value of `--device`.
        dtype: A dtype to use in place of the recorded setting.
    """

    def __init__(
        self,
        folder: RunFolder,
        run: RunInfo,
        model: str | None = None,
        device: str = "auto",
        dtype: str | None = None,
    ) -> None:
        super().__init__()
        self.folder = folder
        self.run = run
        self.manifest = folder.require_manifest()
        assert self.manifest.model
        self.base = self.manifest.model
        self.given_model = model
        self._device = device
        self._dtype = dtype
        self._snapshots: dict[int, Snapshot] = {}
        self._calibrations: dict[tuple[int, str | None], Calibration | None] = {}

    @contextmanager
    def load(self, stage: int, task: str | None) -> Iterator[Learner]:
        """Yield the model with a stage's stored weights, as a `Learner`.

        Under `isolated`, the adapter is the one trained on `task`. The heads are as they are
        served: calibrated, and without their retired classes.
        """
        isolated_task = task if self.run.traits.is_isolated else None
        with quiet_libraries():
            yield self._keep_open(
                (stage, isolated_task), partial(self._served, stage, isolated_task)
            )

    def task_info(self, stage: int, name: str | None) -> TaskInfo:
        """Return the record of the task `name`, by default the last task trained by `stage`.

        A head's name stands for the last task that trained it. Raises `InputError` if there is no
        such task, or its head is not trained by that stage.
        """
        tasks = {task.name: task for task in self.manifest.tasks}
        trained = [task for planned in self.run.stages[:stage] for task in planned.tasks]
        if not name:
            name = trained[-1] if trained else next(iter(tasks))
        # Of a head's tasks, the last one that was trained wins.
        by_head = {tasks[task].head: task for task in (*tasks, *trained) if task in tasks}
        if name not in tasks and name in by_head:
            name = by_head[name]
        if name not in tasks:
            known = dict.fromkeys([*tasks, *filter(None, by_head)])
            raise InputError(f'--task: there is no "{name}". {suggest(name, known)}')
        if tasks[name].head and tasks[name].head not in self.snapshot(stage).notes["heads"]:
            raise InputError(f"{name} is not trained by stage {stage}. Choose a later --stage.")
        return tasks[name]

    def task(self, info: TaskInfo) -> Task:
        """Rebuild a `Task` from its manifest record, without any rows, to predict on new ones."""
        data = TaskData(recorded_task(info.name, info.settings), info.classes, Split([]), Split([]))
        task: Task = data.task.spec.load()(data, self.training(info), self.tokenizer)
        return task

    @property
    def tokenizer(self) -> ModelTokenizer:
        """The base model's tokenizer. Asking for it loads the model."""
        return self._resources.tokenizer

    def free_model(self) -> None:
        """Release the base model's memory, if it was loaded."""
        resources = vars(self).pop("_resources", None)
        if resources:
            resources.free_model()

    def calibration(self, stage: int, head: str | None) -> Calibration | None:
        """Return a head's calibration at a stage, or None if no held-out row was scored there."""
        if (stage, head) not in self._calibrations:
            measured = self.folder.stages(self.run)[stage].evaluation()
            found = Calibration.of(self.run, measured, self.manifest.tasks, head)
            self._calibrations[stage, head] = found
        return self._calibrations[stage, head]

    def training(self, task: TaskInfo) -> TrainingConfig:
        """Return the training settings that this run used for a task."""
        return TrainingConfig.model_validate(self.run.settings["training"].get(task.name, {}))

    def snapshot(self, stage: int) -> Snapshot:
        """Read a stage's weights, or raise `InputError` saying why the folder lacks them."""
        run = self.run
        folder = self.folder.stages(run)[stage]
        if stage == 0 and "start_from" in run.settings:
            raise InputError("Stage 0 is the run's `start_from`. Use that, or a later --stage.")
        if stage == 0:
            return Snapshot.empty()
        if folder.info() is None:
            raise InputError(
                f"{run.title} has no weights for stage {stage}: the run is {run.status}. Finish "
                "it, or choose another --stage."
            )
        if not folder.weights_file.exists():
            raise InputError(
                f"{folder.weights_file} was not kept. Choose the last --stage, or delete "
                f"{folder.path.parent} and run again with `keep_weights: all`."
            )
        if stage not in self._snapshots:
            self._snapshots = {stage: Snapshot.read(folder.weights_file)}
        return self._snapshots[stage]

    @contextmanager
    def _served(self, stage: int, task: str | None) -> Iterator[Learner]:
        """Load a stage's weights, and yield the `Learner` with its heads as they are served."""
        with self.restored(self.snapshot(stage), task) as learner:
            for name, head in learner.heads.items():
                calibration = self.calibration(stage, name) if self.run.is_ridge else None
                retired = retired_classes(name, self.manifest.amendments)
                temperature = calibration.temperature if calibration else 1.0
                learner.heads[name] = head.without(retired, temperature)
            yield learner

    @contextmanager
    def restored(self, weights: Snapshot, task: str | None) -> Iterator[Learner]:
        """Load an adapter and heads of this run on the base model, and yield the `Learner`.

        Under `isolated`, the adapter is the one trained on `task`.
        """
        if self.run.own_scoring:
            raise InputError(
                f"{self.run.method}: its strategy chooses the weights for each task in code that "
                "the folder does not hold, so its results cannot be reproduced from here."
            )
        if self.run.traits.is_isolated:
            task_adapter = _isolated_adapter(weights, task or "")
            if not task_adapter and "start_from" in self.run.settings:
                raise InputError(f"{task} is scored by the adapter in `start_from`. Use that.")
            heads = add_prefix("head", strip_prefix("head", weights.tensors))
            notes = weights.notes if task_adapter else weights.notes | {"peft_config": None}
            weights = Snapshot(add_prefix("adapter", task_adapter) | heads, notes)
        with self._resources.restored(weights, self.run.seed) as learner:
            yield learner

    @cached_property
    def _resources(self) -> RunResources:
        """The run's base model. Raises `InputError` if it is not the revision that was trained."""
        resources = RunResources(self.model_files, Inputs({}, {}), self._device)
        if not self.model_files.is_revision(self.base.revision):
            raise InputError(
                f"model {resources.files.location}: is not the one that this run was trained on "
                f"({self.base.name}). Give that one with {{option}}.",
                option="--model",
            )
        return resources

    @cached_property
    def model_files(self) -> ModelFiles:
        """The files of the run's base model, at the given location or else the recorded one."""
        return self.folder.find_model(self.given_model, self._dtype)


def _isolated_adapter(weights: Snapshot, task: str) -> Tensors:
    """Return the weights of the adapter that `isolated` trained on `task`, or {} if it has none."""
    trained = strip_prefix(f"strategy/isolated/{file_name(task)}", weights.tensors)
    users_latest = strip_prefix("update", weights.tensors)
    if not (trained and users_latest):
        return trained
    # Only a stage's latest update is stored as a LoRA too, which loads without the user's code.
    weights.require_loadable()
    if not all(trained[name].equal(tensor) for name, tensor in users_latest.items()):
        raise InputError(f"{task} has an adapter of its own. Give --stage {task}, which holds it.")
    return strip_prefix("adapter", weights.tensors)
