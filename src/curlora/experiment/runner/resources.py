"""What an experiment's runs share: the loaded model, the tokenized data, finished evaluations."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from curlora.checkpoints.shared_base import SharedBase
from curlora.checkpoints.starting import StartingPoint, read_starting_point, refuse_other_settings
from curlora.config import Method
from curlora.config.specs import EXTERNAL
from curlora.config.user_code.classes import LoadedCode
from curlora.config.user_code.tracebacks import showing_users_errors
from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.experiment.methods.adapters.layer_update import LayerUpdate
from curlora.experiment.methods.strategies import build_strategy
from curlora.experiment.methods.strategies.base import Combined
from curlora.experiment.runner.keys import Keys
from curlora.model.backbone import Backbone
from curlora.model.encoder import Encoder
from curlora.model.head import Head
from curlora.model.learner import Learner
from curlora.model.tensors import copied
from curlora.progress import Progress
from curlora.store.writer import SharedResults
from curlora.tasks.base import EncodingCache, Task
from curlora.tasks.evaluator import Evaluator


class RunResources(SharedBase):
    """The base model of an experiment, with the tasks and texts that its runs share.

    Args:
        files: The base model.
        inputs: The experiment's tasks and texts.
        device: The value of `--device`.
    """

    def __init__(self, files: ModelFiles, inputs: Inputs, device: str) -> None:
        super().__init__(files, device)
        self.inputs = inputs
        self.evaluations = SharedResults()
        """The base model's evaluations are the same for all runs."""
        self._encodings: EncodingCache = {}
        self._code = LoadedCode()
        self._starts: dict[Path, StartingPoint] = {}

    @cached_property
    def keys(self) -> Keys:
        """The `Keys` that hash stages and evaluations for this model and data."""
        return Keys(self.identity, self.inputs, self.tokenizer)

    def tasks(self, method: Method) -> dict[str, Task]:
        """Return the experiment's tasks by name, built with this method's training settings."""
        tokenizer, cache = self.tokenizer, self._encodings
        return {
            name: data.task.spec.load()(data, method.training[name], tokenizer, cache)
            for name, data in self.inputs.tasks.items()
        }

    def evaluator(self, method: Method, progress: Progress) -> Evaluator:
        """Return an evaluator of all tasks and texts under `method`, reporting to `progress`."""
        tasks, texts = self.tasks(method).values(), self.inputs.texts.values()
        return Evaluator(tasks, texts, self.tokenizer, progress)

    def strategy(self, method: Method) -> Combined:
        """Return a new instance of a method's combined strategies, with empty state."""
        return build_strategy(method, self.inputs, self._code)

    def starting_point(self, method: Method) -> StartingPoint | None:
        """Return the weights in a method's `start_from`, read only once, or None if it has none."""
        folder = method.start_from
        if not folder:
            return None
        if folder not in self._starts:
            self._starts[folder] = read_starting_point(folder, self.files)
        return self._starts[folder]

    def learner(
        self, method: Method, seed: int, first: Sequence[Task] = ()
    ) -> AbstractContextManager[Learner]:
        """Return a context that yields the base model with the method's adapter attached.

        The adapter is loaded from the method's `start_from`, or else initialised from `seed`. An
        adapter that `starts_from_rows` reads those of `first`, the tasks of the run's first stage.
        """
        start = self.starting_point(method)
        if start:
            return self.restored(start.snapshot, seed)
        adapter_class = method.spec.load()
        options = dict(method.options)
        if method.layers:
            options["layers"] = method.layers
        if method.update:
            user_class = self._code.subclass(method.update.code, LayerUpdate)
            options |= {"class": user_class, "update": method.update}
        if method.spec.starts_from_rows:
            options["rows"] = [row.tokens for task in first for row in task.rows]
        return self.adapted(
            lambda model: adapter_class(model, options, seed),
            changes_model=method.spec.changes_model,
        )

    def _initial_heads(self, model: Backbone) -> dict[str, Head]:
        """Return a copy of the model's classification head by name, if a task continues it."""
        name = self.inputs.continued_head
        if not name:
            return {}
        assert isinstance(model, Encoder)
        weights = copied(model.output.state_dict())
        head = Head(self.inputs.known_classes, weights["weight"], weights["bias"])
        return {name: head.to(model.device, torch.float32)}

    def validate(self, methods: Sequence[Method]) -> list[str]:
        """Check every task and method against the model before training, and return notices."""
        tasks = (task for method in methods for task in self.tasks(method).values())
        notices = [notice for task in tasks for notice in task.validate(self.model)]
        return [*dict.fromkeys(notices), *self.validate_methods(methods)]

    def validate_methods(self, methods: Sequence[Method]) -> list[str]:
        """Check that each method's adapter and strategies fit the model, and return notices."""
        notices = []
        distinct = {
            repr((m.adapter, m.options, m.strategies, m.start_from, m.update)): m for m in methods
        }
        for method in (m for m in distinct.values() if m.spec is not EXTERNAL):
            self.model  # noqa: B018 - loaded here, so that its errors are not the method's
            try:
                with showing_users_errors():
                    notices += self._dry_run(method)
            except ValueError as error:
                raise InputError(f"method {method.name}: {error}") from None
        return notices

    def _dry_run(self, method: Method) -> list[str]:
        """Attach a method's adapter and start its strategies as a dry run, and return notices."""
        start = self.starting_point(method)
        if start:
            refuse_other_settings(method, start)
        with warnings.catch_warnings(action="ignore"), self.learner(method, seed=0) as learner:
            self.strategy(method).begin(learner)
            notices = list(start.notices if start else _unadapted_blocks(method, learner))
            notices += [f"{method.name}: {each}" for each in learner.adapter.try_out()]
        return notices


def _unadapted_blocks(method: Method, learner: Learner) -> Iterator[str]:
    """Yield a notice if the default `target_modules` leave some of the model's blocks unadapted.

    That happens to blocks that have no attention.
    """
    config: Any = learner.model.network.config.get_text_config()
    block_numbers = (re.search(r"\d+", name) for name in learner.adapter.parameters())
    blocks = {match[0] for match in block_numbers if match}
    total = getattr(config, "num_hidden_layers", 0)
    if method.options.get("target_modules", ...) is None and len(blocks) < total:
        yield (
            f"{method.name}: adapts {len(blocks)} of the model's {total} blocks, since the others "
            "have no query, key or value projection. Set `target_modules` to reach them."
        )
