"""Each piece of work gets a key: a hash of all that it depends on.

A stage's key covers the one before it, so appending a task keeps the earlier keys. An evaluation
has a key of its own, so new evaluation rows are scored without training again. Settings at their
defaults are left out, so that a later version with more settings arrives at the same keys.
"""

from collections.abc import Collection
from typing import Any

from curlora.config import Method, Run
from curlora.config.methods import without_defaults
from curlora.config.strategies import PlugIn
from curlora.config.training import INPUT_SETTINGS
from curlora.data.examples import Split
from curlora.hashing import digest
from curlora.methods.strategies import Strategy
from curlora.runner.resources import RunResources
from curlora.store.types import PlannedStage, RunInfo


class Planner:
    def __init__(self, bench: RunResources) -> None:
        self._bench, self._tasks = bench, bench.inputs.tasks
        self._eval_rows = {name: _rows_key(data.eval) for name, data in self._tasks.items()}
        self._dev_rows = {
            name: _rows_key(data.dev) for name, data in self._tasks.items() if data.dev
        }
        self._texts = {
            name: digest(
                bench.inputs.texts[name].digest, len(text.tokens), text.window, text.stride
            )
            for name, text in bench.windows.items()
        }

    def plan(self, run: Run) -> RunInfo:
        method, start = run.method, self._bench.starting_point(run.method)
        key = digest(self._bench.model_key, start.digest) if start else self._bench.model_key
        stages, trained = [self.evaluations(method, key, [], every_text=True)], list[str]()
        strategy = self._bench.strategy(method)
        for tasks in strategy.stages(run.tasks):
            identity = self._identity(run, tasks) | ({"start_from": start.digest} if start else {})
            key, trained = digest(key, identity), trained + tasks
            stage = self.evaluations(method, key, trained, len(trained) == len(run.tasks))
            stages.append(stage.model_copy(update={"tasks": tasks, "identity": identity}))
        return RunInfo(
            id=run.id,
            method=method.name,
            seed=run.seed,
            order=run.order,
            position=run.position,
            tasks=list(run.tasks),
            family=method.family,
            swept=method.swept,
            settings=method.settings(),
            own_scoring=any(
                type(strategy.parts[each.name]).scoring is not Strategy.scoring
                for each in method.strategies
                if isinstance(each, PlugIn)
            ),
            initial=stages[0],
            stages=stages[1:],
        )

    def evaluations(
        self, method: Method, key: str, trained: Collection[str], every_text: bool
    ) -> PlannedStage:
        """What is scored and measured with the weights that have this key."""
        changes_model = method.spec.changes_model
        model_key = key if changes_model else self._bench.model_key
        heads = {self._tasks[name].task.head_name for name in trained}
        stage = PlannedStage(tasks=[], key=key)
        for name, data in self._tasks.items():
            kind, task = data.task.spec.load(), data.task
            has_head = name in trained or (task.watch and task.head_name in heads)
            if task.spec.has_head and not has_head:
                continue
            shown = without_defaults(method.training[name].model_dump(include=set(INPUT_SETTINGS)))
            how = (key if task.spec.has_head else model_key, shown, kind.scoring_identity(data))
            stage.scores[name] = digest(self._eval_rows[name], *how)
            if name in self._dev_rows:
                stage.dev[name] = digest(self._dev_rows[name], *how)
        for name, text in self._texts.items():
            if every_text or self._bench.inputs.texts[name].settings.after_each_task:
                stage.perplexity[name] = digest(model_key, text)
        return stage

    def _identity(self, run: Run, tasks: list[str]) -> dict[str, Any]:
        method = run.method
        identity = {"seed": run.seed, "adapter": method.adapter, "tasks": tasks}
        identity |= without_defaults(method.options) | self._strategy_identity(method)
        for name in tasks:
            data = self._tasks[name]
            settings = without_defaults(method.training_settings(name))
            settings.pop("eval_batch_size", None)
            settings |= data.task.spec.load().identity(data)
            settings["training rows"] = data.train.digest
            identity |= {f"{name}.{key}": value for key, value in settings.items()}
        return identity

    def _strategy_identity(self, method: Method) -> dict[str, Any]:
        identity: dict[str, Any] = {}
        for strategy in method.strategies:
            identity.setdefault("strategy", []).append(strategy.name)
            text = self._bench.inputs.anchor_text(strategy)
            options = strategy.options() | ({"text": text} if text is not None else {})
            if isinstance(strategy, PlugIn):
                options = options | {"source code": digest(strategy.source())}
            else:
                fields = type(strategy).model_fields
                options = {k: v for k, v in options.items() if v != fields[k].default}
                options |= {"text": digest(options["text"])} if "text" in options else {}
            identity |= {f"{strategy.name}.{key}": value for key, value in options.items()}
        return identity


def _rows_key(split: Split) -> str:
    return digest(split.digest, [(row.id, row.group) for row in split.examples])
