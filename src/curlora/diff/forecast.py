"""Say about how long a comparison will take, before any model is loaded."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from curlora.checkpoints.shared_base import SharedBase
from curlora.config.schema import MIXED
from curlora.data.examples import Example
from curlora.data.model_shape import parameter_count
from curlora.diff.checks.built_in import BuiltInCheck
from curlora.diff.search import SEARCH_TOKENS
from curlora.diff.suite import ScoredTask, Suite
from curlora.model.products import linear
from curlora.progress import Progress
from curlora.runtime import runtime

_BYTES_PER_TOKEN = 4
_MARKUP_TOKENS = 6  # of a row, beyond what all rows start with
_SHARE_ASKED = 0.4  # of a check's tokens, since rounds and replies end early
_SHARE_OF_PEAK = 0.5  # how much of a large product's speed the whole work gets
_FEWEST_OPERATIONS = 1e12  # no machine takes long over fewer
_TRIAL_SECONDS = 0.05


@dataclass(frozen=True)
class Work:
    """An amount of work for a model.

    Args:
        tokens: The tokens of all its forward passes.
        steps: Its steps of generation, each of which reads all the weights, for however few rows.
    """

    tokens: float
    steps: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.tokens + other.tokens, self.steps + other.steps)

    def __mul__(self, times: float) -> "Work":
        return Work(times * self.tokens, times * self.steps)


def suite_work(suite: Suite) -> Work:
    """Estimate the work of measuring one model on a suite."""
    prompts = row_tokens((row for _, row in suite.prompts), suite.prompt_tokens)
    pool = row_tokens((request.example for request in suite.search), SEARCH_TOKENS)
    texts = sum(text.settings.max_tokens or 0 for text in suite.texts)
    work = Work(2 * (prompts + pool) + texts)  # prompts are answered, and read again for drift
    for part in suite.scored:
        if isinstance(part, ScoredTask):
            task = part.data.task
            reply = task.max_new_tokens if task.writes_answers else 0
            work += Work(row_tokens(part.data.eval.examples, reply / 2), reply) * (
                2 if reply else 1
            )
        else:
            asked = _SHARE_ASKED * row_tokens(part.examples(), part.max_tokens)
            has_trial = isinstance(part, BuiltInCheck) and part.levels
            work += Work(asked, part.max_tokens) * (2 if has_trial else 1)
    return work


def row_tokens(rows: Iterable[Example], reply_tokens: float = 0) -> float:
    """Estimate the tokens in some rows from their bytes, with a reply of this length to each."""
    sizes = [len("".join([*row.texts, *row.choices, row.label]).encode()) for row in rows]
    return sum(sizes) / _BYTES_PER_TOKEN + len(sizes) * (_MARKUP_TOKENS + reply_tokens)


def say_how_long(base: SharedBase, work: Work, progress: Progress) -> None:
    """Tell the user about how long some work with a model will take, unless it is brief.

    Args:
        base: The model, which gives the size, the device and the precision.
        work: What it has to do.
        progress: Shows the message.
    """
    for_a_token = 2 * parameter_count(base.files.config)
    if for_a_token * work.tokens < _FEWEST_OPERATIONS:
        return
    many_rows = 256 if base.device.type == "cpu" else 4096
    seconds = work.tokens / runtime().world_size / (_SHARE_OF_PEAK * _speed(base, many_rows))
    seconds += work.steps / _speed(base, 1)
    minutes = for_a_token * seconds / 60
    if minutes < 1:
        return
    length = f"{round(minutes, 0 if minutes < 20 else -1):.0f} min"
    if minutes > 90:
        length = f"{minutes / 60:.0f} hours"
    progress.say(f"This will take about {length}, or less where results are cached.")


def _speed(base: SharedBase, rows: int) -> float:
    """Return the operations a second of a product with this many rows, on the model's device."""
    dtype = getattr(torch, "bfloat16" if base.dtype == MIXED else base.dtype)
    # For one row, the weight must be too large for the processor's cache, as a model's are.
    size = 6144 if rows == 1 else 2 * rows
    x, weight = (torch.ones(n, size, dtype=dtype, device=base.device) for n in (rows, size))
    linear(x, weight)[0, 0].item()  # the first call compiles, and `item` waits for a GPU
    count, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < _TRIAL_SECONDS:
        linear(x, weight)[0, 0].item()
        count += 1
    return 2 * rows * size**2 * count / seconds
