"""The model that a GGUF file or a server should equal: an adapter on its base, or a whole model."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from curlora.chat.chat_template import TODAY
from curlora.chat.open_prompts import NO_LEAD
from curlora.checkpoints.as_trained import as_trained
from curlora.checkpoints.folders import base_files, is_adapter, is_stage
from curlora.checkpoints.stages import find_base_model
from curlora.checkpoints.trainer_folders import last_model
from curlora.config.load_options import LoadOptions
from curlora.data.saved_weights import ADAPTER_CONFIG
from curlora.errors import InputError
from curlora.model.loading import load_config
from curlora.targets.saved_base import SavedBase
from curlora.targets.settings import generation_settings
from curlora.targets.sources import LocalSource

_TITLE = "the reference"


class ReferenceModel(SavedBase):
    """A base for a comparison that may itself be a fine-tune. It is asked as a server would be.

    Args:
        name: The value of `--base`. A trainer's folder stands for its last model.
        options: How to load it.
        say: Called with each notice about the files.
    """

    def __init__(self, name: str, options: LoadOptions, say: Callable[[str], None]) -> None:
        name = last_model(name, say)
        self.is_adapter = is_adapter(name) or is_stage(Path(name).expanduser())
        try:
            files = find_base_model(name) if self.is_adapter else base_files(name)
        except InputError as error:
            if not self.is_adapter:
                raise
            raise InputError(
                f"--base {name}: the model under this adapter was not found. Put its name or path "
                f"in `base_model_name_or_path` of {ADAPTER_CONFIG}, or give the merged model. "
                f"({error})"
            ) from None
        if options.chat != "auto":
            raise InputError("--chat has no effect on a GGUF file or a server. Remove it.")
        # The reference is what was converted, which is the model as it is saved.
        files = as_trained(files, [], options, say)
        super().__init__(files, options, template_from=name if self.is_adapter else None)
        self.name = name
        self.is_chat = bool(self._pretrained.chat_template)

    @property
    def folder(self) -> Path | None:
        """The adapter's or the whole model's local folder, or None if it comes from the Hub."""
        path = Path(self.name).expanduser()
        return path if path.exists() else None

    @cached_property
    def config(self) -> Any:
        """The Transformers configuration of the reference's language model."""
        return load_config(self.shared.files).get_text_config()

    def template_arguments(self) -> dict[str, Any]:
        """Return the arguments that make the chat template render what a server's would."""
        arguments: dict[str, Any] = {NO_LEAD: True}
        if "strftime_now" in str(self._pretrained.chat_template):
            arguments[TODAY] = date.today().isoformat()
        return super().template_arguments() | arguments

    def source(self) -> LocalSource:
        """Return the source of the reference, with its adapter if it has one."""
        return self._source

    def untuned(self) -> LocalSource:
        """Return the source of the reference without its adapter."""
        return super().source()

    def generation_settings(self) -> dict[str, Any]:
        """Return the settings that a plain `generate` would sample the reference with."""
        return generation_settings(self.shared.files)

    @cached_property
    def _source(self) -> LocalSource:
        if self.is_adapter:
            return self.saved_source(self.name, _TITLE)
        return replace(super().source(), name=_TITLE)
