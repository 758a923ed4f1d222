"""Each piece of work gets a key: a hash of all that it depends on.

A stage's key covers the one before it, so appending a task keeps the earlier keys. An evaluation
has a key of its own, so new evaluation rows are scored without training again.
"""

from typing import Any

from curlora.data.inputs import Inputs
from curlora.data.windows import WindowedText
from curlora.engine.formats import FORMATS
from curlora.experiment import Run
from curlora.experiment.methods import without_defaults
from curlora.experiment.training import INPUT_SETTINGS
from curlora.identity import digest
from curlora.methods.adapters import ADAPTERS
from curlora.methods.strategies import build_strategy
from curlora.records.types import ModelInfo, PlannedStage, RunInfo


class Planner:
    def __init__(self, model: ModelInfo, inputs: Inputs, windows: dict[str, WindowedText]) -> None:
        self._inputs = inputs
        self._base_key = digest(model.revision, model.dtype)
        self._rows = {
            name: digest(data.eval.digest, [(row.id, row.group) for row in data.eval.examples])
            for name, data in inputs.tasks.items()
        }
        self._texts = {
            name: digest(inputs.texts[name].digest, len(text.tokens), text.window, text.stride)
            for name, text in windows.items()
        }

    def plan(self, run: Run) -> RunInfo:
        method = run.method
        changes_model = ADAPTERS[method.adapter].adapter.changes_model
        initial = PlannedStage(
            tasks=[],
            key=self._base_key,
            scores=self._score_keys(run, self._base_key, trained=[]),
            perplexity=self._text_keys(self._base_key, everything=True),
        )
        stages, key = [], self._base_key
        trained: list[str] = []
        for tasks in build_strategy(method).stages(run.tasks):
            identity = self._identity(run, tasks)
            key, trained = digest(key, identity), [*trained, *tasks]
            is_last = len(trained) >= len(run.tasks)
            stages.append(
                PlannedStage(
                    tasks=tasks,
                    key=key,
                    identity=identity,
                    scores=self._score_keys(run, key, trained),
                    perplexity=self._text_keys(key if changes_model else self._base_key, is_last),
                )
            )
        return RunInfo(
            id=run.id,
            method=method.name,
            seed=run.seed,
            order=run.order,
            tasks=list(run.tasks),
            family=method.family,
            swept=method.swept,
            settings=method.settings(),
            initial=initial,
            stages=stages,
        )

    def _identity(self, run: Run, tasks: list[str]) -> dict[str, Any]:
        method = run.method
        identity = {"seed": run.seed, "adapter": method.adapter, "tasks": tasks}
        identity |= without_defaults(method.options)
        for name in tasks:
            data = self._inputs.tasks[name]
            settings = without_defaults(method.training_settings(name)) | self._task_settings(name)
            settings.pop("eval_batch_size", None)
            settings["training rows"] = data.train.digest
            identity |= {f"{name}.{key}": value for key, value in settings.items()}
        return identity

    def _task_settings(self, name: str) -> dict[str, Any]:
        data = self._inputs.tasks[name]
        return {"classes": data.classes, "head": data.task.head_name}

    def _score_keys(self, run: Run, stage_key: str, trained: list[str]) -> dict[str, str]:
        keys = {}
        for name, data in self._inputs.tasks.items():
            if name in trained or not FORMATS[data.task.format].needs_training:
                shown = run.method.training[name].model_dump(include=set(INPUT_SETTINGS))
                settings = without_defaults(shown) | self._task_settings(name)
                keys[name] = digest(stage_key, self._rows[name], settings)
        return keys

    def _text_keys(self, stage_key: str, everything: bool) -> dict[str, str]:
        return {
            name: digest(stage_key, text)
            for name, text in self._texts.items()
            if everything or self._inputs.texts[name].settings.after_each_task
        }
