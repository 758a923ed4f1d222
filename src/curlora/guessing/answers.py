"""Choose a task's metric, stop string and lengths from its rows."""

import re
from statistics import fmean
from typing import Any

from curlora.chat.long_chats import is_surely_too_long, last_exchange
from curlora.chat.model_tokenizer import ModelTokenizer
from curlora.chat.prompts import Prompts, likeliest_to_overflow
from curlora.config import TrainingConfig
from curlora.data.answers import final_number, json_value
from curlora.data.examples import Example, TaskData, spread

_MAX_TOKENS = 2048  # longer rows are cut, since memory grows with the longest row of a batch
_MAX_NEW_TOKENS = 512
_BATCH_TOKENS = 2048
_SAMPLED_ROWS = 300
_BYTES_PER_TOKEN = 3
_NUMBER = r"[-+\u2212]?\$?\d[\d,]*(?:\.\d+)?"
_ENDS_IN_NUMBER = re.compile(rf"^{_NUMBER}$|####\s*{_NUMBER}$|\\boxed\{{{_NUMBER}\}}[^\\]*$")


def guess_scoring(data: TaskData) -> dict[str, Any]:
    """Guess a generation task's `metric` from its answers, and return it as task settings.

    `stop` is included if a plain-text task has answers with newlines, at which the default stop
    string would cut them.

    Args:
        data: The task, loaded.
    """
    rows = _all_rows(data)
    answers = [answer.strip() for row in rows for answer in row.right_answers]
    if 2 * sum(row.makes_calls for row in rows) > len(rows):
        metric = "tool_call"
    elif all(_ENDS_IN_NUMBER.search(a[-200:]) and final_number(a) is not None for a in answers):
        metric = "final_number"
    elif all(isinstance(json_value(answer), dict | list) for answer in answers):
        metric = "json"
    else:
        metric = "f1"
    usable_stops = [
        stop for stop in ("\n", "\n\n") if not any(stop in answer for answer in answers)
    ]
    is_default = data.task.chat or "\n" in usable_stops
    if is_default:
        return {"metric": metric}
    return {"metric": metric, "stop": usable_stops[:1]}


def guess_lengths(data: TaskData, tokenizer: ModelTokenizer | None) -> dict[str, Any]:
    """Return the length settings that let a task's prompts and answers fit the model.

    These are `max_new_tokens`, `cut_answers`, and the `max_length` and `batch_size` of `training`,
    each where it is needed.

    Args:
        data: A task that answers in words, loaded.
        tokenizer: The model's. Without it, lengths are estimated from bytes.
    """
    rows = _all_rows(data)
    default = TrainingConfig().max_length
    limit = min(_MAX_TOKENS, (tokenizer and tokenizer.max_length) or _MAX_TOKENS)
    prompts = tokenizer and Prompts(data, TrainingConfig(max_length=10**9), tokenizer)

    def lengths(row: Example) -> tuple[int, int]:
        """Return a row's total length and its answer's length, in tokens."""
        if prompts:
            if is_surely_too_long(row, prompts.tokenizer, limit):  # by how much changes no setting
                return limit + 1, prompts.encode(last_exchange(row))[0].answer
            encoded = prompts.encode(row)
            return max(len(each.tokens) for each in encoded), encoded[0].answer
        whole = "".join([*row.texts, row.details, row.label])
        return len(whole.encode()) // _BYTES_PER_TOKEN, len(row.label.encode()) // _BYTES_PER_TOKEN

    longest = sorted(rows, key=lambda row: len("".join([*row.texts, row.label, row.details])))
    whole, answer = map(
        max, zip(*map(lengths, [*likeliest_to_overflow(rows), *longest[-50:]]), strict=True)
    )
    mean = fmean(min(limit, lengths(row)[0]) for row in spread(rows, _SAMPLED_ROWS))
    training = {"max_length": min(limit, max(default, _rounded_up(whole)))}
    if 16 * mean > _BATCH_TOKENS and not data.task.watch:
        training["batch_size"] = 2 ** max(0, int(_BATCH_TOKENS / mean).bit_length() - 1)
    settings: dict[str, Any] = {}
    if data.task.spec.generates:
        settings["max_new_tokens"] = min(_rounded_up(answer), _MAX_NEW_TOKENS, limit // 2)
        if whole > limit or not tokenizer:
            settings["cut_answers"] = True
    if training != {"max_length": default}:
        settings["training"] = training
    return settings


def has_reasoning(data: TaskData) -> bool:
    """Return whether any row of a task has a reasoning trace, as a field or in think tags."""
    return any('"reasoning_content"' in r.details or "</think>" in r.label for r in _all_rows(data))


def _all_rows(data: TaskData) -> list[Example]:
    return [*data.train.examples, *data.eval.examples]


def _rounded_up(tokens: int) -> int:
    """Return the smallest multiple of 32 that is greater than `tokens`."""
    return (tokens // 32 + 1) * 32
