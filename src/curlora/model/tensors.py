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
    """Return the tensors renamed to `prefix/name`, so that one file can hold several groups."""
    return {f"{prefix}/{key}": value for key, value in tensors.items()}


def strip_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Select the tensors named `prefix/name`, and return them with the prefix removed."""
    start = f"{prefix}/"
    return {key[len(start) :]: value for key, value in tensors.items() if key.startswith(start)}


def copied(tensors: Tensors) -> Tensors:
    """Return detached, contiguous CPU copies of the tensors, under the same names."""
    return {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}


def rounded_at_random(values: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """Round float32 values up or down to `dtype`, with chances that make the mean error zero.

    A fine-tune may move a half-precision weight by one step. Rounding to the nearest would turn any
    share of that step into all of it or none.
    """
    nearest = values.to(dtype)
    if dtype == values.dtype:
        return nearest
    error = values - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error.to(dtype)))
    with seeded(seed, values.device):
        takes_other = torch.rand_like(values) * (other.float() - nearest).abs() < error.abs()
    return other.where(takes_other, nearest)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global random state inside the context, and restore the state afterwards.

    Args:
        seed: The seed to set.
        device: The device that will draw random numbers. For an accelerator, all devices of the
            same type are seeded as well as the CPU.
    """
    on_cpu = device.type == "cpu"
    devices = [] if on_cpu else range(torch.get_device_module(device).device_count())
    with torch.random.fork_rng(devices, device_type=device.type):
        (torch.default_generator if on_cpu else torch).manual_seed(seed)
        yield


class DivergedError(ArithmeticError):
    """A loss, logit or log-probability is not finite."""


def require_finite(values: Tensor, what: str) -> Tensor:
    """Return `values` unchanged, or raise `DivergedError` if any value is NaN or infinite.

    Args:
        values: The tensor to check.
        what: Names the values in the error message, in the plural, such as "the logits".
    """
    if not values.isfinite().all():
        raise DivergedError(f"{what} are not finite")
    return values


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an exception means that the CPU or the GPU ran out of memory."""
    # On the CPU and on Apple's GPUs, torch raises a plain RuntimeError.
    signs = ("can't allocate memory", "not enough memory", "out of memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


def retry_on_oom(work: Callable[[Sequence[_Row]], _Result], rows: Sequence[_Row]) -> list[_Result]:
    """Run `work` on a batch, and split the batch in half whenever memory runs out.

    If a single row does not fit, the out-of-memory error is raised.

    Args:
        work: Computes one result from a batch of rows.
        rows: The whole batch.
    Returns:
        The result of each sub-batch, in order. This is `[work(rows)]` if the whole batch fits.
    """
    try:
        return [work(rows)]
    except (RuntimeError, MemoryError) as error:
        if len(rows) == 1 or not is_out_of_memory(error):
            raise
    middle = len(rows) // 2
    return retry_on_oom(work, rows[:middle]) + retry_on_oom(work, rows[middle:])


def map_with_oom_retry(
    work: Callable[[Sequence[_Row]], Sequence[_Result]], rows: Sequence[_Row]
) -> list[_Result]:
    """Run `work` on a batch, halving the batch if memory runs out, and return a result per row.

    Args:
        work: Takes a batch of rows, and returns one result for each row.
        rows: The whole batch.
    Returns:
        The results of all rows, in order, as one flat list.
    """
    return [result for part in retry_on_oom(work, rows) for result in part]
