"""Give each piece of work a key: a hash of everything that it depends on.

A stage's key covers the one before it, so appending a task keeps the earlier keys. An evaluation
has a key of its own, so new evaluation rows are scored without training again. Settings at their
format 1 defaults are left out, so that a later version with more settings, or with better defaults,
arrives at the same keys.

Stored folders depend on every string that is hashed here. `tests/released` pins them.
"""

from dataclasses import replace
from typing import Any, Literal

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.config import Method, Run
from curlora.config.key_defaults import METHOD_DEFAULTS, STRATEGY_DEFAULTS, without_defaults
from curlora.config.strategies import PlugIn, StrategySettings
from curlora.config.training import INPUT_SETTINGS
from curlora.config.user_code.classes import UserClass
from curlora.data.inputs import Inputs
from curlora.hashing import digest
from curlora.store.identity import ModelIdentity
from curlora.store.migrations import revised_key, scores_as_squad, stage_key


def _input_settings(method: Method, task: str) -> dict[str, Any]:
    """Return a method's non-default settings that decide how a task's inputs are encoded."""
    settings = method.training[task].model_dump(include=set(INPUT_SETTINGS))
    return without_defaults(settings, METHOD_DEFAULTS)


class Keys:
    """Computes the keys for one model and one set of inputs, hashing the rows only once."""

    def __init__(self, model: ModelIdentity, inputs: Inputs, tokenizer: ModelTokenizer) -> None:
        self.model = model.key
        as_read = {name: data.as_read for name, data in inputs.tasks.items()}
        self._inputs = replace(inputs, tasks=as_read)
        tasks = as_read.items()
        arguments = {"chat_template_kwargs": tokenizer.template_arguments}
        self._template = {
            name: arguments if data.task.chat and tokenizer.template_arguments else {}
            for name, data in tasks
        }
        self.scoring = {
            name: data.task.spec.load().scoring_identity(data) | self._template[name]
            for name, data in tasks
        }
        for name, data in tasks:
            if scores_as_squad(data.task):
                self.scoring[name]["metric"] = str(data.task.metric).removeprefix("squad_")
        self.stored_stages: dict[str, dict[str, Any]] = {}
        """What went into each stage that the run folder holds, by the stage's key."""
        self._code: dict[UserClass, dict[str, str]] = {}
        self._rows = {}
        for name, data in tasks:
            for role, split in (("eval", data.eval), ("dev", data.dev)):
                if split is not None:
                    ids_and_groups = [(row.id, row.group) for row in split.examples]
                    self._rows[name, role] = digest(split.digest, ids_and_groups)
        self._texts = {}
        for name, text in inputs.texts.items():
            windows = tokenizer.windows(text)
            self._texts[name] = digest(
                text.digest, len(windows.tokens), windows.window, windows.stride
            )

    def start(self, weights: str | None) -> str:
        """Return the key of a run's initial weights.

        `weights` is the digest of saved weights that are loaded on the base model, or None for the
        base model alone.
        """
        return digest(self.model, weights) if weights else self.model

    def stage(
        self, previous: str, run: Run, tasks: list[str], start: str | None
    ) -> tuple[str, dict[str, Any]]:
        """Return the key of one training stage, and the settings that were hashed into it.

        Args:
            previous: The key of the weights that it starts from.
            run: The run that it belongs to.
            tasks: The tasks that it trains.
            start: The digest of the run's `start_from`, if it has one.
        Returns:
            The stage's key, and the settings that went into it.
        """
        method = run.method
        identity = {"seed": run.seed, "adapter": method.adapter, "tasks": tasks}
        identity |= without_defaults(method.options, METHOD_DEFAULTS)
        identity |= {f"{method.adapter}({key})": value for key, value in method.arguments.items()}
        if method.update:
            identity |= {f"adapter.{k}": v for k, v in self._digests(method.update.code).items()}
        if method.strategies:
            identity["strategy"] = [strategy.name for strategy in method.strategies]
        for strategy in method.strategies:
            identity |= {
                f"{strategy.name}.{k}": v for k, v in self._strategy_identity(strategy).items()
            }
        for name in tasks:
            data = self._inputs.tasks[name]
            settings = without_defaults(method.training_settings(name), METHOD_DEFAULTS)
            settings.pop("eval_batch_size", None)
            settings |= data.task.spec.load().identity(data) | {"training rows": data.train.digest}
            settings |= self._template[name]
            identity |= {f"{name}.{key}": value for key, value in settings.items()}
        head = self._inputs.continued_head
        if head:
            identity["classifier"] = head
        if start:
            identity["start_from"] = start
        return stage_key(previous, identity, self.stored_stages), identity

    def split(self, weights: str, method: Method, task: str, role: Literal["eval", "dev"]) -> str:
        """Return the key of a task's scores on one split.

        Args:
            weights: The key of the weights that are scored.
            method: The method, whose input settings affect the scores.
            task: The task's name.
            role: Which split is scored.
        """
        key = digest(
            self._rows[task, role], weights, _input_settings(method, task), self.scoring[task]
        )
        return self.current(task, key)

    def refit(self, weights: str, method: Method, task: str) -> str:
        """Return the key of a task's scores with a refitted head, as "HEAD_KEY:SCORES_KEY".

        The head's key covers the training rows of all tasks that share the head. The arguments are
        as for `split`.
        """
        head = self._inputs.tasks[task].task.head_name
        rows = [
            (data.train.digest, _input_settings(method, name))
            for name, data in self._inputs.tasks.items()
            if data.task.spec.has_head and data.task.head_name == head and not data.task.watch
        ]
        return f"{digest(weights, head, rows)}:{self.split(weights, method, task, 'eval')}"

    def current(self, task: str, key: str) -> str:
        """Return `key`, or a revised key if the first release scored this task wrongly.

        That release misread or miscompared chat and generated answers. The revised key keeps those
        stored scores from being reused.
        """
        settings = self._inputs.tasks[task].task
        was_wrong = (settings.chat or settings.writes_answers) and not scores_as_squad(settings)
        return revised_key(key) if was_wrong else key

    def text(self, weights: str, name: str) -> str:
        """Return the key of a text's perplexity under the weights with the key `weights`."""
        return digest(weights, self._texts[name])

    def _digests(self, code: UserClass) -> dict[str, str]:
        """Return the hashes of a user's code, which is read only once, as it is for running it."""
        if code not in self._code:
            self._code[code] = code.digests()
        return self._code[code]

    def _strategy_identity(self, strategy: StrategySettings) -> dict[str, Any]:
        """Return a strategy's settings to hash, with a digest of any plug-in code or text."""
        if isinstance(strategy, PlugIn):
            return strategy.options() | self._digests(strategy.code)
        options = without_defaults(strategy.options(), STRATEGY_DEFAULTS.get(strategy.name, {}))
        text = self._inputs.anchor_text(strategy)
        return options if text is None else options | {"text": digest(text)}
