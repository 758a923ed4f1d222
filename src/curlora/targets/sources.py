"""What a base model offers a comparison, and the base model that the user has in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path, PurePath
from typing import Any

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.checkpoints.finding import (
    BASE_TITLE,
    distinct_titles,
    find_whole_model,
)
from curlora.checkpoints.folders import (
    is_adapter,
    is_stage,
    local_folder,
)
from curlora.config import ModelSettings
from curlora.errors import InputError
from curlora.findings.wording import make_finding
from curlora.model.hardware import environment
from curlora.model.learner import Learner
from curlora.model.loading import load_model
from curlora.progress import Progress
from curlora.store.finding_records import Finding
from curlora.store.manifest import ModelInfo
from curlora.targets.in_memory import LoadedModel
from curlora.targets.local import LocalTarget
from curlora.targets.serving import Serving
from curlora.targets.target import Source

_Context = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class LocalSource:
    """A `Source` whose model runs in this process. It is loaded when it is first asked.

    Args:
        name: What reports call the model.
        base: The base model, whose tokenizer and template it is asked with by default.
        load: Returns a context that holds the model in memory, as a `Learner`.
        fingerprint: A hash of all that decides its replies, or None if they must not be cached.
        guard: Returns a context that surrounds each use of the model.
        findings: What looks wrong with its files.
        notices: What to tell the user about how it is read.
        is_adapter: Whether it is an adapter on the base model.
        location: Where it is, as the user gave that. None for a model in memory.
        serving: How its own files say to run it, where they differ from the base's.
    """

    name: str
    base: "Base"
    load: _Context
    fingerprint: str | None = None
    guard: _Context = nullcontext
    findings: Sequence[Finding] = ()
    notices: Sequence[str] = ()
    is_adapter: bool = False
    location: str | None = None
    serving: Serving = field(default_factory=Serving)

    @contextmanager
    def open(self) -> Iterator[LocalTarget]:
        """Yield the model as a target. Its weights load on first use, so never if all is cached."""
        with ExitStack() as stack:
            loaded: list[Learner] = []

            @contextmanager
            def learner() -> Iterator[Learner]:
                with self.guard():
                    if not loaded:
                        loaded.append(stack.enter_context(self.load()))
                    yield loaded[0]

            stack.callback(loaded.clear)  # or the target would keep the model in memory
            tokenizer = self.serving.tokenizer or self.base.tokenizer
            is_chat = self.base.is_chat
            yield LocalTarget(
                self.name, self.fingerprint, tokenizer, is_chat, learner, self.serving
            )


class Base(ABC):
    """The base model of a comparison, which makes the sources for itself and its fine-tunes."""

    name: str
    """The model's name, as the user or an adapter gave it."""
    is_chat: bool
    """Whether the base model has a chat template of its own."""

    @property
    @abstractmethod
    def tokenizer(self) -> ModelTokenizer:
        """The tokenizer that the base model is asked with. Its template has thinking turned off."""

    @property
    def text_tokenizer(self) -> ModelTokenizer:
        """A tokenizer for checking prompts and rows before the model's weights are loaded."""
        return self.tokenizer

    @property
    def folder(self) -> Path | None:
        """The base model's folder, if it was read from a local one."""
        return None

    def load(self, progress: Progress) -> None:  # noqa: B027 - a model in memory needs nothing
        """Load the base model's weights, and tell the user where it will run."""

    @abstractmethod
    def source(self) -> LocalSource:
        """Return the source of the base model itself."""

    @abstractmethod
    def saved_source(self, name: str, title: str, shown: str | None = None) -> LocalSource:
        """Return the source of a saved fine-tune.

        Args:
            name: Its folder or Hub id.
            title: What reports call it.
            shown: The path that messages give for it, if it is about to be moved there.
        """

    @abstractmethod
    def model_info(self, run_folder: Path) -> ModelInfo:
        """Describe the base model for the manifest of a run folder."""

    @abstractmethod
    def environment(self) -> dict[str, str]:
        """Describe the libraries and the machine that the models run on."""

    def loaded_source(self, network: Any, title: str) -> LocalSource:
        """Return the source of a fine-tune in memory.

        Its results are never cached, since hooks and patched layers change what it computes.
        """
        model = LoadedModel(network, self.tokenizer.pretrained)
        return LocalSource(title, self, model.borrowed, is_adapter=hasattr(network, "peft_config"))


class LoadedBase(Base):
    """A base model that the user has in memory. Nothing that is compared with it is cached.

    Args:
        model: The model, or the fine-tune with its adapter turned off.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self.name = model.name
        self.is_chat = bool(model.tokenizer.chat_template)

    @cached_property
    def tokenizer(self) -> ModelTokenizer:
        """The base model's tokenizer, with thinking turned off in its chat template."""
        return self._model.model_tokenizer()

    def source(self) -> LocalSource:
        """Return the source of the base model itself, which borrows the user's model."""
        return LocalSource(BASE_TITLE, self, self._model.borrowed)

    def saved_source(self, name: str, title: str, shown: str | None = None) -> LocalSource:
        """Return the source of a saved full model, loaded with the base's device and dtype.

        An adapter or a run's stage raises `InputError`, since loading it would change the user's
        model. `Base.saved_source` explains the arguments.
        """
        folder = local_folder(name)
        network = self._model.network
        if is_adapter(name) or is_stage(folder):
            raise InputError(f"{name}: would change the base in memory. Give `base` by name.")
        files = find_whole_model(name, ModelSettings(name=self.name), self.tokenizer)

        def load() -> AbstractContextManager[Learner]:
            dtype = str(network.dtype).removeprefix("torch.")
            model = load_model(files, network.device, dtype, self._model.tokenizer)
            return nullcontext(Learner.of(model))

        # The base's files are not at hand, so nothing says where the folder's settings differ.
        evidence = f"{title}: its own template and generation settings were not used."
        finding = make_finding("settings-not-read", evidence, title).with_status("inconclusive")
        location = PurePath(shown or name).as_posix()
        return LocalSource(title, self, load, findings=[finding], location=location)

    def model_info(self, run_folder: Path) -> ModelInfo:
        """Return the base model's entry for a manifest. `run_folder` is not needed."""
        return self._model.model_info()

    def environment(self) -> dict[str, str]:
        """Return a description of the libraries, and of the device that the model is on."""
        return environment(self._model.network.device)


def resolve(given: Sequence[Any], base: Base, say: Callable[[str], None]) -> list[Source]:
    """Return a source for each fine-tune, with a title that tells it from the others.

    Args:
        given: Folders, Hub ids or models in memory.
        base: The model that they were tuned from.
        say: Called with each notice and finding about a saved fine-tune's files.
    """
    names = [fspath(each) for each in given if isinstance(each, str | PathLike)]
    titles = dict(zip(names, distinct_titles(names), strict=True)) if names else {}
    sources: list[Source] = []
    for number, each in enumerate(given, start=1):
        if isinstance(each, str | PathLike):
            source = base.saved_source(fspath(each), titles[fspath(each)])
        else:
            source = base.loaded_source(each, f"tuned-{number}" if len(given) > 1 else "tuned")
        for message in (*source.notices, *(finding.message for finding in source.findings)):
            say(message)
        sources.append(source)
    return sources
