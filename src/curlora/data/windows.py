"""Tokenize a long text and cut it into the sliding windows that perplexity is measured in."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from tokenizers import Tokenizer

from curlora.data.texts import TextData
from curlora.errors import InputError

DEFAULT_WINDOW = 1024
_CHUNK_CHARACTERS = 1 << 15
_CONTEXT_CHARACTERS = 256
_WORD_END = re.compile(r"(?<=\w) (?=\w)|(?<=\S)\n")


@dataclass(frozen=True, slots=True)
class Window:
    """One model input. Its last `scored` tokens are scored, and the earlier ones are context."""

    tokens: list[int]
    scored: int


@dataclass(frozen=True)
class WindowedText:
    """A tokenized text. Iterating over it yields its windows."""

    tokens: np.ndarray
    prefix: list[int]  # the special tokens, such as BOS, that every window starts with
    window: int
    stride: int
    partial: bool  # whether `max_tokens` left some of the text out

    def __iter__(self) -> Iterator[Window]:
        for start, first_scored, end in self.spans():
            yield Window(self.prefix + self.tokens[start:end].tolist(), end - first_scored)

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """Yield each window's start, first scored token and end. No token is scored twice."""
        room = self.window - len(self.prefix)
        scored_until = 0
        for start in range(0, len(self.tokens), min(self.stride, room)):
            end = min(start + room, len(self.tokens))
            first_scored = max(scored_until, start + (not self.prefix))
            if end > first_scored:
                yield start, first_scored, end
            if end == len(self.tokens):
                return
            scored_until = end

    @property
    def scored_tokens(self) -> int:
        return sum(end - first_scored for _, first_scored, end in self.spans())


def cut_into_windows(tokenizer: Tokenizer, text: TextData, model_limit: int | None) -> WindowedText:
    """Tokenize a text, up to its `max_tokens`, and return its windows.

    Args:
        tokenizer: A tokenizer from `plain_text_tokenizer`.
        text: The text, with its window and stride settings.
        model_limit: The model's context length in tokens, or None if unknown.
    """
    settings = text.settings
    window = window_size(text, model_limit)
    wanted = settings.max_tokens
    stream = token_stream(tokenizer, text.text)
    tokens = np.fromiter(islice(stream, wanted and wanted + 1), dtype=np.int32)
    if len(tokens) < 2:
        raise InputError(
            f"perplexity: {text.name} has {len(tokens)} token(s), and one can only be scored after "
            "another. Give a longer text."
        )
    prefix = start_tokens(tokenizer)
    partial = wanted is not None and len(tokens) > wanted
    return WindowedText(tokens[:wanted], prefix, window, settings.stride or window, partial)


def window_size(text: TextData, model_limit: int | None) -> int:
    """Return the window's length in tokens. Raise if the window or the stride is too long."""
    settings = text.settings
    window = settings.window or min(DEFAULT_WINDOW, model_limit or DEFAULT_WINDOW)
    if model_limit and window > model_limit:
        raise InputError(
            f"perplexity: the window is {window:,} tokens, and the model reads at most "
            f"{model_limit:,}. Lower `perplexity.window`."
        )
    if settings.stride and settings.stride > window:
        raise InputError(
            f"perplexity: a stride of {settings.stride:,} would skip tokens between windows of "
            f"{window:,}. Lower `perplexity.stride`."
        )
    return window


def start_tokens(tokenizer: Tokenizer) -> list[int]:
    """Return the special tokens, such as BOS, that a text starts with.

    Args:
        tokenizer: The model's tokenizer.
    """
    sample = tokenizer.encode("a")
    return list(sample.ids[: sample.special_tokens_mask.index(0)])


def token_stream(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """Yield a text's token ids chunk by chunk, since a tokenizer needs hundreds of bytes a token.

    Args:
        tokenizer: A tokenizer from `plain_text_tokenizer`.
        text: The text. No special tokens are added to it.
    """
    # Each chunk ends at a word boundary and is encoded after some of the preceding text, so that
    # it gets the same tokens as it would within the whole text.
    start = 0
    while start < len(text):
        boundary = _WORD_END.search(text, start + _CHUNK_CHARACTERS)
        end = boundary.start() if boundary else len(text)
        context = text[max(0, start - _CONTEXT_CHARACTERS) : start]
        before = tokenizer.encode(context, add_special_tokens=False).ids
        tokens = tokenizer.encode(context + text[start:end], add_special_tokens=False).ids
        yield from tokens[len(before) :]
        start = end
