"""What the flows share: their session, and running a stage as a Prefect task."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.states import State
from prefect.utilities.annotations import quote

from pcs_dask.engine.session import Session
from pcs_dask.errors import StorageError
from pcs_dask.options.compute import Compute
from pcs_dask.progress import Reporter

RETRY_DELAYS_SECONDS = [2.0, 10.0]

started: ContextVar[Any] = ContextVar("started", default=None)
"""Lets the command line check the input and start the cluster while Prefect starts."""


@contextmanager
def reuse_or_start[W](options: Compute, start: Callable[[Session], AbstractContextManager[W]]) -> Iterator[W]:
    if work := started.get():
        yield work
        return
    with Session(options, _RunLog()) as session, start(session) as work:
        if not options.dry_run:
            session.cluster()
        yield work


def call_as_task[T](name: str, function: Callable[..., T], /, *arguments: Any) -> T:
    """Every stage resumes where it stopped, so one that meets a transient storage error is simply repeated."""
    retries = {
        "retries": len(RETRY_DELAYS_SECONDS),
        "retry_delay_seconds": RETRY_DELAYS_SECONDS,
        "retry_condition_fn": _is_transient,
    }
    stage: Any = task(name=name, cache_policy=NO_CACHE, persist_result=False, **retries)(function)  # type: ignore[call-overload]
    result: T = stage(*map(quote, arguments))  # Unquoted, Prefect would search every label for futures.
    return result


def _is_transient(_task: Any, _run: Any, state: State[Any]) -> bool:
    error = state.result(raise_on_failure=False)
    return isinstance(error, StorageError) and error.transient


class _RunLog(Reporter):
    def note(self, text: str) -> None:
        get_run_logger().info(text)

    def warn(self, text: str) -> None:
        get_run_logger().warning(text)
