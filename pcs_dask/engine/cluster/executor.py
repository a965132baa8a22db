"""The executor whose tasks run on a Dask cluster."""

import asyncio
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from distributed import Client, KilledWorker
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError
from distributed.protocol.pickle import dumps

from pcs_dask.engine.cluster.watchdog import Watchdog
from pcs_dask.engine.cluster.worker import get_peak_bytes, load_shared_value, run_task
from pcs_dask.engine.executor import Executor, Handle
from pcs_dask.errors import RunError
from pcs_dask.progress import Reporter
from pcs_dask.text import MIB, format_size

MAX_INLINE_BYTES = 4 * MIB
"""A larger value is sent outside the task graph. Dask warns about a graph of 10 MB."""

FRAME_BYTES = 64 * MIB
"""A shared value is split, since msgpack limits the size of one string."""


class Dask(Executor):
    def __init__(
        self,
        client: Client,
        watchdog: Watchdog,
        workers: int,
        memory_bytes: int,
        timeout_seconds: float,
        reporter: Reporter,
    ) -> None:
        super().__init__(workers, memory_bytes, reporter)
        self.client: Any = client
        self._watchdog, self._timeout_seconds = watchdog, timeout_seconds

    def submit(self, name: str, function: Callable[..., Any], *arguments: Any) -> Handle:
        inline = [self.share(f"{name}-input", value) if _is_large_array(value) else value for value in arguments]
        with self._translate_errors():
            return self.client.submit(run_task, function, *inline, key=_make_key(name))

    def share(self, name: str, value: Any) -> Handle:
        """A large value is stored as the metadata of the task that loads it.

        Scattered data would be lost with its workers. Metadata stays on the scheduler exactly as long as the task can
        be needed again, and is deleted with it, also after the driver is killed.
        """
        data, key = dumps(value), _make_key(name)
        with self._translate_errors():
            if len(data) <= MAX_INLINE_BYTES:
                return self.client.submit(run_task, pickle.loads, data, key=key)
            self.client.set_metadata(key, [data[at : at + FRAME_BYTES] for at in range(0, len(data), FRAME_BYTES)])
            return self.client.submit(run_task, partial(load_shared_value, key), key=key)

    def wait(self, handle: Handle) -> None:
        deadline = time.monotonic() + self._timeout_seconds
        finished = threading.Event()
        if was_pending := not handle.done():
            handle.add_done_callback(lambda _: finished.set())
        while not handle.done() and not finished.wait(timeout=0.5):
            self._check_watchdog()
            if self._watchdog.thread_count:
                self.workers = max(self.workers, self._watchdog.thread_count)
                deadline = time.monotonic() + self._timeout_seconds
            elif time.monotonic() > deadline and not self.client.nthreads():
                raise self._make_no_workers_error()
        self._check_watchdog()
        if was_pending:
            self._watchdog.record_progress()
        if handle.status in ("error", "cancelled"):
            with self._translate_errors():
                handle.result()

    def fetch(self, handle: Handle) -> Any:
        self.wait(handle)
        # If the worker is lost now, the transfer waits for a recomputation, so the watchdog is checked meanwhile.
        transfer = asyncio.run_coroutine_threadsafe(_gather_result(self.client, handle), self.client.loop.asyncio_loop)
        while not wait([transfer], timeout=0.5).done:
            self.wait(handle)
        with self._translate_errors():
            return transfer.result()

    def abandon(self, handles: Sequence[Handle]) -> None:
        if handles:
            with suppress(Exception):  # The scheduler may be what failed.
                self.client.sync(self.client.cancel, list(handles), callback_timeout=10)

    def run_on_workers(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """Return the result, or the error, of each worker that stays connected."""
        with self._translate_errors():
            results = self.client.run(function, *arguments, on_error="return")
            if any(isinstance(result, OSError) for result in results.values()):
                connected = self.client.nthreads()
                results = {address: result for address, result in results.items() if address in connected}
        self._check_watchdog()
        return dict(results)

    def get_peak_bytes(self, seconds: float) -> int | None:
        peaks = self.run_on_workers(get_peak_bytes, seconds).values()
        return max((peak for peak in peaks if isinstance(peak, int)), default=None)

    def _check_watchdog(self) -> None:
        while self._watchdog.warnings:
            self.reporter.warn(self._watchdog.warnings.pop(0))
        if self._watchdog.failure:
            raise RunError(self._watchdog.failure)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker as error:
            raise RunError(
                f"workers kept dying on the task {error.task}, last {error.last_worker.address}. With "
                f"{format_size(self.memory_bytes)} each they may lack memory; raise --memory and repeat the command, "
                "which resumes."
            ) from None
        except (CancelledError, ClosedClientError, CommClosedError) as error:
            raise RunError(
                f"the Dask scheduler cancelled the work or disconnected ({type(error).__name__}). "
                "Repeat the command once it is running; it resumes."
            ) from None

    def _make_no_workers_error(self) -> RunError:
        address = self.client.scheduler.address if self.client.scheduler else "the scheduler"
        return RunError(
            f"{address} has had no workers for {self._timeout_seconds:.0f} s. Start some, or raise --wait. "
            "If they exit at start-up, raise --memory."
        )


async def _gather_result(client: Client, handle: Handle) -> Any:
    return await client.gather(handle, asynchronous=True)


def _make_key(name: str) -> str:
    """Return a unique key: equal arguments do not mean equal data on a cluster that outlives the run."""
    return f"{name}-{uuid.uuid4().hex}"


def _is_large_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.nbytes > MAX_INLINE_BYTES
