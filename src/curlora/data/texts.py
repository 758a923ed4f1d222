"""Read the texts that perplexity is measured on, and cut them into windows of tokens."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from curlora.config import Experiment, TextConfig
from curlora.config.strategies import AnchorSettings
from curlora.data.cells import cell_text
from curlora.data.parsed_columns import refuse_broken_text
from curlora.data.readers import matching_files, refuse_unused_settings
from curlora.data.readers.arrow import is_saved_dataset
from curlora.data.readers.documents import (
    PLAIN_TEXT,
    is_plain_text,
    read_documents,
    skipped_notices,
    visible_files,
)
from curlora.data.readers.files import File
from curlora.data.sources import open_source, require_path
from curlora.data.templated import first_templated
from curlora.errors import InputError
from curlora.hashing import digest

_PHRASE_WORDS = 13
_MAX_SHARED_PHRASES = 0.05  # above zero, since unrelated texts still share boilerplate


DEFAULT_WINDOW = 1024
_MASKED_SHARE = 0.15  # as in BERT's pretraining
_CHUNK_CHARACTERS = 1 << 15
_CONTEXT_CHARACTERS = 256
_WORD_END = re.compile(r"(?<=\w) (?=\w)|(?<=\S)\n")


@dataclass(frozen=True)
class TextData:
    """A loaded text, with its settings and the notices from reading it."""

    settings: TextConfig
    text: str
    notices: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The text's title, as reports show it."""
        return self.settings.title

    @cached_property
    def digest(self) -> str:
        """A hash of the text's contents."""
        return digest(self.text)


def load_text(settings: TextConfig, data_dir: Path | None) -> TextData:
    """Read a text file, a folder of text files or a table's column as one text.

    Args:
        settings: The source, its column, and the string that joins its files or rows.
        data_dir: The folder of built-in data sets, or None for the Hub.
    """
    path = require_path(settings.source.path) if settings.source.path else None
    if path and _is_plain_text(path, settings):
        refuse_unused_settings(settings.source, "plain text")
        parts, notices = _read_documents(path, settings)
    else:
        table = open_source(settings.source, settings.title, "source", data_dir, [settings.column])
        parts = table.read(settings.column, "column", cell_text)
        notices = list(table.notices)
        for row, part in enumerate(parts):
            refuse_broken_text(part, table, row)
    origin = path or settings.title
    if not any(map(str.strip, parts)):
        raise InputError(f"{origin}: there is no text. Give a source that has some.")
    if first_templated(parts) is not None:
        raise InputError(
            f"{origin}: is in a chat template already, whose special tokens would be read as text. "
            "Give prose here, and chats as a task (to `diff`, with --task or --prompts)."
        )
    return TextData(settings, settings.join.join(parts), tuple(notices))


def load_anchor_texts(
    experiment: Experiment, measured: Iterable[TextData], load: Callable[[TextConfig], TextData]
) -> dict[str, TextData]:
    """Load the general texts that `anchor` strategies train on, keyed by their settings' `repr`.

    Raises `InputError` if an anchor text overlaps a text that perplexity is measured on.

    Args:
        experiment: Lists the methods and their strategies.
        measured: The texts that perplexity is measured on.
        load: Loads one text from its settings.
    """
    sources = {
        repr(strategy.text): strategy.text
        for method in experiment.methods
        for strategy in method.strategies
        if isinstance(strategy, AnchorSettings) and strategy.text
    }
    anchors = {key: load(source) for key, source in sources.items()}
    for text in measured:
        for anchor in anchors.values():
            if _overlaps(anchor.text, text.text):
                raise InputError(
                    f"anchor: its text ({anchor.name}) overlaps the text that perplexity is "
                    f"measured on ({text.name}), which would flatter the result. Give it another "
                    "text, or none."
                )
    return anchors


def _is_plain_text(path: Path, settings: TextConfig) -> bool:
    """Return whether the file or folder at `path` should be read as prose, and not as a table."""
    # With a `column`, a .txt file is a table: Excel saves tab-separated values under that suffix.
    if "column" in settings.model_fields_set:
        return False
    return not is_saved_dataset(path) if path.is_dir() else is_plain_text(path)


def _read_documents(path: Path, settings: TextConfig) -> tuple[list[str], list[str]]:
    """Return the contents of a file, or of each text file in a folder, and any notices."""
    files, others = [path], []
    if path.is_dir():
        inside = visible_files(path)
        files = [file for file in inside if File(file).suffix in PLAIN_TEXT]
        others = [file for file in inside if File(file).suffix not in PLAIN_TEXT]
        if not files:
            raise InputError(f"{path}: holds no .txt or .md file. Name a table's file itself.")
    elif "join" in settings.model_fields_set:
        raise InputError(f"{path}: is one text, so `join` has no effect. Remove it.")
    table = read_documents(path, matching_files(path) or files, settings.source.encoding)
    skipped = skipped_notices(path, others, "what is not plain text")
    return table.column("text", "column"), [*skipped, *table.notices]


