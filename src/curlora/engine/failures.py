"""The two ways in which arithmetic gives out: numbers that are not finite, and memory."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Row = TypeVar("Row")
Result = TypeVar("Result")


class DivergedError(ArithmeticError):
    """A loss, logit or log-probability is not finite."""


def require_finite(values: Tensor, what: str) -> Tensor:
    if not values.isfinite().all():
        raise DivergedError(f"{what} are not finite")
    return values


def is_out_of_memory(error: BaseException) -> bool:
    # On the CPU and on Apple's GPUs, torch raises a plain RuntimeError.
    signs = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


def halving(work: Callable[[Sequence[Row]], Result], rows: Sequence[Row]) -> list[Result]:
    """`[work(rows)]`, or the results for its parts if all the rows do not fit in memory."""
    try:
        return [work(rows)]
    except (RuntimeError, MemoryError) as error:
        if len(rows) == 1 or not is_out_of_memory(error):
            raise
    middle = len(rows) // 2
    return halving(work, rows[:middle]) + halving(work, rows[middle:])
