"""Bounded maps and tree reductions, written once over a backend that can submit a task."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import reduce
from typing import Any

from threadpoolctl import threadpool_limits

from pcs_dask.progress import Reporter

FAN_IN = 8

type Handle = Any
"""A task's result, which stays where it was computed. As an argument of a task, it arrives as its value."""


class Executor(ABC):
    """A task is function(item, *shared), with a tuple item spread out. The dashboard shows its `name`."""

    def __init__(self, workers: int, memory_bytes: int, reporter: Reporter) -> None:
        self.workers = workers
        self.memory_bytes = memory_bytes
        self.reporter = reporter

    @abstractmethod
    def submit(self, name: str, function: Callable[..., Any], *arguments: Any) -> Handle: ...

    @abstractmethod
    def wait(self, handle: Handle) -> None:
        """Return once the task is done; raise its error if it failed."""

    @abstractmethod
    def abandon(self, handles: Sequence[Handle]) -> None: ...

    def fetch(self, handle: Handle) -> Any:
        self.wait(handle)
        return handle.result()

    def share(self, name: str, value: Any) -> Handle:
        """Send a value to the workers once. It survives the loss of the workers that hold it."""
        return self.submit(name, _identity, value)

    def hold(self, name: str, function: Callable[..., Any], items: Iterable[Any], *shared: Any) -> list[Handle]:
        """Compute a result for each item and leave it on the workers."""
        return list(self._run_bounded(name, function, items, shared))

    def map[T](self, name: str, function: Callable[..., T], items: Iterable[Any], *shared: Any) -> Generator[T]:
        """Yield each item's result, in order."""
        with closing(self._run_bounded(name, function, items, shared)) as handles:
            yield from map(self.fetch, handles)

    def reduce[T](
        self, name: str, function: Callable[..., T], combine: Callable[[T, T], T], items: Iterable[Any], *shared: Any
    ) -> T:
        """Combine the items' results on the workers, in a tree whose shape depends on their number alone."""
        levels: list[list[Handle]] = []
        for handle in self._run_bounded(name, function, items, shared):
            carry = handle
            for level in levels:
                level.append(carry)
                if len(level) < FAN_IN:
                    break
                carry = self.submit(f"{name}-combine", _fold, combine, *level)
                level.clear()
            else:
                levels.append([carry])
        remaining = [handle for level in reversed(levels) for handle in level]
        total: T = self.fetch(
            self.submit(f"{name}-combine", _fold, combine, *remaining) if remaining[1:] else remaining[0]
        )
        return total

    @contextmanager
    def track_progress[S: Sized](self, label: str, parts: Sequence[S]) -> Iterator[Iterator[S]]:
        """Show a bar that follows `parts` as they are handed to the workers."""
        with self.reporter.bar(label, sum(map(len, parts))) as advance:

            def count_parts() -> Iterator[S]:
                for part in parts:
                    yield part
                    advance(len(part))

            yield count_parts()

    def _run_bounded(
        self, name: str, function: Callable[..., Any], items: Iterable[Any], shared: tuple[Any, ...]
    ) -> Generator[Handle]:
        """Yield finished handles in order. Few tasks are in flight, whatever the number of items."""
        in_flight: deque[Handle] = deque()
        try:
            for item in items:
                in_flight.append(self.submit(name, function, *(item if type(item) is tuple else (item,)), *shared))
                while len(in_flight) > self.window:
                    self.wait(in_flight[0])
                    yield in_flight.popleft()
            while in_flight:
                self.wait(in_flight[0])
                yield in_flight.popleft()
        finally:
            self.abandon(in_flight)

    @property
    def window(self) -> int:
        return 4 * self.workers


class Threads(Executor):
    """Runs tasks in this process. The kernels release the GIL, so small jobs need no cluster."""

    def __init__(self, pool: ThreadPoolExecutor, workers: int, memory_bytes: int, reporter: Reporter) -> None:
        super().__init__(workers, memory_bytes, reporter)
        self._pool = pool

    def submit(self, name: str, function: Callable[..., Any], *arguments: Any) -> Handle:  # noqa: ARG002
        # The pool starts tasks in order, so a task never waits for one that has not started.
        return self._pool.submit(lambda: function(*(a.result() if isinstance(a, Future) else a for a in arguments)))

    def wait(self, handle: Handle) -> None:
        handle.result()

    def abandon(self, handles: Sequence[Handle]) -> None:
        for running in [handle for handle in handles if not handle.cancel()]:
            running.exception()


@contextmanager
def threads(workers: int, memory_bytes: int, reporter: Reporter) -> Iterator[Threads]:
    # With one BLAS thread a task, sums are rounded the same way whatever the number of workers.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(workers, "pcs-dask") as pool:
        yield Threads(pool, workers, memory_bytes, reporter)


def _identity(value: Any) -> Any:
    return value


def _fold(combine: Callable[[Any, Any], Any], *values: Any) -> Any:
    return reduce(combine, values)
