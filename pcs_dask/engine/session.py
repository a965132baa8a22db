"""The resources of one command: threads for a small job, and a Dask cluster once a job is worth starting one."""

from __future__ import annotations

import os
import secrets
import tempfile
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from threadpoolctl import threadpool_limits

from pcs_dask.devices import GPU_THREADS_PER_CORE, list_gpus, resolve_device
from pcs_dask.engine.executor import Executor, threads
from pcs_dask.errors import InputError, StorageError
from pcs_dask.options.compute import Compute
from pcs_dask.progress import Reporter, SilentReporter
from pcs_dask.storage.location import Location
from pcs_dask.storage.scratch import delete_orphaned_scratch, get_scratch_prefix
from pcs_dask.text import GIB, MIB, parse_size

if TYPE_CHECKING:
    from pcs_dask.engine.cluster.executor import Dask

CLUSTER_WORTH_BYTES = 512 * GIB
"""Divided by the workers: on a few cores threads keep up with processes, and on many the GIL holds them back."""

SIZED_CLUSTER_WORTH_BYTES = 256 * MIB
"""The same where the user has sized the cluster, and so expects one."""


def get_default_resources(workers: int | None = None, memory: str | None = None) -> tuple[int, int]:
    """Return the workers and the memory for each that this machine, or its container, allows."""
    import psutil
    from dask.system import CPU_COUNT

    total = psutil.virtual_memory().total
    if (limit := Location("/sys/fs/cgroup/memory.max").read_if_present()) and limit.strip().isdigit():
        total = min(total, int(limit))
    requested = parse_size(memory) if memory else None
    workers = workers or max(min(CPU_COUNT, (total - GIB) // (requested or GIB)), 1)
    return workers, requested or min(total // (workers + 1), 4 * GIB)


class Session:
    def __init__(self, options: Compute | None = None, reporter: Reporter | None = None) -> None:
        self.options = options or Compute()
        self.reporter = reporter or Reporter()
        self.staged: dict[Any, Any] = {}
        """The copies in `scratch`."""
        self._stack = ExitStack()
        self._cluster: Dask | None = None
        self._accessible: set[Location] = set()

    def __enter__(self) -> Self:
        if self.options.device == "cuda" and not self.is_remote:
            resolve_device("cuda")  # Fails before any output is touched.
        self._stack.enter_context(threadpool_limits(1, "blas"))
        if not self.options.dry_run:
            delete_orphaned_scratch()
            if self.options.scratch:
                delete_orphaned_scratch(Location.from_path(self.options.scratch))
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def without_reports(self) -> Session:
        """Return a view of this session for work that repeats what has been reported already."""
        return _SilencedSession(self)

    @property
    def is_remote(self) -> bool:
        return bool(self.options.scheduler or self.options.cluster)

    @property
    def memory_bytes(self) -> int:
        """What one task may use."""
        return self.cluster().memory_bytes if self.is_remote and not self.options.dry_run else self._local_resources[1]

    def cluster(self) -> Dask:
        if self._cluster is None:
            from pcs_dask.engine.cluster.startup import connect

            self._cluster = self._stack.enter_context(connect(self.options, *self._local_resources, self.reporter))
        return self._cluster

    def executor(self, work_bytes: int, *required: Location, uses_gpu: bool = False) -> Executor:
        """Return where to run this much work. The workers must be able to read each of `required`."""
        if uses_gpu and not self.is_remote:
            return self._gpu_executor
        sized = self.options.workers or self.options.memory
        worth = SIZED_CLUSTER_WORTH_BYTES if sized else CLUSTER_WORTH_BYTES // self._local_resources[0]
        if not (self._cluster or self.is_remote or self.options.performance_report or work_bytes >= worth):
            return self._threads
        for location in set(required) - self._accessible:
            self._validate_access(location)
        return self.cluster()

    def get_peak_bytes(self, seconds: float) -> int | None:
        """Return the most memory that a worker has held in the last `seconds`; None without a cluster."""
        return self._cluster.get_peak_bytes(seconds) if self._cluster else None

    @cached_property
    def scratch(self) -> Location:
        """A directory that all the workers share, and that is deleted at the end."""
        if self.is_remote and not self.options.scratch:
            raise InputError(
                "this array must be copied into rows first. Pass --scratch URL, a directory that all workers share."
            )
        parent = Location.from_path(self.options.scratch or tempfile.gettempdir())
        directory = parent / f"{get_scratch_prefix()}{secrets.token_hex(8)}"
        if directory.is_local:
            os.makedirs(directory.url, 0o777 if self.options.scratch else 0o700)  # noqa: PTH103
        self._stack.callback(_delete_scratch, directory)
        return directory

    @cached_property
    def _local_resources(self) -> tuple[int, int]:
        return get_default_resources(self.options.workers, self.options.memory)

    @cached_property
    def _threads(self) -> Executor:
        return self._stack.enter_context(threads(*self._local_resources, self.reporter))

    @cached_property
    def _gpu_executor(self) -> Executor:
        """One process for each GPU, whose threads decode images for it. With one GPU, that is this process."""
        (workers, memory_bytes), gpus = self._local_resources, list_gpus()
        thread_count = GPU_THREADS_PER_CORE * workers
        if len(gpus) <= 1:
            return self._stack.enter_context(threads(thread_count, memory_bytes, self.reporter))
        from pcs_dask.engine.cluster.startup import connect

        return self._stack.enter_context(connect(self.options, thread_count, memory_bytes, self.reporter, gpus))

    def _validate_access(self, location: Location) -> None:
        for address, result in self.cluster().run_on_workers(_exists, location).items():
            if isinstance(result, StorageError):
                raise StorageError(f"on the worker {address}: {result}", result.transient)
            if result is not True:
                cause = f"{type(result).__name__}: {result}" if result else "it finds nothing there"
                raise InputError(
                    f"the worker {address} cannot read {location} ({cause}). Use storage that every worker shares, "
                    "and give each worker its own credentials."
                )
        self._accessible.add(location)


class _SilencedSession(Session):
    def __init__(self, session: Session) -> None:
        self.reporter, self._session = SilentReporter(), session

    def __getattribute__(self, name: str) -> Any:
        own = super().__getattribute__
        return own(name) if name == "reporter" else getattr(own("_session"), name)


def _exists(location: Location) -> bool:
    return bool(location.get_entry() or location.list_names())


def _delete_scratch(directory: Location) -> None:
    with suppress(StorageError):  # It would hide the run's own error, and a later run deletes the directory.
        directory.delete_tree()
