"""Everything needed to encode text for a model, without loading the model or torch."""

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from curlora.data.model_files import ModelFiles, position_limit
from curlora.data.texts import TextData, WindowedText, cut_into_windows, with_masks
from curlora.data.tokenization import plain_text_tokenizer


class ModelTokenizer:
    """A model's tokenizer, with its limits and its chat template's arguments.

    Args:
        pretrained: The Transformers tokenizer, or a `SavedTokenizer`.
        max_length: The most tokens that the model reads at once, if there is a limit.
        end_tokens: The tokens at which the model's own generation settings stop.
        template_arguments: Variables for the chat template, such as `enable_thinking`.
        is_encoder: Whether the model predicts masked tokens, and not the next ones.
    """

    def __init__(
        self,
        pretrained: Any,
        max_length: int | None = None,
        end_tokens: Collection[int] = (),
        template_arguments: Mapping[str, Any] | None = None,
        is_encoder: bool = False,
    ) -> None:
        self.is_encoder = is_encoder
        self.pretrained = pretrained
        self.max_length = max_length
        self.end_tokens = end_tokens
        self.template_arguments = dict(template_arguments or {})
        self.raw = plain_text_tokenizer(pretrained.backend_tokenizer)
        """The backend tokenizer, set to encode the text of a special token as ordinary text."""
        self.thinks_unasked = False
        """Whether the model opens a thought, although its template has no place for one."""
        self._counts: dict[str, int] = {}
        self._windows: dict[tuple[str, str], WindowedText] = {}

    @classmethod
    def from_files(cls, files: ModelFiles) -> "ModelTokenizer | None":
        """Load a model's tokenizer from its files, without importing Transformers.

        Args:
            files: The model's files.
        Returns:
            The tokenizer, or None if the model has no tokenizer.json.
        """
        backend = files.tokenizer()
        if not backend:
            return None
        return cls.of(SavedTokenizer(backend, files), files)

    @classmethod
    def of(cls, pretrained: Any, files: ModelFiles | None, network: Any = None) -> "ModelTokenizer":
        """Wrap a tokenizer with its model's context length, end tokens and template arguments.

        Args:
            pretrained: The Transformers tokenizer, or a `SavedTokenizer`.
            files: The model's files. None for a user's model in memory, whose thinking is off.
            network: The loaded model, if there is one. It knows the tokens that end a reply.
        """
        ends = getattr(getattr(network, "generation_config", None), "eos_token_id", None)
        end_tokens = [ends] if isinstance(ends, int) else (ends or ())
        if files is None:
            limit = position_limit(network.config.to_dict())
            return cls(pretrained, limit, end_tokens, {"enable_thinking": False})
        arguments = files.settings.chat_template_kwargs
        return cls(pretrained, files.max_length, end_tokens, arguments, bool(files.encoder))

    @cached_property
    def with_specials(self) -> Tokenizer:
        """The backend tokenizer, set to encode the text of a special token as that token."""
        backend = plain_text_tokenizer(self.raw)
        backend.encode_special_tokens = False
        return backend

    def with_thinking(self, is_on: bool = True) -> "ModelTokenizer":
        """Return a copy of the tokenizer whose chat template has `enable_thinking` = `is_on`."""
        changed = copy(self)
        changed.template_arguments = self.template_arguments | {"enable_thinking": is_on}
        return changed

    def count(self, text: str) -> int:
        """Return the number of tokens in a text. It is cached, as a chat's rows share its turns."""
        if text not in self._counts:
            self._counts[text] = len(self.raw.encode(text, add_special_tokens=False))
        return self._counts[text]

    def windows(self, text: TextData) -> WindowedText:
        """Return a text tokenized and cut into windows, with masks for an encoder. It is cached."""
        key = (text.digest, repr(text.settings))
        if key not in self._windows:
            cut = cut_into_windows(self.raw, text, self.max_length)
            self._windows[key] = with_masks(self.raw, cut) if self.is_encoder else cut
        return self._windows[key]


@dataclass(frozen=True)
class SavedTokenizer:
    """A light substitute for a Transformers tokenizer, read directly from the model's files.

    It is used where importing Transformers, and so torch, would take too long.
    """

    backend_tokenizer: Tokenizer
    files: ModelFiles

    @cached_property
    def _config(self) -> dict[str, Any]:
        """The contents of the model's tokenizer_config.json."""
        return self.files.read_json("tokenizer_config.json")

    @cached_property
    def special_tokens_map(self) -> dict[str, str]:
        """The text of each special token in tokenizer_config.json, by key such as `eos_token`."""
        tokens = {}
        for key, value in self._config.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                tokens[key] = text
        return tokens

    @property
    def eos_token_id(self) -> int | None:
        """The end-of-sequence token's id from the tokenizer, else from config.json, else None."""
        named = self.backend_tokenizer.token_to_id(self.special_tokens_map.get("eos_token", ""))
        token = self.files.config.get("eos_token_id") if named is None else named
        return token if isinstance(token, int) else None

    @cached_property
    def chat_template(self) -> str | dict[str, str] | None:
        """The chat template's Jinja source, several sources by name, or None if there is none."""
        path = self.files.find("chat_template.jinja")
        if path:
            return path.read_text(encoding="utf-8", errors="replace")
        template = self._config.get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}
        return template
