"""Estimate the work of a repair, for saying how long it will take."""

from collections.abc import Sequence

from curlora.data.examples import TaskData
from curlora.diff.choosing import DiffOptions
from curlora.diff.forecast import Work, row_tokens, suite_work
from curlora.diff.language_models import build_suite
from curlora.progress import Progress
from curlora.repair.rounds import GENERAL_ROWS, STEPS, TASK_ROWS
from curlora.targets.saved_base import SavedBase

_USUAL_ROUNDS = 2
_PASSES = 4  # over a row: to answer it, to record it, and forward and back
_GENERAL_ROW_TOKENS = 50


def repair_work(base: SavedBase, tasks: Sequence[TaskData]) -> Work:
    """Estimate the work of a repair: its check of two models, its scoring and its training."""
    work = suite_work(build_suite(base, DiffOptions(), Progress())) * 2
    for data in tasks:
        held_out = row_tokens(data.eval.examples)
        step = TASK_ROWS * held_out / len(data.eval) + GENERAL_ROWS * _GENERAL_ROW_TOKENS
        work += Work(6 * held_out)  # three models answer each row, and read its right answer
        work += Work(STEPS * _PASSES * step) * _USUAL_ROUNDS
    return work
