"""Detection and recovery of stalled workers, which Dask gives up only after five minutes, or never."""

import threading
import time
import uuid
from dataclasses import dataclass
from typing import Any, Self

from distributed import Client

from pcs_dask.engine.cluster.worker import get_activity_counters
from pcs_dask.text import format_size

POLL_SECONDS = 2.0
REQUEST_TIMEOUT_SECONDS = 10.0

PAUSED_TIMEOUT_SECONDS = 15.0
"""For a worker that is paused for memory and executes no task, so that nothing will free its memory."""

INACTIVE_TIMEOUT_SECONDS = 25.0
"""For a worker without heartbeats whose nanny sees no CPU time or I/O."""

SILENT_TIMEOUT_SECONDS = 55.0
"""For a scheduler that does not answer, and for a worker without heartbeats that has no nanny to inspect it."""

type WorkerInfo = dict[str, Any]


@dataclass
class _WorkerState:
    """Durations are sums of poll intervals, so that a suspended driver does not count its own pause."""

    last_heartbeat: float = 0
    activity_counters: list[float] | None = None
    silent_seconds: float = 0
    paused_seconds: float = 0


class Watchdog:
    """Polls the scheduler from a thread, since any call of the driver can block on a stalled worker.

    A stalled worker is restarted, or removed if it has no nanny, and Dask reschedules its tasks. `failure` is set if
    no worker would remain, or if the same worker stalls again before any awaited task has finished.
    """

    def __init__(self, client: Client, owns_cluster: bool) -> None:
        self.failure: str | None = None
        self.warnings: list[str] = []
        """For the driver's thread to report: a Prefect run's logger is not available on other threads."""
        self.thread_count = 0
        """The threads of the workers that the scheduler had at the last poll."""
        self._client, self._owns_cluster = client, owns_cluster
        self._states: dict[str, _WorkerState] = {}
        self._restarted_names: set[Any] = set()
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._poll_until_stopped, name="pcs-dask-watchdog", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stopped.set()

    def record_progress(self) -> None:
        self._restarted_names.clear()

    def _poll_until_stopped(self) -> None:
        unanswered_seconds = 0.0
        while not self._stopped.wait(POLL_SECONDS):
            start = time.monotonic()
            try:
                self._inspect_workers(self._call_scheduler("identity", n_workers=-1)["workers"])
                unanswered_seconds = 0
            except Exception:  # A closed client raises many types.
                unanswered_seconds += POLL_SECONDS + min(time.monotonic() - start, REQUEST_TIMEOUT_SECONDS)
                if unanswered_seconds >= SILENT_TIMEOUT_SECONDS:
                    self.failure = f"the Dask scheduler has not answered for {unanswered_seconds:.0f} s."

    def _inspect_workers(self, workers: dict[str, WorkerInfo]) -> None:
        self.thread_count = sum(info["nthreads"] for info in workers.values())
        self._states = {address: self._states.get(address, _WorkerState()) for address in workers}
        stalls = {address: stall for address, info in workers.items() if (stall := self._detect_stall(address, info))}
        has_other_workers = len(stalls) < len(workers)
        for address, stall in stalls.items():
            info = workers[address]
            if not self._owns_cluster and has_other_workers and _is_paused_without_tasks(info):
                continue  # It blocks nothing, and its memory may hold another user's data.
            limit = f"Its memory limit is {format_size(info['memory_limit'])}; " if info["memory_limit"] else ""
            problem = f"the worker {address} {stall}"
            is_fatal = info["name"] in self._restarted_names or not (info["nanny"] or has_other_workers)
            if is_fatal:
                self.failure = f"{problem}. {limit}raise --memory and repeat the command, which resumes."
            else:
                self.warnings.append(f"{problem}, so its tasks are retried. {limit}if this recurs, raise --memory.")
            if not (is_fatal and info["status"] == "paused"):  # A silent worker can block other calls until removed.
                self._restart_worker(address, info)

    def _detect_stall(self, address: str, info: WorkerInfo) -> str | None:
        state, task_counts = self._states[address], info["metrics"].get("task_counts", {})
        is_executing = task_counts.get("executing") or task_counts.get("long-running")
        state.paused_seconds = state.paused_seconds + POLL_SECONDS if info["status"] == "paused" else 0
        if is_executing:
            state.paused_seconds = 0
        if info["last_seen"] != state.last_heartbeat:
            state.last_heartbeat, state.silent_seconds = info["last_seen"], 0
        else:
            state.silent_seconds += POLL_SECONDS
        if info["nanny"] and state.silent_seconds >= INACTIVE_TIMEOUT_SECONDS / 3 and self._is_active(address):
            state.silent_seconds = INACTIVE_TIMEOUT_SECONDS / 3
        if state.paused_seconds >= PAUSED_TIMEOUT_SECONDS:
            return f"has been paused for lack of memory for {state.paused_seconds:.0f} s"
        if state.silent_seconds >= (INACTIVE_TIMEOUT_SECONDS if info["nanny"] else SILENT_TIMEOUT_SECONDS):
            return "has stopped responding"
        return None

    def _is_active(self, address: str) -> bool:
        """Whether the worker's process has computed or done I/O since the last call."""
        state = self._states[address]
        try:
            counters = self._client.run(
                get_activity_counters, nanny=True, workers=[address], callback_timeout=POLL_SECONDS
            )[address]
        except Exception:  # The nanny has stalled too, or its host is unreachable.
            return False
        previous_counters, state.activity_counters = state.activity_counters, counters
        return bool(counters != previous_counters)

    def _restart_worker(self, address: str, info: WorkerInfo) -> None:
        self._restarted_names.add(info["name"])
        self._states[address] = _WorkerState()
        self._call_scheduler(
            "restart_workers",
            workers=[address],
            timeout=REQUEST_TIMEOUT_SECONDS / 2,
            wait_for_workers=False,
            on_error="return",
            stimulus_id=f"pcs-dask-stalled-{uuid.uuid4().hex}",
        )

    def _call_scheduler(self, operation: str, **arguments: Any) -> Any:
        request = getattr(self._client.scheduler, operation)
        return self._client.sync(request, callback_timeout=REQUEST_TIMEOUT_SECONDS, **arguments)


def _is_paused_without_tasks(info: WorkerInfo) -> bool:
    task_counts = info["metrics"].get("task_counts", {})
    return info["status"] == "paused" and not any(map(task_counts.get, ("ready", "waiting", "constrained")))