def _overlaps(first: str, second: str) -> bool:
    """Return whether one text contains the other, or the two share many 13-word phrases.

    "Many" is more than `_MAX_SHARED_PHRASES` of the shorter text's distinct phrases.
    """
    shorter, longer = sorted((first.split(), second.split()), key=len)
    size = min(_PHRASE_WORDS, len(shorter))

    def phrases(words: list[str]) -> Iterable[int]:
        return (hash(tuple(words[i : i + size])) for i in range(len(words) - size + 1))

    shorter_phrases = set(phrases(shorter))
    shares_many = len(shorter_phrases.intersection(phrases(longer))) > _MAX_SHARED_PHRASES * len(
        shorter_phrases
    )
    return shares_many or first.strip() in second or second.strip() in first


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
        """Yield (start, first scored token, end) for each window, as indices into `tokens`.

        Where windows overlap, a token is scored only in the first window that can score it.
        """
        room = self.window - len(self.prefix)
        # Without a prefix, a window's first token has no context to be predicted from.
        unscored = 0 if self.prefix else 1
        scored_until = 0
        for start in range(0, len(self.tokens), min(self.stride, room)):
            end = min(start + room, len(self.tokens))
            first_scored = max(scored_until, start + unscored)
            if end > first_scored:
                yield start, first_scored, end
            if end == len(self.tokens):
                return
            scored_until = end

    @property
    def scored_tokens(self) -> int:
        """The number of tokens that are scored, over all windows."""
        return sum(end - first_scored for _, first_scored, end in self.spans())


@dataclass(frozen=True)
class MaskedText(WindowedText):
    """A tokenized text for masked language modelling with an encoder.

    Each window also ends in the special tokens of `suffix`, and its `scored` is the number of
    tokens to mask.
    """

    suffix: list[int]

    def __iter__(self) -> Iterator[Window]:
        room = self.window - len(self.prefix) - len(self.suffix)
        for start in range(0, len(self.tokens), room):
            content = self.tokens[start : start + room].tolist()
            yield Window(self.prefix + content + self.suffix, masked_count(len(content)))

    @property
    def scored_tokens(self) -> int:
        """The number of tokens that are masked and scored, over all windows."""
        return sum(window.scored for window in self)


def masked_count(tokens: int) -> int:
    """Return how many tokens to mask in a text of length `tokens`: 15%, and at least one."""
    return max(1, round(_MASKED_SHARE * tokens))


def with_masks(tokenizer: Tokenizer, text: WindowedText) -> MaskedText:
    """Convert a windowed `text` to a `MaskedText`, whose windows end in the tokenizer's suffix.

    Raises `InputError` if the windows overlap, or have room only for special tokens.
    """
    suffix = end_tokens(tokenizer)
    if text.stride != text.window:
        raise InputError("perplexity: an encoder's windows do not overlap. Remove `stride`.")
    if text.window <= len(text.prefix + suffix):
        raise InputError("perplexity: the window holds only special tokens. Raise `window`.")
    return MaskedText(**vars(text), suffix=suffix)


def cut_into_windows(tokenizer: Tokenizer, text: TextData, model_limit: int | None) -> WindowedText:
    """Tokenize a text, up to its `max_tokens`, and return its windows.

    Args:
        tokenizer: A tokenizer from `plain_text_tokenizer`.
        text: The text, with its window and stride settings.
        model_limit: The model's context length in tokens, or None if unknown.
    """
    settings = text.settings
    window = window_size(text, model_limit)
    max_tokens = settings.max_tokens
    stream = token_stream(tokenizer, text.text)
    # One token more than the limit shows whether any of the text is left out.
    to_read = max_tokens + 1 if max_tokens else max_tokens
    tokens = np.fromiter(islice(stream, to_read), dtype=np.int32)
    if len(tokens) < 2:
        raise InputError(
            f"perplexity: {text.name} has {len(tokens)} token(s), and one can only be scored after "
            "another. Give a longer text."
        )
    prefix = start_tokens(tokenizer)
    partial = max_tokens is not None and len(tokens) > max_tokens
    return WindowedText(tokens[:max_tokens], prefix, window, settings.stride or window, partial)


def window_size(text: TextData, model_limit: int | None) -> int:
    """Return the length in tokens of the windows in which a text's perplexity is measured.

    Raises `InputError` if the window exceeds the model's context, or the stride exceeds the window.

    Args:
        text: The text, with its window and stride settings.
        model_limit: The model's context length in tokens, or None if unknown.
    """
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
    """Return the ids of the special tokens, such as BOS, that the tokenizer puts before a text.

    Args:
        tokenizer: The model's tokenizer.
    """
    sample = tokenizer.encode("a")
    return list(sample.ids[: sample.special_tokens_mask.index(0)])


def end_tokens(tokenizer: Tokenizer) -> list[int]:
    """Return the ids of the special tokens, such as [SEP], that `tokenizer` puts after a text."""
    sample = tokenizer.encode("a")
    count = sample.special_tokens_mask[::-1].index(0)
    return list(sample.ids[len(sample) - count :])


def token_stream(tokenizer: Tokenizer, text: str) -> Iterator[int]:
    """Yield a text's token ids, tokenizing one chunk at a time.

    Chunks bound the memory in use, since a tokenizer needs hundreds of bytes for each token.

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
