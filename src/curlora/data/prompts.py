"""From a row to the text and tokens of its prompt, cut to fit without losing the question."""

from collections.abc import Callable
from typing import TypeVar

from tokenizers import Tokenizer

from curlora.data.encoding import fair_shares
from curlora.data.examples import Example
from curlora.errors import InputError
from curlora.experiment import Task, Training

Built = TypeVar("Built")


def prompt_text(task: Task, texts: list[str], training: Training) -> str:
    if task.prompt is None:
        return (training.pair_separator or "").join(texts)
    return task.prompt.format_map(dict(zip(task.text, texts, strict=True)))


def fitted(
    tokenizer: Tokenizer,
    task: Task,
    example: Example,
    training: Training,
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
