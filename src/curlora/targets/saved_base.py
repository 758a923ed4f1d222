"""Open a saved base model, and the saved fine-tunes of it, as targets."""

from copy import copy
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import Any

from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.checkpoints.as_trained import precision_findings
from curlora.checkpoints.finding import (
    BASE_TITLE,
    Checkpoint,
    find_checkpoint,
)
from curlora.checkpoints.folders import (
    local_folder,
    require_decoder,
    saved_chat_template,
)
from curlora.checkpoints.shared_base import SharedBase
from curlora.checkpoints.snapshots import Snapshot
from curlora.config.load_options import LoadOptions
from curlora.data.model_files import ModelFiles
from curlora.hashing import digest
from curlora.model.loading import load_tokenizer
from curlora.progress import Progress
from curlora.store.manifest import ModelInfo
from curlora.targets.serving import read_serving
from curlora.targets.software import software_key
from curlora.targets.sources import Base, LocalSource
from curlora.targets.target import Prompt

_THOUGHT_TOKENS = 8  # enough to spell a think tag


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
        self._has_no_template = options.chat == "off"
        if self._has_no_template:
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
        tokenizer = self.shared.tokenizer.with_thinking(False)
        if self._has_no_template:
            tokenizer.pretrained = copy(tokenizer.pretrained)
            tokenizer.pretrained.chat_template = None
        return tokenizer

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
