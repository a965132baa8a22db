"""An experiment's directory, which keeps each finished trial so that a repeated command does only the rest."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from pcs_dask.digests import digest
from pcs_dask.engine.cache import get_cached, get_or_compute
from pcs_dask.engine.executor import Executor, Handle
from pcs_dask.engine.session import Session
from pcs_dask.engine.writing import acquire_output
from pcs_dask.storage.location import Location
from pcs_dask.storage.lock import Lease
from pcs_dask.storage.records import Record


@dataclass(frozen=True)
class TrialCache:
    """A trial is a dataclass. `conditions` is a digest of all else that its result depends on."""

    directory: Location
    lease: Lease | None
    """None in a dry run."""

    def result(self, trial: Any, conditions: str) -> Record | None:
        return get_cached(self._get_key(trial, conditions), None, dict)

    def fill(
        self,
        name: str,
        run: Callable[[Any, Any], Record],
        trials: Sequence[Any],
        shared: Handle,
        conditions: str,
        executor: Executor,
    ) -> int:
        """Do run(trial, shared) on the workers for each trial without a result. Return how many there were."""
        missing = [trial for trial in trials if not self.result(trial, conditions)]
        # All at once: their times differ a hundredfold, and a bounded map would idle behind the longest.
        handles = [
            executor.submit(name, _run_and_keep, trial, self._get_key(trial, conditions), run, shared, self.lease)
            for trial in missing
        ]
        try:
            with executor.reporter.bar(name, len(handles)) as advance:
                for handle in handles:
                    executor.wait(handle)
                    advance(1)
        finally:
            executor.abandon(handles)
        return len(missing)

    def _get_key(self, trial: Any, conditions: str) -> Location:
        return self.directory / f"trials/{digest(asdict(trial), conditions)}.json"


@contextmanager
def open_trial_cache(directory: Location, kind: str, session: Session) -> Iterator[TrialCache]:
    with acquire_output(directory, kind, session) as lease:
        yield TrialCache(directory / f"_{kind}", lease)


def _run_and_keep(trial: Any, key: Location, run: Callable[[Any, Any], Record], shared: Any, lease: Lease) -> None:
    def compute() -> Record:
        result = run(trial, shared)
        lease.check()
        return result

    get_or_compute(key, key.name, dict, compute)
