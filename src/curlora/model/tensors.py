"""Helpers for working with torch: named tensors, seeding, non-finite values and lack of memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


_Row = TypeVar("_Row")
_Result = TypeVar("_Result")


def add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Rename each tensor to `prefix/name`, so that one file can hold several groups."""
    return {f"{prefix}/{key}": value for key, value in tensors.items()}


def strip_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Return the tensors named `prefix/name`, as `name`."""
    start = f"{prefix}/"
    return {key[len(start) :]: value for key, value in tensors.items() if key.startswith(start)}


def copied(tensors: Tensors) -> Tensors:
    """Return detached copies on the CPU."""
    return {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global random state inside the context, and restore it afterwards."""
    on_cpu = device.type == "cpu"
    devices = [] if on_cpu else range(torch.get_device_module(device).device_count())
    with torch.random.fork_rng(devices, device_type=device.type):
        (torch.default_generator if on_cpu else torch).manual_seed(seed)
        yield


class DivergedError(ArithmeticError):
    """A loss, logit or log-probability is not finite."""


def require_finite(values: Tensor, what: str) -> Tensor:
    """Return `values`, or raise `DivergedError` saying that `what` are not finite."""
    if not values.isfinite().all():
        raise DivergedError(f"{what} are not finite")
    return values


def is_out_of_memory(error: BaseException) -> bool:
    # On the CPU and on Apple's GPUs, torch raises a plain RuntimeError.
    signs = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


def retry_on_oom(work: Callable[[Sequence[_Row]], _Result], rows: Sequence[_Row]) -> list[_Result]:
    """Return `[work(rows)]`. If memory runs out, halve the rows and return each part's result."""
    try:
        return [work(rows)]
    except (RuntimeError, MemoryError) as error:
        if len(rows) == 1 or not is_out_of_memory(error):
            raise
    middle = len(rows) // 2
    return retry_on_oom(work, rows[:middle]) + retry_on_oom(work, rows[middle:])


def each_row(
    work: Callable[[Sequence[_Row]], Sequence[_Result]], rows: Sequence[_Row]
) -> list[_Result]:
    """Like `retry_on_oom`, for work that gives one result for each row. They come as one list."""
    return [result for part in retry_on_oom(work, rows) for result in part]
