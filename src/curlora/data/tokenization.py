"""Tokenize and truncate examples. Training, evaluation and prediction all use this code."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeVar

from tokenizers import Encoding, Tokenizer

from curlora.config import TaskConfig, TrainingConfig
from curlora.data.examples import Example, batched
from curlora.errors import InputError

Built = TypeVar("Built")

_BATCH_ROWS = 1024


@dataclass(frozen=True, slots=True)
class Encoded:
    """An example's token ids, and whether they were truncated."""

    tokens: list[int]
    truncated: bool


def encode_examples(
    tokenizer: Tokenizer, examples: Sequence[Example], training: TrainingConfig
) -> Iterator[Encoded]:
    """Tokenize each example for a classification head, truncating its longest text first.

    Args:
        tokenizer: A tokenizer from `plain_text_tokenizer`.
        examples: The rows to encode.
        training: Gives `max_length`, `pair_separator` and `strip_text`.
    """
    for rows in batched(examples, _BATCH_ROWS):
        encodings = tokenizer.encode_batch([_tokenizer_input(row, training) for row in rows])
        for example, encoding in zip(rows, encodings, strict=True):
            if all(encoding.special_tokens_mask):
                raise InputError(
                    f"{example.where}: the text has no tokens. Fill it in, or delete the row."
                )
            tokens = encoding.ids
            if len(tokens) > training.max_length:
                owners = _text_indices(encoding, example, training)
                tokens = _truncate_longest_first(tokens, owners, training.max_length, example.where)
            yield Encoded(tokens, truncated=len(tokens) < len(encoding))


def prompt_text(task: TaskConfig, texts: list[str], training: TrainingConfig) -> str:
    """Fill in the task's prompt template, or join the texts if it has none.

    Args:
        task: Gives the template and the names of its fields.
        texts: One text for each column of `task.text`.
        training: Gives `pair_separator`.
    """
    if task.prompt is None:
        return (training.pair_separator or "").join(texts)
    return task.prompt.format_map(dict(zip(task.text, texts, strict=True)))


def truncate_to_fit(
    tokenizer: Tokenizer,
    task: TaskConfig,
    example: Example,
    build: Callable[[Example], tuple[Built, int]],
    limit: int,
) -> tuple[Built, bool]:
    """Truncate an example's texts until the prompt built from them fits in `limit` tokens.

    Cuts the task's `truncate` column, or else the longest texts; never the template or the answer.

    Args:
        tokenizer: A tokenizer from `plain_text_tokenizer`.
        task: Gives the text columns and `truncate`.
        example: The row to encode.
        build: Builds the prompt from a row, and returns it with its length in tokens.
        limit: The greatest length allowed, in tokens.

    Returns:
        The prompt that `build` made, and whether any text was truncated.
    """
    texts = list(example.texts)
    cuttable = [task.text.index(task.truncate)] if task.truncate else range(len(texts))
    built, length = build(example)
    while length > limit:
        offsets = {
            i: tokenizer.encode(texts[i], add_special_tokens=False).offsets for i in cuttable
        }
        sizes = {index: len(spans) for index, spans in offsets.items() if spans}
        room = sum(sizes.values()) - (length - limit)
        if room < max(1, len(sizes)):
            can_cut_answers = task.spec.generates and not task.cut_answers
            alternative = ", or set `cut_answers: true`" if can_cut_answers else ""
            raise InputError(
                f"{example.where}: the prompt and answer do not fit in {limit} tokens, even with "
                f"the texts cut short. Raise `max_length`{alternative}."
            )
        for index, kept in _equal_shares(sizes, room).items():
            if kept < sizes[index]:
                texts[index] = texts[index][: min(offsets[index][kept][0], len(texts[index]) - 1)]
        built, length = build(replace(example, texts=tuple(texts)))
    return built, tuple(texts) != example.texts


def plain_text_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """Return a copy of a tokenizer that never pads or truncates.

    The copy tokenizes the spelling of a special token, such as "<eos>", as ordinary text.

    Args:
        tokenizer: The model's tokenizer, which is left unchanged.
    """
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.no_padding()
    copy.no_truncation()
    copy.encode_special_tokens = True
    return copy


def common_prefix_length(*sequences: Sequence[object]) -> int:
    """Return the length of the longest common prefix.

    Args:
        sequences: One or more lists of token ids, or texts.
    """
    columns = enumerate(zip(*sequences, strict=False))
    return next((i for i, column in columns if len(set(column)) > 1), min(map(len, sequences)))


def stripped_texts(example: Example, training: TrainingConfig) -> list[str]:
    """Return an example's texts, without surrounding whitespace if `strip_text` is set."""
    return [text.strip() if training.strip_text else text for text in example.texts]


def _tokenizer_input(example: Example, training: TrainingConfig) -> str | tuple[str, ...]:
    """Join the texts with `pair_separator`, or return them as a pair for the tokenizer to join."""
    texts = stripped_texts(example, training)
    separator = training.pair_separator
    if separator is None and len(texts) > 2:
        raise InputError(
            f"{example.where}: a tokenizer takes two texts at most. Set a `pair_separator`."
        )
    if separator is None and len(texts) == 2:
        return tuple(texts)
    return (separator or "").join(texts)


def _text_indices(encoding: Encoding, row: Example, training: TrainingConfig) -> list[int | None]:
    """Return, for each token, the index of the input text that the token ends in.

    The index is None for separators and special tokens.
    """
    texts = stripped_texts(row, training)
    separator = training.pair_separator
    if separator is None:
        return list(encoding.sequence_ids)
    starts = accumulate((len(text) + len(separator) for text in texts), initial=0)
    spans = [(start, start + len(text)) for start, text in zip(starts, texts, strict=False)]
    return [
        next((index for index, (start, stop) in enumerate(spans) if start < end <= stop), None)
        for _, end in encoding.offsets
    ]


def _truncate_longest_first(
    tokens: list[int], owners: list[int | None], limit: int, where: str
) -> list[int]:
    """Return `tokens` cut to `limit`, dropping from the ends of the longest texts first.

    `owners` gives each token's text index, or None for a token that is always kept. Every text
    keeps at least one token; if `limit` is too small for that, the error names the row at `where`.
    """
    sizes = Counter(owner for owner in owners if owner is not None)
    room = limit - owners.count(None)
    if room < len(sizes):
        raise InputError(
            f"{where}: `max_length` is {limit}, and this row needs at least "
            f"{owners.count(None) + len(sizes)} tokens. Raise it."
        )
    allowed = _equal_shares(sizes, room)
    kept = []
    for token, owner in zip(tokens, owners, strict=True):
        if owner is None or allowed[owner] > 0:
            kept.append(token)
        if owner is not None:
            allowed[owner] -= 1
    return kept


def _equal_shares(sizes: Mapping[int, int], room: int) -> dict[int, int]:
    """Return how many tokens each text may keep if `room` tokens are shared equally.

    `sizes` maps each text's index to its length. What a short text does not need goes to the
    others.
    """
    shares = {}
    for done, (owner, size) in enumerate(sorted(sizes.items(), key=lambda item: item[1])):
        shares[owner] = min(size, room // (len(sizes) - done))
        room -= shares[owner]
    return shares
