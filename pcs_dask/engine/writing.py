"""The right to write an output. Locking and --dry-run are decided here and nowhere else."""

from collections.abc import Iterator
from contextlib import contextmanager

from pcs_dask.engine.session import Session
from pcs_dask.storage.location import Location
from pcs_dask.storage.lock import Lease, lock, validate_output_location


@contextmanager
def acquire_output(location: Location, kind: str, session: Session, is_shared: bool = False) -> Iterator[Lease | None]:
    """Yield the lease of the output of `kind` at `location`, or None in a dry run.

    A location that `is_shared` belongs to an output of another kind, which has been validated already.
    """
    if not is_shared:
        validate_output_location(location, kind)
    if session.options.dry_run:
        yield None
        return
    with lock(location, kind, session.reporter) as lease:
        yield lease
