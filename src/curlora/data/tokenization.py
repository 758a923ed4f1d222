"""The one way from a row's texts to token ids, for training, scoring and predicting alike."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

from tokenizers import Encoding, Tokenizer

from curlora.config import TaskConfig, TrainingConfig
from curlora.data.examples import Example
from curlora.errors import InputError

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True, slots=True)
class Encoded:
    tokens: list[int]
    truncated: bool


def literal(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that never pads or cuts, and reads a special token's spelling as ordinary text."""
    copy = Tokenizer.from_str(tokenizer.to_str())
    copy.no_padding()
    copy.no_truncation()
    copy.encode_special_tokens = True
    return copy


def encode_examples(
    tokenizer: Tokenizer, examples: Sequence[Example], training: TrainingConfig
) -> Iterator[Encoded]:
    """Encode each example with a `literal` tokenizer, within `training.max_length` tokens."""
    for start in range(0, len(examples), _ROWS_AT_ONCE):
        rows = examples[start : start + _ROWS_AT_ONCE]
        texts = [_prepared(example, training) for example in rows]
        encodings = tokenizer.encode_batch([_as_input(parts, training) for parts in texts])
        for example, parts, encoding in zip(rows, texts, encodings, strict=True):
            if all(encoding.special_tokens_mask):
                raise InputError(
                    f"{example.where}: the text has no tokens. Fill it in, or delete the row."
                )
            tokens = encoding.ids
            if len(tokens) > training.max_length:
                owners = _owners(encoding, parts, training.pair_separator)
                tokens = cut_longest_first(tokens, owners, training.max_length, example.where)
            yield Encoded(tokens, truncated=len(tokens) < len(encoding))


def _prepared(example: Example, training: TrainingConfig) -> list[str]:
    if training.pair_separator is None and len(example.texts) > 2:
        raise InputError(
            f"{example.where}: a tokenizer takes two texts at most. Set a `pair_separator`."
        )
    return [text.strip() if training.strip_text else text for text in example.texts]


def _as_input(parts: list[str], training: TrainingConfig) -> str | tuple[str, ...]:
    if training.pair_separator is None and len(parts) == 2:
        return tuple(parts)
    return (training.pair_separator or "").join(parts)


def _owners(encoding: Encoding, parts: list[str], separator: str | None) -> list[int | None]:
    """Which text each token came from; None for separators and special tokens."""
    if separator is None:
        return list(encoding.sequence_ids)
    starts = accumulate((len(part) + len(separator) for part in parts), initial=0)
    spans = [(start, start + len(part)) for start, part in zip(starts, parts, strict=False)]
    return span_owners(encoding, spans)


def span_owners(encoding: Encoding, spans: Sequence[tuple[int, int]]) -> list[int | None]:
    """For each token, the index of the span of characters in which it ends."""
    return [
        next((index for index, (start, stop) in enumerate(spans) if start < end <= stop), None)
        for _, end in encoding.offsets
    ]


def cut_longest_first(
    tokens: list[int], owners: list[int | None], limit: int, where: str
) -> list[int]:
    """Shorten the longest text from its end until `limit` tokens are left, so that all survive."""
    sizes = Counter(owner for owner in owners if owner is not None)
    room = limit - owners.count(None)
    if room < len(sizes):
        raise InputError(
            f"{where}: `max_length` is {limit}, and this row needs at least "
            f"{owners.count(None) + len(sizes)} tokens. Raise it."
        )
    allowed, kept = fair_shares(sizes, room), []
    for token, source in zip(tokens, owners, strict=True):
        if source is None or allowed[source] > 0:
            kept.append(token)
        if source is not None:
            allowed[source] -= 1
    return kept


def fair_shares(sizes: Mapping[int, int], room: int) -> dict[int, int]:
    """Share `room` out equally, giving none more than its size."""
    shares = {}
    for done, (owner, size) in enumerate(sorted(sizes.items(), key=lambda item: item[1])):
        shares[owner] = min(size, room // (len(sizes) - done))
        room -= shares[owner]
    return shares


def common_start(*sequences: Sequence[int]) -> int:
    """How many first tokens all the sequences share."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((i for i, column in columns if len(set(column)) > 1), min(map(len, sequences)))


Built = TypeVar("Built")


def prompt_text(task: TaskConfig, texts: list[str], training: TrainingConfig) -> str:
    if task.prompt is None:
        return (training.pair_separator or "").join(texts)
    return task.prompt.format_map(dict(zip(task.text, texts, strict=True)))


def truncate_to_fit(
    tokenizer: Tokenizer,
    task: TaskConfig,
    example: Example,
    training: TrainingConfig,
    build: Callable[[list[str]], tuple[Built, int]],
    limit: int,
) -> tuple[Built, bool]:
    """What `build` makes of the row's texts once it is within `limit`, and whether they were cut.

    `build` returns its result and that result's length in tokens. Only the task's `truncate`
    column is cut, or else the longest texts: never the template or the answer.
    """
    whole = texts = [text.strip() if training.strip_text else text for text in example.texts]
    cuttable = [task.text.index(task.truncate)] if task.truncate else range(len(texts))
    built, length = build(texts)
    while length > limit:
        offsets = {
            i: tokenizer.encode(texts[i], add_special_tokens=False).offsets for i in cuttable
        }
        sizes = {index: len(spans) for index, spans in offsets.items() if spans}
        room = sum(sizes.values()) - (length - limit)
        if room < max(1, len(sizes)):
            raise InputError(
                f"{example.where}: the prompt and answer do not fit in {limit} tokens, even with "
                "the texts cut short. Raise `max_length`."
            )
        texts = list(texts)
        for index, kept in fair_shares(sizes, room).items():
            if kept < sizes[index]:
                texts[index] = texts[index][: min(offsets[index][kept][0], len(texts[index]) - 1)]
        built, length = build(texts)
    return built, texts != whole
