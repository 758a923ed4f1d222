"""What an experiment's runs share: the loaded model, the tokenized data, finished evaluations."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from curlora.config import Method
from curlora.config.specs import ADAPTERS
from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles
from curlora.data.windows import WindowedText, cut_into_windows
from curlora.errors import InputError
from curlora.hashing import digest
from curlora.methods.strategies import build_strategy
from curlora.methods.strategies.base import Combined
from curlora.model.language_model import LanguageModel
from curlora.model.learner import Learner
from curlora.model.loading import choose_device, choose_dtype, load_model
from curlora.runner.snapshots import StartingPoint, read_starting_point, refuse_other_settings
from curlora.tasks.base import EncodingCache, Task


class RunResources:
    def __init__(self, files: ModelFiles, inputs: Inputs, device: str) -> None:
        self.files, self.inputs = files, inputs
        self.device = choose_device(device)
        self.dtype = choose_dtype(files.settings.dtype, self.device)
        self.evaluations: dict[str, Path] = {}
        """A file that holds each evaluation, by key. The base model's is the same for all runs."""
        self._encodings: EncodingCache = {}
        self._starts: dict[Path, StartingPoint] = {}

    @cached_property
    def model(self) -> LanguageModel:
        return load_model(self.files, self.device, self.dtype)

    @cached_property
    def revision(self) -> str:
        return self.files.revision()

    @property
    def model_key(self) -> str:
        return digest(self.revision, self.dtype, self.files.settings.quantize)

    @cached_property
    def windows(self) -> dict[str, WindowedText]:
        return {
            name: cut_into_windows(self.model.raw_tokenizer, text, self.files.max_length)
            for name, text in self.inputs.texts.items()
        }

    def tasks(self, method: Method) -> dict[str, Task]:
        model, cache = self.model, self._encodings
        return {
            name: data.task.spec.load()(data, method.training[name], model, cache)
            for name, data in self.inputs.tasks.items()
        }

    def strategy(self, method: Method) -> Combined:
        return build_strategy(method, self.inputs)

    def starting_point(self, method: Method) -> StartingPoint | None:
        if (folder := method.start_from) and folder not in self._starts:
            self._starts[folder] = read_starting_point(folder, self.revision)
        return self._starts[folder] if folder else None

    @contextmanager
    def learner(self, method: Method, seed: int) -> Iterator[Learner]:
        """The model with the method's adapter on it, as a run begins."""
        start = self.starting_point(method)
        adapter = start.snapshot.adapter() if start else (method.adapter, method.options)
        with self.adapted(*adapter, seed) as learner:
            if start:
                start.snapshot.restore(learner, Combined({}))
            yield learner

    @contextmanager
    def adapted(self, name: str, options: dict[str, Any], seed: int) -> Iterator[Learner]:
        """The model with a new adapter on it, which is gone again afterwards."""
        kind, model, adapter = ADAPTERS[name].load(), self.model, None
        try:
            adapter = kind(model, options, seed)
            yield Learner(model, adapter, seed)
        finally:
            if adapter is None or kind.alters_base_weights:
                del self.model  # the next run loads it anew
            else:
                adapter.remove()

    def validate(self, methods: Sequence[Method]) -> list[str]:
        """Find what does not fit the model before any run trains; return what is worth a word."""
        for method in methods:
            for task in self.tasks(method).values():
                task.validate()
        notices = []
        distinct = {repr((m.adapter, m.options, m.strategies, m.start_from)): m for m in methods}
        for method in distinct.values():
            _ = self.model  # so that its own faults are not put down to the method
            try:
                notices += self._try_out(method)
            except ValueError as error:
                raise InputError(f"method {method.name}: {error}") from None
        return notices

    def _try_out(self, method: Method) -> list[str]:
        if start := self.starting_point(method):
            refuse_other_settings(method, start)
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            self.learner(method, seed=0) as learner,
        ):
            self.strategy(method).begin(learner)
        about_base = [str(w.message) for w in caught if "base model" in str(w.message)]
        return [*about_base, *filter(None, [start.notice])] if start else []
