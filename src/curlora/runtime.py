"""How the processes of one command work together. Usually there is only one.

Under torchrun, every process runs the same code on its own copy of the model. They differ only
inside `gather`, where each does its own part, and inside `once`, where the first acts for all.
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
    """One process alone. `Distributed` overrides it for several."""

    rank, world_size = 0, 1
    local_rank, local_size = 0, 1  # the same, among the processes on this machine

    def gather(self, work: Callable[[], _Result]) -> list[_Result]:
        """Call `work` in every process, and give each the results of all, or the first error."""
        return [work()]

    def once(self, work: Callable[[], _Result]) -> _Result:
        """Call `work` in the first process, and give each its result, or its error."""
        return work()

    def sum_gradients(self, parameters: Sequence[Any]) -> None:
        """Give each process the sum of all processes' gradients."""

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Raise in every process an error that any one of them meets inside the context."""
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
        """Deal `parts` out to the processes, and give each the results of all, in order.

        Args:
            work: Computes one part's result.
            parts: The same in every process.
            advance: Called with how much all processes have finished, if they keep pace.
            size: Says how much a part counts for.
        """
        count = self.world_size

        def own() -> list[_Result]:
            results, remaining = list[_Result](), iter(parts)
            while one_each := list(islice(remaining, count)):
                results += map(work, one_each[self.rank : self.rank + 1])
                advance(sum(map(size, one_each)))
            return results

        by_rank = self.gather(own)
        return [by_rank[n % count][n // count] for n in range(sum(map(len, by_rank)))]

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Make this what `runtime` returns inside the context."""
        before = _current.set(self)
        try:
            yield
        finally:
            _current.reset(before)


ALONE = Runtime()
_current = ContextVar("runtime", default=ALONE)


def runtime() -> Runtime:
    """Return the processes that share the work at hand."""
    return _current.get()


def in_first_process(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a function that reads or writes the run folder, so that it runs `once`."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        return runtime().once(partial(function, *arguments, **options))

    return call
