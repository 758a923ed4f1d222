"""How the processes of one command work together. Usually there is only one.

Under torchrun, every rank runs the same code on a full copy of the model. Ranks differ only inside
`gather`, where each computes a part, and inside `once`, where only rank 0 works.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from itertools import islice
from typing import Any, ParamSpec, TypeVar

from curlora.progress import Advance, ignore

_Arguments = ParamSpec("_Arguments")
_Part = TypeVar("_Part")
_Result = TypeVar("_Result")


class Runtime:
    """Collective operations for a single process. `Distributed` overrides them for torchrun."""

    rank = 0
    world_size = 1
    # The rank and the number of processes, counting only those on this machine.
    local_rank = 0
    local_size = 1

    def gather(self, work: Callable[[], _Result]) -> list[_Result]:
        """Call `work` on every rank, and return the list of all ranks' results on each.

        If `work` fails on any rank, the first error is raised on all ranks.
        """
        return [work()]

    def once(self, work: Callable[[], _Result]) -> _Result:
        """Call `work` on rank 0 only, and return its result, or raise its error, on every rank."""
        return work()

    def sum_gradients(self, parameters: Sequence[Any]) -> None:
        """Replace the gradients of `parameters` by their sum over all ranks (an all-reduce)."""

    def copy_from_first(self, parameters: Sequence[Any]) -> None:
        """Give `parameters` the values that they have on rank 0 (a broadcast)."""

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise on every rank any error that occurs on one rank inside the context."""
        yield

    def any(self, flag: bool) -> bool:
        """Return whether `flag` is set in any process."""
        return any(self.gather(lambda: flag))

    def share(
        self,
        work: Callable[[_Part], _Result],
        parts: Iterable[_Part],
        advance: Advance = ignore,
        size: Callable[[Any], int] = len,
    ) -> list[_Result]:
        """Split `parts` round-robin over the ranks, and return all results, in order, on each.

        Args:
            work: Computes the result of one part.
            parts: The pieces of work, such as batches. They must be the same on every rank.
            advance: Called after each round with the total size of all ranks' parts in that round,
                which assumes that the ranks work equally fast.
            size: Returns how many units of progress a part counts for.
        """
        count = self.world_size

        def work_on_this_rank() -> list[_Result]:
            results: list[_Result] = []
            remaining = iter(parts)
            while round_parts := list(islice(remaining, count)):
                if self.rank < len(round_parts):  # the last round may be short
                    results.append(work(round_parts[self.rank]))
                advance(sum(map(size, round_parts)))
            return results

        by_rank = self.gather(work_on_this_rank)
        return [by_rank[n % count][n // count] for n in range(sum(map(len, by_rank)))]

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Make `runtime()` return this object inside the context."""
        before = _current.set(self)
        try:
            yield
        finally:
            _current.reset(before)


ALONE = Runtime()
_current = ContextVar("runtime", default=ALONE)


def runtime() -> Runtime:
    """Return the current `Runtime`, which is a single process unless `as_current` set another."""
    return _current.get()


def in_first_process(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate `function` so that it runs only on rank 0, and every rank gets the result.

    Use this on functions that read or write the run folder.
    """

    @wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        return runtime().once(partial(function, *arguments, **options))

    return call
