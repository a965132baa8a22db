"""Workers that stall or die, on the default cluster. The watchdog's timeouts are shortened."""

import asyncio
import ctypes
import os
import signal
import socket
import ssl
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from distributed import Security
from tornado.iostream import SSLIOStream

from pcs_dask import Job
from pcs_dask.engine.cluster import watchdog
from pcs_dask.engine.cluster.tls import install_error_queue_workaround
from pcs_dask.engine.session import Session
from pcs_dask.errors import RunError
from pcs_dask.progress import Reporter
from processes import wait_until


class RecordingReporter(Reporter):
    def __init__(self):
        self.warnings = []

    def warn(self, text):
        self.warnings.append(text)


@pytest.fixture
def executor(monkeypatch):
    for name, seconds in (("POLL", 0.5), ("PAUSED_TIMEOUT", 1.5), ("INACTIVE_TIMEOUT", 3)):
        monkeypatch.setattr(watchdog, f"{name}_SECONDS", seconds)
    with Session(Job(workers=1, memory="500MB"), RecordingReporter()) as session:
        yield session.cluster()


@pytest.mark.servers
def test_a_stopped_worker_is_replaced_and_gets_a_large_shared_value_again(executor):
    values = np.arange(2_000_000)
    with warnings.catch_warnings(action="error", category=UserWarning):  # Dask warns about a large graph.
        shared = executor.share("values", values)
        assert executor.fetch(executor.submit("sum", np.sum, values)) == values.sum()
    assert executor.fetch(executor.submit("sum", np.sum, shared)) == values.sum()
    ((address, pid),) = executor.run_on_workers(os.getpid).items()
    os.kill(pid, signal.SIGSTOP)
    assert executor.fetch(executor.submit("max", np.max, shared)) == values.max()
    (warning,) = executor.reporter.warnings
    assert address in warning
    assert "--memory" in warning
    key, metadata = shared.key, executor.client.cluster.scheduler.task_metadata
    assert key in metadata
    del shared
    wait_until(lambda: key not in metadata)


@pytest.mark.servers
def test_slow_tasks_survive_and_a_worker_that_keeps_pausing_is_an_error(executor):
    def hold_gil(seconds):
        start = time.monotonic()
        sum(range(10**7))
        sum(range(int(10**7 * seconds / (time.monotonic() - start))))  # One call in C, without a heartbeat.

    def leak_memory(seconds):
        """Stay between the thresholds for pausing and for terminating."""
        size = 435_000_000 - psutil.Process().memory_info().rss
        ctypes.leaked = b"x" * size
        time.sleep(seconds)

    executor.fetch(executor.submit("busy", hold_gil, 4))
    leak = executor.submit("leak", leak_memory, 3)
    executor.wait(leak)
    assert executor.reporter.warnings == []
    # Each new worker recomputes `leak`, and pauses again.
    with pytest.raises(RunError, match=r"worker tls://127.0.0.1:\d+ has been paused .* raise --memory"):
        executor.fetch(executor.submit("dependent", str, leak))
    assert len(executor.reporter.warnings) == 1


def test_a_failed_tls_write_does_not_break_a_healthy_connection():
    security = Security.temporary()
    server_context = security.get_listen_args("scheduler")["ssl_context"]
    client_context = security.get_connection_args("client")["ssl_context"]

    def connect_pair():
        with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
            accepted = pool.submit(lambda: server_context.wrap_socket(listener.accept()[0], server_side=True))
            client = client_context.wrap_socket(socket.create_connection(listener.getsockname()))
            return accepted.result(), client

    async def write_until_closed(connection):
        stream = SSLIOStream(connection)
        with pytest.raises(OSError, match="closed"):  # noqa: PT012
            while True:
                await stream.write(b"x" * 1000)

    install_error_queue_workaround()
    (broken, dead_peer), (healthy, live_peer) = connect_pair(), connect_pair()
    with healthy, live_peer:
        dead_peer.close()
        asyncio.run(write_until_closed(broken))
        healthy.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)
