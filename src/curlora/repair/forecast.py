"""Estimate the work of a repair, for saying how long it will take."""

from collections.abc import Sequence

from curlora.data.examples import TaskData
from curlora.diff.choosing import DiffOptions
from curlora.diff.forecast import row_tokens, suite_tokens
from curlora.diff.language_models import build_suite
from curlora.progress import Progress
from curlora.repair.training import GENERAL_ROWS, STEPS, TASK_ROWS
from curlora.targets.sources import SavedBase

_USUAL_ROUNDS = 2
_PASSES = 4  # over a row: to answer it, to record it, and forward and back
_GENERAL_ROW_TOKENS = 50


def repair_tokens(base: SavedBase, tasks: Sequence[TaskData]) -> float:
    """Estimate the tokens of all of a repair's passes: its check, its scoring and its training."""
    tokens = 2.2 * suite_tokens(build_suite(base, DiffOptions(), Progress()))  # with the glance
    for data in tasks:
        held_out = row_tokens(data.eval.examples)
        step = TASK_ROWS * held_out / len(data.eval) + GENERAL_ROWS * _GENERAL_ROW_TOKENS
        tokens += 6 * held_out  # three models answer each row, and read its right answer
        tokens += _USUAL_ROUNDS * STEPS * _PASSES * step
    return tokens
