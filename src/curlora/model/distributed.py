"""The `Runtime` under torchrun: processes that talk through torch.distributed."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch

# Imported later, as Transformers would, this module keeps the process group as a default argument.
# Gloo's threads then outlive `destroy_process_group`, and can abort the process as Python exits.
import torch.distributed.nn.functional
from torch import distributed
from torch.distributed.rendezvous import rendezvous

from curlora.errors import InputError, LostProcessError, StorageError
from curlora.model.tensors import DivergedError
from curlora.runtime import ALONE, Runtime

_Result = TypeVar("_Result")
_EXPECTED_ERRORS = (InputError, StorageError, DivergedError, MemoryError)


@contextmanager
def joined() -> Iterator[None]:
    """Join torchrun's process group, and make `runtime()` a `Distributed` inside the context."""
    if os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]:
        # They send each other pickles, so nothing beyond this machine should reach them.
        loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform, "")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    # A process that dies is noticed at once. One that downloads a model may take hours.
    timeout = timedelta(days=1)
    store, rank, world_size = next(rendezvous("env://", timeout=timeout))
    # After a restart, torchrun's store still holds the addresses of the processes that died.
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    store = distributed.PrefixStore(f"attempt-{attempt}", store)  # type: ignore[attr-defined]
    distributed.init_process_group("gloo", None, timeout, world_size, rank, store)
    try:
        processes = Distributed()
        with processes.as_current(), processes.failing_together():
            yield
    finally:
        distributed.destroy_process_group()


@dataclass(frozen=True)
class _Failure:
    """An error in a form that can always be pickled."""

    kind: type[Exception]
    message: str
    frames: str = ""

    @classmethod
    def of(cls, error: Exception, rank: int) -> "_Failure":
        """Convert an error raised in process `rank` to a form that can be sent to other ranks.

        An expected error keeps its type and message. Any other error becomes a `RuntimeError` that
        names the rank, with the traceback as text.
        """
        for kind in _EXPECTED_ERRORS:
            if isinstance(error, kind):
                return cls(kind, str(error))
        what = f"in process {rank}, {type(error).__name__}"
        frames = "".join([f"{what} at:\n", *traceback.format_tb(error.__traceback__)])
        return cls(RuntimeError, f"{what}: {error}", frames)

    def rebuilt(self) -> Exception:
        """Return an exception to raise locally, with the remote traceback in `remote_frames`."""
        error = self.kind(self.message)
        vars(error)["remote_frames"] = self.frames  # apart from the message, which may quote a row
        return error


class Distributed(Runtime):
    """The `Runtime` for several processes under torchrun.

    Every collective operation starts with all ranks exchanging their result or error. So a rank
    that fails can always report the error, whichever operation the other ranks are waiting in.
    """

    def __init__(self) -> None:
        self.rank = distributed.get_rank()
        self.world_size = distributed.get_world_size()
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.local_size = int(os.environ["LOCAL_WORLD_SIZE"])

    def gather(self, work: Callable[[], _Result]) -> list[_Result]:
        """Call `work` on every rank, and return all results by rank, or raise the first error."""
        with self._reporting_errors(), ALONE.as_current():
            result = work()
        return self._exchange(result)

    def once(self, work: Callable[[], _Result]) -> _Result:
        """Call `work` on rank 0 only, and return its result, or raise its error, on every rank."""
        with self._reporting_errors(), ALONE.as_current():
            result: list[Any] = [work() if self.rank == 0 else None]
        self._exchange(None)
        with _communicating():
            distributed.broadcast_object_list(result)
        received: _Result = result[0]
        return received

    def sum_gradients(self, parameters: Sequence[Any]) -> None:
        """Replace each parameter's gradient with the sum of its gradients over all ranks."""
        by_rank = self._exchange([weight.grad is not None for weight in parameters])
        # AdamW skips a weight that has no gradient, so one that no process used must have none.
        used = [
            weight
            for weight, *has_gradient in zip(parameters, *by_rank, strict=True)
            if any(has_gradient)
        ]
        for weight in used:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        with _communicating():
            reductions = [distributed.all_reduce(weight.grad, async_op=True) for weight in used]
            for reduction in reductions:
                reduction.wait()

    def copy_from_first(self, parameters: Sequence[Any]) -> None:
        """Give `parameters` the values that they have on rank 0."""
        self._exchange(None)
        with _communicating():
            copies = [distributed.broadcast(w.detach(), 0, async_op=True) for w in parameters]
            for copy in copies:
                copy.wait()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on every rank an error that any rank raises inside the context."""
        with self._reporting_errors():
            yield
        self._exchange(None)

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Send an error raised inside the context to the other ranks, once, and then raise it."""
        try:
            yield
        except Exception as error:
            if not hasattr(error, "is_shared"):
                with suppress(LostProcessError):
                    self._exchange(_Failure.of(error, self.rank), own=error)
            raise

    def _exchange(self, outcome: Any, own: Exception | None = None) -> list[Any]:
        """Send `outcome` to all ranks, and return every rank's outcome, or raise the first failure.

        Args:
            outcome: This rank's result, or a `_Failure`.
            own: This rank's original exception, which it raises in place of a rebuilt copy.
        """
        outcomes: list[Any] = [None] * self.world_size
        with _communicating():
            distributed.all_gather_object(outcomes, outcome)
        for rank, each in enumerate(outcomes):
            if isinstance(each, _Failure):
                error = own if own and rank == self.rank else each.rebuilt()
                vars(error)["is_shared"] = True
                raise error
        return outcomes


@contextmanager
def _communicating() -> Iterator[None]:
    """Turn a failure to communicate with another rank into a `LostProcessError`."""
    try:
        yield
    except RuntimeError:
        raise LostProcessError(
            "Another of the processes has ended. Run the same command to go on from here, with "
            "any number of them."
        ) from None
