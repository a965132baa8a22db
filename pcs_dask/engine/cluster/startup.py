"""Starting or reaching a cluster: a local one on loopback, a running scheduler, or any cluster class."""

import importlib.metadata
import logging
import pkgutil
import platform
import signal
import tomllib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import dask.config
from distributed import Client, LocalCluster, performance_report

from pcs_dask.engine.cluster import tls
from pcs_dask.engine.cluster.executor import Dask
from pcs_dask.engine.cluster.watchdog import Watchdog
from pcs_dask.errors import InputError, RunError
from pcs_dask.options.compute import Compute
from pcs_dask.progress import Reporter
from pcs_dask.sources.text_files import read_text
from pcs_dask.storage.location import Location, validate_no_credentials
from pcs_dask.text import MIB, parse_seconds, parse_size

LOCAL_CONFIG = {
    # The nanny's own trim threshold of 64 kB makes every chunk buffer fault in afresh, which halves throughput.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 128 * MIB,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 32 * MIB,
    "distributed.scheduler.allowed-failures": 10,
    # It would kill a healthy task that holds the GIL. The watchdog distinguishes that from a stall.
    "distributed.scheduler.worker-ttl": None,
}
LOG_LEVELS = {
    "distributed": logging.WARNING,  # Otherwise a scheduled run's log is mostly worker events.
    "distributed.client": logging.CRITICAL,  # It logs a traceback for a lost scheduler, which becomes a RunError.
}
LOOPBACK_ARGUMENTS = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:8787"}


@contextmanager
def connect(
    options: Compute, workers: int, memory_bytes: int, reporter: Reporter, gpus: Sequence[str] = ()
) -> Iterator[Dask]:
    """With `gpus`, a local cluster has a worker for each, and `workers` counts the threads of them all."""
    timeout_seconds = parse_seconds(options.wait or ("15m" if options.cluster else "1m"))
    tls.install_error_queue_workaround()
    with ExitStack() as stack:
        for name, level in LOG_LEVELS.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        if options.scheduler:
            client = stack.enter_context(_connect_to_scheduler(options.scheduler, timeout_seconds))
        else:
            if options.cluster:
                cluster = _start_named_cluster(options.cluster, stack)
            else:
                cluster = _start_local_cluster(workers, memory_bytes, gpus, stack)
            client = stack.enter_context(Client(cluster, set_as_default=False))
        if client.dashboard_link:
            reporter.note(f"Dask dashboard: {client.dashboard_link}")
        watchdog = stack.enter_context(Watchdog(client, owns_cluster=not options.scheduler))
        executor = Dask(client, watchdog, workers, memory_bytes, timeout_seconds, reporter)
        if options.scheduler or options.cluster:
            _inspect_workers(executor, options)
        if options.performance_report and not gpus:
            stack.enter_context(_record_performance(client, Location.from_path(options.performance_report)))
        yield executor


def get_driver_versions() -> tuple[str, str]:
    """Return the versions of Python and of this package."""
    return platform.python_version(), importlib.metadata.version("pcs-dask")


def _start_local_cluster(workers: int, memory_bytes: int, gpus: Sequence[str], stack: ExitStack) -> Any:
    thread_count = max(workers // len(gpus), 1) if gpus else 1
    stack.enter_context(dask.config.set(LOCAL_CONFIG))
    with _block_sigint(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Port 8787 is already in use")
        cluster = LocalCluster(
            n_workers=0 if gpus else workers,
            threads_per_worker=thread_count,
            memory_limit=0 if gpus else memory_bytes,  # The CUDA libraries alone may exceed a core's share.
            security=True,  # Temporary TLS credentials: other users of the machine can connect to loopback.
            preload=[tls.__name__],
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
            **LOOPBACK_ARGUMENTS,
        )
        stack.enter_context(cluster)
        for index, gpu in enumerate(gpus):
            options = cluster.new_spec["options"] | {"env": {"CUDA_VISIBLE_DEVICES": gpu}}
            cluster.worker_spec[index] = cluster.new_spec | {"options": options}
        if gpus:
            cluster.scale(len(gpus))
            cluster.wait_for_workers(len(gpus), timeout=300)
        return cluster


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Defer Ctrl-C. Threads started meanwhile, and their processes, inherit the mask and so never receive it."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _start_named_cluster(file: str, stack: ExitStack) -> Any:
    """Start the cluster that a file describes. Only its path is an option, so its arguments are never stored."""
    try:
        section = tomllib.loads(read_text(Location.from_path(file)))["cluster"]
        factory = pkgutil.resolve_name(section["class"])
    except KeyError, TypeError, tomllib.TOMLDecodeError:
        raise InputError(f'{file} needs a [cluster] table with a key such as class = "coiled.Cluster".') from None
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import the cluster class that {file} names: {error}") from None
    if unknown := sorted(section.keys() - {"class", "arguments", "scale", "adapt"}):
        raise InputError(f"[cluster] in {file} has the key {unknown[0]!r}; it takes class, arguments, scale and adapt.")
    arguments = section.get("arguments", {})
    if is_local := factory is LocalCluster:
        arguments = LOOPBACK_ARGUMENTS | ({} if "protocol" in arguments else {"security": True}) | arguments
    try:
        with _block_sigint() if is_local else nullcontext():
            cluster = stack.enter_context(factory(**arguments))
    except (TypeError, ValueError) as error:
        raise InputError(f"{section['class']} does not accept the arguments in {file}: {error}") from None
    if "adapt" in section:
        cluster.adapt(**section["adapt"])
    elif "scale" in section:
        cluster.scale(section["scale"])
    return cluster


def _connect_to_scheduler(address: str, timeout_seconds: float) -> Client:
    validate_no_credentials(address if "://" in address else f"tcp://{address}")
    try:
        return Client(address, timeout=min(timeout_seconds, 30), set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise RunError(f"cannot reach a Dask scheduler at {address}: {error}") from None


def _validate_worker_versions(executor: Dask) -> None:
    """Only functions of the standard library are sent, since a worker may lack this package."""
    python_version, package_version = get_driver_versions()
    for address, result in executor.run_on_workers(platform.python_version).items():
        if str(result).split(".")[:2] != python_version.split(".")[:2]:
            raise RunError(
                f"the worker {address} runs Python {result}, and this is Python {python_version}. "
                "Use the same minor version there."
            )
    for address, result in executor.run_on_workers(importlib.metadata.version, "pcs-dask").items():
        if result != package_version:
            installed = f"pcs-dask {result}" if isinstance(result, str) else "no pcs-dask"
            raise RunError(
                f"the worker {address} has {installed}, and this is {package_version}. Install the same version there."
            )


def _inspect_workers(executor: Dask, options: Compute) -> None:
    """Check the workers' versions, and plan for the smallest of them."""
    first_task = executor.client.submit(int, pure=False)  # Makes an adaptive cluster start a worker, and keep it.
    executor.wait(first_task)
    _validate_worker_versions(executor)
    if executor.client.scheduler.address.startswith("tls://"):
        with suppress(Exception):  # The scheduler need not have this package.
            executor.client.run_on_scheduler(tls.dask_setup, None)
    workers = executor.client.scheduler_info(n_workers=-1)["workers"].values()
    executor.workers = max(sum(worker["nthreads"] for worker in workers), 1)
    limits = [(parse_size(options.memory) if options.memory else w["memory_limit"]) // w["nthreads"] for w in workers]
    executor.memory_bytes = min(filter(None, limits), default=executor.memory_bytes)


@contextmanager
def _record_performance(client: Client, target: Location) -> Iterator[None]:
    with client.as_current(), performance_report(target.url, mode="inline"):
        yield
