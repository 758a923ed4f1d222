"""What an experiment's runs share: the loaded model, the tokenized data, finished evaluations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from curlora.data.inputs import Inputs
from curlora.data.model_files import ModelFiles
from curlora.data.windows import WindowedText, cut_into_windows
from curlora.engine.formats import FORMATS, Task
from curlora.engine.formats.base import EncodingCache
from curlora.engine.language_model import LanguageModel
from curlora.engine.learner import Learner
from curlora.engine.loading import choose_device, choose_dtype, load_model
from curlora.errors import InputError
from curlora.experiment import Method
from curlora.methods.adapters import ADAPTERS


class Workbench:
    def __init__(self, files: ModelFiles, inputs: Inputs, device: str) -> None:
        self.files, self.inputs = files, inputs
        self.device = choose_device(device)
        self.dtype = choose_dtype(files.settings.dtype, self.device)
        self.evaluations: dict[str, Path] = {}
        """A file that holds each evaluation, by key. The base model's is the same for all runs."""
        self._encodings: EncodingCache = {}

    @cached_property
    def model(self) -> LanguageModel:
        return load_model(self.files, self.device, self.dtype)

    @cached_property
    def windows(self) -> dict[str, WindowedText]:
        return {
            name: cut_into_windows(self.model.encoder, text, self.files.max_length)
            for name, text in self.inputs.texts.items()
        }

    def tasks(self, method: Method) -> dict[str, Task]:
        encoder, cache = self.model.encoder, self._encodings
        return {
            name: FORMATS[data.task.format](data, method.training[name], encoder, cache)
            for name, data in self.inputs.tasks.items()
        }

    @contextmanager
    def learner(self, method: Method, seed: int) -> Iterator[Learner]:
        """The model with a new adapter on it, which is gone again afterwards."""
        kind, model = ADAPTERS[method.adapter].adapter, self.model
        adapter = None
        try:
            adapter = kind(model, method.options, seed)
            yield Learner(model, adapter, seed)
        finally:
            if adapter is None or kind.alters_base_weights(method.options):
                del self.model  # the next run loads it anew
            else:
                adapter.remove()

    def validate(self, methods: Sequence[Method]) -> None:
        """Find what does not fit the model, before any run trains."""
        for method in {repr((m.adapter, m.options)): m for m in methods}.values():
            _ = self.model  # so that its own faults are not put down to the method
            try:
                with self.learner(method, seed=0):
                    pass
            except ValueError as error:
                raise InputError(f"method {method.name}: {error}") from None
        for method in methods:
            for task in self.tasks(method).values():
                task.validate()
