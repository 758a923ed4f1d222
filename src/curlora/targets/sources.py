"""Open a base model and its fine-tunes as targets, whether they are saved or in memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from os import PathLike, fspath
from pathlib import Path, PurePath
from typing import Any

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.checkpoints.as_trained import precision_findings
from curlora.checkpoints.finding import (
    BASE_TITLE,
    Checkpoint,
    distinct_titles,
    find_checkpoint,
    find_whole_model,
)
from curlora.checkpoints.folders import (
    is_adapter,
    is_stage,
    local_folder,
    require_decoder,
    saved_chat_template,
)
from curlora.checkpoints.shared_base import SharedBase
from curlora.checkpoints.snapshots import Snapshot
from curlora.config import ModelSettings
from curlora.config.load_options import LoadOptions
from curlora.data.model_files import ModelFiles
from curlora.errors import InputError
from curlora.findings.wording import make_finding
from curlora.hashing import digest
from curlora.model.hardware import environment
from curlora.model.learner import Learner
from curlora.model.loading import load_model, load_tokenizer
from curlora.progress import Progress
from curlora.store.types import Finding, ModelInfo
from curlora.targets.in_memory import LoadedModel
from curlora.targets.local import LocalTarget
from curlora.targets.serving import Serving, read_serving
from curlora.targets.software import software_key
from curlora.targets.target import Prompt, Source

_THOUGHT_TOKENS = 8  # enough to spell a think tag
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


class SavedBase(Base):
    """A base model in a folder or on the Hub.

    Args:
        files: The model's files, with the settings to load it by.
        options: Give the device, and say what is put in the chat template.
        template_from: A fine-tune whose chat template is used if the base model has none.
    """

    def __init__(
        self, files: ModelFiles, options: LoadOptions, template_from: str | None = None
    ) -> None:
        self._pretrained = load_tokenizer(require_decoder(files))
        self.name = files.settings.name
        self.is_chat = bool(self._pretrained.chat_template)
        self.borrowed_template = None
        """The fine-tune's chat template, if that is used."""
        if template_from and not self.is_chat:
            self.borrowed_template = saved_chat_template(template_from, files)
            self._pretrained.chat_template = self.borrowed_template
        if options.chat != "auto":  # some pretrained models have a template that they never saw
            self.is_chat = False
        arguments = files.settings.chat_template_kwargs | self.template_arguments()
        if options.chat == "off":
            self._pretrained.chat_template = None
        files = files.with_settings(chat_template_kwargs=arguments)
        self.shared = SharedBase(files, options.device, self.borrowed_template)

    def template_arguments(self) -> dict[str, Any]:
        """Return the chat template's arguments, which turn thinking off if it has a switch."""
        can_think = "enable_thinking" in str(self._pretrained.chat_template)
        return {"enable_thinking": False} if can_think else {}

    @cached_property
    def text_tokenizer(self) -> ModelTokenizer:
        """A tokenizer for checking prompts and rows, made without loading the model's weights."""
        return ModelTokenizer.of(self._pretrained, self.shared.files)

    @property
    def folder(self) -> Path | None:
        """The base model's local folder, or None if it comes from the Hub."""
        return self.shared.files.folder

    def load(self, progress: Progress) -> None:
        """Load the base model, tell the user where it runs, and see whether it thinks unasked."""
        self.shared.load_and_announce(progress)
        if self.is_chat and self._opens_a_thought():
            self.shared.tokenizer.thinks_unasked = self.text_tokenizer.thinks_unasked = True
            del self.tokenizer, self._fingerprint

    def _opens_a_thought(self) -> bool:
        """Return whether the model thinks first, though its template does not show that it may."""
        with SavedBase.source(self).open() as target:
            if target.dialogue(thinking=True).may_think:
                return False
            [reply] = target.generate([Prompt("What is 2 + 2?")], max_tokens=_THOUGHT_TOKENS)
        return self.tokenizer.raw.decode(reply.tokens, False).lstrip().startswith("<think>")

    @cached_property
    def tokenizer(self) -> ModelTokenizer:
        """The base model's tokenizer, with thinking turned off in its chat template."""
        return self.shared.tokenizer.with_thinking(False)

    def source(self) -> LocalSource:
        """Return the source of the base model itself, whose results may be cached."""
        checkpoint = Checkpoint.of_base()
        load = partial(checkpoint.loaded, self.shared)
        guard = partial(checkpoint.measuring, self.shared)
        return LocalSource(BASE_TITLE, self, load, self._fingerprint, guard)

    def saved_source(self, name: str, title: str, shown: str | None = None) -> LocalSource:
        """Return the source of a saved adapter or full model, with findings about its files.

        `Base.saved_source` explains the arguments.
        """
        checkpoint = find_checkpoint(self.shared, name, title, shown)
        if isinstance(checkpoint.weights, ModelFiles):
            files = checkpoint.weights
            weights = files.revision()
        else:
            files = ModelFiles(self.shared.files.settings, {}, folder=local_folder(name))
            weights = checkpoint.digest
        is_on_base = isinstance(checkpoint.weights, Snapshot)
        serving, findings = read_serving(
            files, self.shared.files, self.tokenizer, title, is_on_base
        )
        if not is_on_base:
            findings += precision_findings(files, self.shared.files, self.shared.dtype, title)
        notices = list(checkpoint.notices)
        if not (is_on_base or files.find("tokenizer_config.json") or files.find("tokenizer.json")):
            notices.append(f"{title}: has no tokenizer, so the base's is used. Ship that with it.")
        for finding in checkpoint.findings:
            # Such as `other-base`: the adapter is not measured on the model that it is for.
            findings.append(finding.model_copy(update={"method": title, "status": "inconclusive"}))
        return LocalSource(
            title,
            self,
            load=partial(checkpoint.loaded, self.shared),
            fingerprint=digest(self._fingerprint, weights, serving.identity()),
            guard=partial(checkpoint.measuring, self.shared),
            findings=findings,
            notices=notices,
            is_adapter=is_on_base,
            location=PurePath(shown or name).as_posix(),
            serving=serving,
        )

    def model_info(self, run_folder: Path) -> ModelInfo:
        """Return the base model's entry for the manifest of `run_folder`."""
        return self.shared.model_info(run_folder)

    def environment(self) -> dict[str, str]:
        """Return a description of the libraries and the machine that the models run on."""
        return self.shared.environment()

    @cached_property
    def _fingerprint(self) -> str:
        """A hash of the base model, its prompt settings, the machine and the software versions."""
        tokenizer = self.tokenizer
        machine = self.environment()
        del machine["threads"]
        prompt_settings = [
            sorted(tokenizer.end_tokens),
            tokenizer.pretrained.chat_template,
            tokenizer.template_arguments,
            self.is_chat,
            tokenizer.thinks_unasked,
        ]
        return digest(self.shared.identity.key, prompt_settings, machine, software_key())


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
