"""A stage of a stored run, loaded again for use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from curlora.config import ModelSettings, TrainingConfig, file_name
from curlora.config.saving import recorded_task
from curlora.data.examples import Split, TaskData
from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles, find_model
from curlora.errors import InputError, suggest
from curlora.methods.strategies.base import Combined
from curlora.model.learner import Learner
from curlora.model.loading import quiet_libraries
from curlora.model.tensors import add_prefix, strip_prefix
from curlora.runner.resources import RunResources
from curlora.runner.snapshots import Snapshot
from curlora.store.folder import RunFolder
from curlora.store.types import Manifest, RunInfo, TaskInfo
from curlora.tasks.base import Task


@dataclass
class TrainedStage:
    folder: RunFolder
    manifest: Manifest
    run: RunInfo
    number: int
    model: str | None = None
    """Where the base model is now, if it has moved."""

    @cached_property
    def snapshot(self) -> Snapshot:
        stage = self.folder.stages(self.run)[self.number]
        if self.run.traits.is_external:
            raise InputError(f"{self.folder.path}: its checkpoints were trained elsewhere.")
        if self.number == 0 and "start_from" in self.run.settings:
            raise InputError("Stage 0 is the run's `start_from`. Use that, or a later --stage.")
        if self.number == 0:
            return Snapshot({}, {"heads": {}, "peft_config": None})
        if stage.info() is None:
            raise InputError(
                f"{self.run.title} has no weights for stage {self.number}: the run is "
                f"{self.run.status}. Finish it, or choose another --stage."
            )
        if not stage.weights_file.exists():
            raise InputError(f"{stage.weights_file} was not kept. Choose the last --stage.")
        return Snapshot.read(stage.weights_file)

    @property
    def trained_tasks(self) -> list[str]:
        return [task for stage in self.run.stages[: self.number] for task in stage.tasks]

    def task_info(self, name: str | None) -> TaskInfo:
        """By default the task that was trained last."""
        tasks = {task.name: task for task in self.manifest.tasks}
        name = name or [next(iter(tasks)), *self.trained_tasks][-1]
        if name not in tasks:
            raise InputError(f'--task: there is no "{name}". {suggest(name, tasks)}')
        if tasks[name].head and tasks[name].head not in self.snapshot.notes["heads"]:
            raise InputError(
                f"{name} is not trained by stage {self.number}. Choose a later --stage."
            )
        return tasks[name]

    @property
    def title(self) -> str:
        return f"{self.run.title}, stage {self.number}"

    def training(self, task: TaskInfo) -> TrainingConfig:
        return TrainingConfig.model_validate(self.run.settings["training"].get(task.name, {}))

    @contextmanager
    def load(self, info: TaskInfo, device: str, **model: str) -> Iterator[tuple[Learner, Task]]:
        """The weights that scored this task. `model` replaces the recorded model settings."""
        weights = self._weights_for(info)
        with quiet_libraries():
            bench = RunResources(self.model_files(model), Inputs({}, {}), device)
            assert self.manifest.model
            if bench.revision != self.manifest.model.revision:
                raise InputError(
                    f"model {bench.files.location}: is not the one that this run was trained on "
                    f"({self.manifest.model.name}). Give that one with --model."
                )
            with bench.adapted(*weights.adapter(), self.run.seed) as learner:
                data = TaskData(
                    recorded_task(info.name, info.settings), info.classes, Split([]), Split([])
                )
                task = data.task.spec.load()(data, self.training(info), learner.model, {})
                weights.restore(learner, Combined({}))
                yield learner, task

    @property
    def is_isolated(self) -> bool:
        return self.run.traits.is_isolated

    def _weights_for(self, task: TaskInfo) -> Snapshot:
        if self.run.own_scoring:
            raise InputError(
                f"{self.run.method}: its strategy chooses the weights for each task in code that "
                "the folder does not hold, so its results cannot be reproduced from here."
            )
        if not self.is_isolated:
            return self.snapshot
        tensors, notes = self.snapshot.tensors, self.snapshot.notes
        own = strip_prefix(f"strategy/isolated/{file_name(task.name)}", tensors)
        if not own and "start_from" in self.run.settings:
            raise InputError(f"{task.name} is scored by the adapter in `start_from`. Use that.")
        tensors = add_prefix("adapter", own) | add_prefix("head", strip_prefix("head", tensors))
        return Snapshot(tensors, notes if own else notes | {"peft_config": None})

    def model_files(self, changes: dict[str, str]) -> ModelFiles:
        recorded = self.manifest.model
        assert recorded
        name, revision = self.model or recorded.name, None
        if recorded.folder is None:
            revision = None if self.model and Path(name).is_dir() else recorded.revision
        elif not self.model:
            places = (self.folder.path / recorded.folder, Path(name).expanduser())
            if not (found := [place for place in places if place.is_dir()]):
                raise InputError(f"model {name}: is no longer there. Give its folder with --model.")
            name = str(found[0].absolute())
        # A folder may come from anyone, so only a model that the user names runs its own code.
        trust = {} if self.model else {"trust_remote_code": False}
        settings = recorded.settings | changes | trust | {"name": name, "revision": revision}
        settings.pop("gradient_checkpointing", None)
        return find_model(ModelSettings.model_validate(settings), Path(), refresh=False)
