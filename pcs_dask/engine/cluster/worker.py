"""The functions that run on a worker or its nanny."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import psutil
from distributed import get_worker
from distributed.utils import sync
from threadpoolctl import threadpool_limits

from pcs_dask.arrays import align_array
from pcs_dask.engine.cluster.tls import install_error_queue_workaround
from pcs_dask.errors import InputError, RunError


def run_task(function: Callable[..., Any], *arguments: Any) -> Any:
    _prepare_process()
    try:
        return function(*(align_array(value) if isinstance(value, np.ndarray) else value for value in arguments))
    except (InputError, RunError) as error:
        error.__cause__ = error.__context__ = None  # If Dask cannot pickle these, it loses the error's type.
        raise


def load_shared_value(key: str) -> Any:
    """Return the value that `Dask.share` stored on the scheduler."""
    worker = get_worker()
    return pickle.loads(b"".join(sync(worker.loop, worker.scheduler.get_metadata, keys=[key])))


def get_peak_bytes(seconds: float, dask_worker: Any) -> int:
    """Return the peak of the last `seconds`, from the samples that a worker takes twice a second."""
    latest, samples = dask_worker.monitor.update(), dask_worker.monitor.quantities
    history = zip(samples["time"], samples["memory"], strict=True)
    return int(max(memory for sample_time, memory in history if sample_time >= latest["time"] - seconds))


def get_activity_counters(dask_worker: Any) -> list[float]:
    """Return the CPU time and I/O counts of a nanny's worker. A task that holds the GIL still advances them."""
    process = psutil.Process(dask_worker.pid)
    counters = list(process.cpu_times())
    with suppress(AttributeError, psutil.Error):  # macOS has no I/O counters.
        counters += process.io_counters()
    return counters


@cache
def _prepare_process() -> None:
    threadpool_limits(1, "blas")
    install_error_queue_workaround()
