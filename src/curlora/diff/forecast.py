"""Say about how long a comparison will take, before any model is loaded."""

import time
from collections.abc import Iterable

import torch

from curlora.checkpoints.shared_base import SharedBase
from curlora.config.schema import MIXED
from curlora.data.examples import Example
from curlora.data.model_shape import parameter_count
from curlora.diff.search import SEARCH_TOKENS
from curlora.diff.suite import ScoredTask, Suite
from curlora.model.products import linear
from curlora.progress import Progress
from curlora.runtime import runtime

_BYTES_PER_TOKEN = 4
_MARKUP_TOKENS = 6  # of a row, beyond what all rows start with
_SHARE_ASKED = 0.4  # of a check's tokens, since rounds and replies end early
_SHARE_OF_PEAK = 0.5  # how much of a large product's speed the whole work gets
_TRIAL_SECONDS = 0.05


def suite_tokens(suite: Suite) -> float:
    """Estimate how many tokens one model reads and writes in order to be measured on a suite."""
    prompts = row_tokens((row for _, row in suite.prompts), suite.prompt_tokens)
    pool = row_tokens((request.example for request in suite.search), SEARCH_TOKENS)
    tokens = 2 * (prompts + pool)  # they are answered, and then read again for drift
    for part in suite.scored:
        if isinstance(part, ScoredTask):
            task = part.data.task
            written = task.max_new_tokens if task.writes_answers else 0
            tokens += (2 if written else 1) * row_tokens(part.data.eval.examples, written / 2)
        else:
            tokens += _SHARE_ASKED * row_tokens(part.examples(), part.max_tokens)
    return tokens + sum(text.settings.max_tokens or 0 for text in suite.texts)


def row_tokens(rows: Iterable[Example], reply_tokens: float = 0) -> float:
    """Estimate the tokens in some rows from their bytes, with a reply of this length to each."""
    sizes = [len("".join([*row.texts, *row.choices, row.label]).encode()) for row in rows]
    return sum(sizes) / _BYTES_PER_TOKEN + len(sizes) * (_MARKUP_TOKENS + reply_tokens)


def say_how_long(base: SharedBase, tokens: float, progress: Progress) -> None:
    """Tell the user about how long some work with a model will take, unless it is brief.

    Args:
        base: The model, which gives the size, the device and the precision.
        tokens: The tokens of all the forward passes.
        progress: Shows the message.
    """
    operations = 2 * parameter_count(base.files.config) * tokens / runtime().world_size
    if operations < 1e12:  # no machine takes long over that
        return
    minutes = operations / (_SHARE_OF_PEAK * _operations_a_second(base)) / 60
    if minutes < 1:
        return
    if minutes < 90:
        length = f"{minutes:.0f} min" if minutes < 20 else f"{round(minutes, -1):.0f} min"
    else:
        length = f"{minutes / 60:.0f} hours"
    progress.say(f"This will take about {length}, or less where results are cached.")


def _operations_a_second(base: SharedBase) -> float:
    """Time a matrix product on the model's device, in its precision."""
    dtype = getattr(torch, "bfloat16" if base.dtype == MIXED else base.dtype)
    size = 512 if base.device.type == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=dtype, device=base.device)
    linear(matrix, matrix)[0, 0].item()  # the first call compiles, and `item` waits for a GPU
    count, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < _TRIAL_SECONDS:
        linear(matrix, matrix)[0, 0].item()
        count += 1
    return 2 * size**3 * count / seconds
