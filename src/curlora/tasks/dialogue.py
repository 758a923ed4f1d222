"""Join a prompt and its answer into tokens: as plain text, or through the chat template."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from curlora.data.examples import Example
from curlora.data.texts import start_tokens
from curlora.errors import InputError
from curlora.tasks.base import ModelTokenizer

_TODAY = datetime(2024, 7, 26)  # some templates insert the date, and results must not depend on it
_ASKS_DATE = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_MARK = "\U0010fffd"  # a private-use character, which keeps a spelling from being a special token


class PlainText:
    """A prompt that the answer simply continues."""

    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        self._start = start_tokens(tokenizer.raw)

    @property
    def end_token(self) -> int | None:
        token = self._tokenizer.pretrained.eos_token_id
        return None if token is None else int(token)

    def prompt(self, texts: Sequence[str], example: Example) -> str:
        return texts[0].rstrip(" ")  # a space belongs to the token after it

    def with_answer(self, prompt: str, answer: str) -> str:
        needs_space = not (prompt[-1:].isspace() or answer[:1].isspace())
        return prompt + " " * needs_space + answer

    def tokens(self, text: str) -> list[int]:
        return self._start + self._literal(text)

    def _literal(self, text: str) -> list[int]:
        return list(self._tokenizer.raw.encode(text, add_special_tokens=False).ids)


class Chat(PlainText):
    """A prompt in the model's chat template, which decides every special token, BOS included."""

    def __init__(self, tokenizer: ModelTokenizer, task: str) -> None:
        super().__init__(tokenizer)
        if not tokenizer.pretrained.chat_template:
            raise InputError(
                f"{task}: the model has no chat template. Use a chat model, or a plain `prompt`."
            )
        self._template = _ASKS_DATE.sub(
            lambda call: repr(_TODAY.strftime(call[2])), tokenizer.pretrained.get_chat_template()
        )
        added = tokenizer.raw.get_added_tokens_decoder()
        self._specials = {token.content: id for id, token in added.items() if token.special}
        spellings = sorted(self._specials, key=len, reverse=True) or [_MARK * 2]
        self._special = re.compile(f"({'|'.join(map(re.escape, spellings))})")

    @cached_property
    def _around_answer(self) -> tuple[str, str]:
        """The text that the template puts between the prompt and an answer, and after it."""
        question = [{"role": "user", "content": "?"}]
        prompt = self._render(question, open_turn=True)
        whole = self._render([*question, {"role": "assistant", "content": _MARK}], open_turn=False)
        before, _, after = whole.partition(_MARK)
        lead = before.removeprefix(prompt)
        return lead if lead.isspace() else "", after

    @property
    def end_token(self) -> int | None:
        found = self._special.search(self._around_answer[1])
        return self._specials[found[0]] if found else super().end_token

    def prompt(self, texts: Sequence[str], example: Example) -> str:
        turns = zip(example.roles or ["user"], texts, strict=True)
        messages = [{"role": role, "content": self._escape_specials(text)} for role, text in turns]
        try:
            return self._render(messages, open_turn=True)
        except TemplateError as error:
            raise InputError(f"{example.where}: the chat template refuses it: {error}") from None

    def with_answer(self, prompt: str, answer: str) -> str:
        return prompt + self._around_answer[0] + self._escape_specials(answer)

    def tokens(self, text: str) -> list[int]:
        if _MARK not in text:
            return list(self._tokenizer.pretrained.encode(text, add_special_tokens=False))
        tokens = []
        for piece in self._special.split(text):
            special = self._specials.get(piece)
            tokens += self._literal(piece.replace(_MARK, "")) if special is None else [special]
        return tokens

    def _escape_specials(self, text: str) -> str:
        """Mark special tokens' spellings in a user's text, so that `tokens` keeps them as text."""
        return self._special.sub(lambda found: found[0][0] + _MARK + found[0][1:], text)

    def _render(self, messages: Any, *, open_turn: bool) -> str:
        text = self._tokenizer.pretrained.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=open_turn,
            chat_template=self._template,
            date_string=_TODAY.strftime("%d %b %Y"),
        )
        return str(text)
