"""Named tensors, nested by slashes in their names so that one file can hold them all."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}/{key}": value for key, value in tensors.items()}


def strip_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """The tensors whose names start with `prefix/`, without it."""
    start = f"{prefix}/"
    return {key[len(start) :]: value for key, value in tensors.items() if key.startswith(start)}


def copied(tensors: Tensors) -> Tensors:
    """Copies on the CPU, which further training leaves alone."""
    return {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}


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


def retry_on_oom(work: Callable[[Sequence[Row]], Result], rows: Sequence[Row]) -> list[Result]:
    """`[work(rows)]`, or the results for its parts if all the rows do not fit in memory."""
    try:
        return [work(rows)]
    except (RuntimeError, MemoryError) as error:
        if len(rows) == 1 or not is_out_of_memory(error):
            raise
    middle = len(rows) // 2
    return retry_on_oom(work, rows[:middle]) + retry_on_oom(work, rows[middle:])
