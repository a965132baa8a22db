"""One writer for each output: an OS lock locally, a renewed lease on object stores and where `flock` is missing."""

import errno
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pcs_dask.errors import InputError, RunError, StorageError
from pcs_dask.progress import Reporter
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import format_current_time

RELEASED = b"released"
FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@dataclass(frozen=True)
class Lease:
    """The right to write. Tasks can outlive a killed driver, so each checks it before it writes."""

    key: Location
    token: bytes

    def check(self) -> None:
        if _retry_if_empty(self.key.read_if_present) != self.token:
            raise RunError(f"this run no longer holds the lock of {self.key.parent.parent}; it wrote nothing more.")


@contextmanager
def lock(output: Location, kind: str, reporter: Reporter) -> Iterator[Lease]:
    """Hold the output's lock, which is in its directory `_<kind>`."""
    directory = output / f"_{kind}"
    owner = f"process {os.getpid()} on {socket.gethostname()}, {format_current_time()}"
    lease = Lease(directory / "writer", f"{owner}\n{secrets.token_hex(8)}".encode())
    with ExitStack() as stack:
        if not (output.is_local and _acquire_os_lock(directory, lease, stack)):
            stack.enter_context(_hold_lease(directory / "leases", lease, reporter))
        lease.key.write(lease.token, durable=False)
        try:
            yield lease
        finally:
            with suppress(OSError, RunError):
                lease.check()
                lease.key.delete()


def validate_output_location(output: Location, kind: str) -> None:
    """Refuse a location that contains anything other than an output of this kind."""
    names = _retry_if_empty(output.list_names)
    if f"_{kind}" not in names and (
        any(not name.startswith(".") for name in names) or _retry_if_empty(output.get_entry)
    ):
        raise InputError(
            f"{output} exists and is not a pcs-dask {kind}, so nothing is written there, even with --overwrite. "
            "Choose a new or empty directory."
        )


def _retry_if_empty[T](request: Callable[[], T]) -> T:
    """Repeat a read or a listing that found nothing, since a store or a proxy can answer 404 spuriously."""
    return request() or request()


def _make_busy_error(lease: Lease) -> RunError:
    owner = (lease.key.read_if_present() or b"just started").decode(errors="replace").partition("\n")[0]
    return RunError(f"another run is writing {lease.key.parent.parent} ({owner}). Try again when it has ended.")


def _acquire_os_lock(directory: Location, lease: Lease, stack: ExitStack) -> bool:
    """Hold the lock until `stack` closes. Return False if the file system has no `flock`."""
    from filelock import FileLock, Timeout

    Path(directory.url).mkdir(parents=True, exist_ok=True)
    try:
        # filelock's fallback is a marker file, which only the host that wrote it would ever break.
        stack.enter_context(FileLock((directory / "lock").url, fallback_to_soft=False).acquire(blocking=False))
    except Timeout:
        raise _make_busy_error(lease) from None
    except OSError as error:
        if error.errno in FLOCK_UNSUPPORTED:
            return False
        raise
    stack.enter_context(_delete_if_unused(directory))
    return True


@contextmanager
def _delete_if_unused(directory: Location) -> Iterator[None]:
    """A run that fails before its first write leaves no output directory."""
    try:
        yield
    except BaseException:
        if directory.parent.list_names() == [directory.name] and directory.list_names() == ["lock"]:
            Path(directory.url, "lock").unlink(missing_ok=True)
            directory.parent.prune()
        raise


@contextmanager
def _hold_lease(leases: Location, lease: Lease, reporter: Reporter) -> Iterator[None]:
    """Whoever creates the next numbered key holds the lease. No clocks are compared: a live holder rewrites its key."""
    lease_seconds = float(os.environ.get("PCS_DASK_LEASE_SECONDS", "60"))
    previous_names = _list_leases(leases)
    if previous_names and _is_held(leases / previous_names[-1], lease_seconds, reporter):
        raise _make_busy_error(lease)
    key = leases / f"{int(previous_names[-1]) + 1 if previous_names else 1:012d}"
    if not _create_lease(key, lease.token):
        raise _make_busy_error(lease)
    with _renew_lease(key, lease_seconds / 12):
        if _list_leases(leases)[-1:] != [key.name]:
            raise _make_busy_error(lease)
        for name in previous_names:
            (leases / name).delete()
        yield


@contextmanager
def _renew_lease(key: Location, interval_seconds: float) -> Iterator[None]:
    stopped = threading.Event()

    def renew_until_stopped() -> None:
        while not stopped.wait(interval_seconds):
            with suppress(Exception):  # If renewals keep failing, another writer takes over and `Lease.check` raises.
                key.write(secrets.token_hex(8).encode())

    thread = threading.Thread(target=renew_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
        with suppress(OSError, StorageError):
            key.write(RELEASED)


def _list_leases(leases: Location) -> list[str]:
    return [name for name in _retry_if_empty(leases.list_names) if name.isdecimal()]


def _is_held(key: Location, lease_seconds: float, reporter: Reporter) -> bool:
    """Watch a lease for renewals. One that is listed but cannot be read is not known to have expired."""
    first = _retry_if_empty(key.read_if_present)
    if first is None or first == RELEASED:
        return first is None
    reporter.note(f"{key.parent.parent.parent} is locked; waiting up to {lease_seconds:.0f} s for its lease to expire")
    deadline = time.monotonic() + lease_seconds
    while time.monotonic() < deadline:
        time.sleep(lease_seconds / 60)
        if (latest := _retry_if_empty(key.read_if_present)) != first:
            return latest != RELEASED
    return False


def _create_lease(key: Location, token: bytes) -> bool:
    """A conflict may come as any error, and a retried put can collide with itself, so the key is read back."""
    try:
        key.create(token)
    except OSError, StorageError:
        if (content := _retry_if_empty(key.read_if_present)) is None:
            raise
        return content == token
    return _retry_if_empty(key.read_if_present) == token
