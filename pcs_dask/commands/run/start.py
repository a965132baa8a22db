"""Starting a run: all that can refuse it comes before a cluster or a flow does any work."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from pcs_dask.commands.run.inputs import RunInputs, open_inputs
from pcs_dask.commands.run.splitting import prepare_splits
from pcs_dask.engine.session import Session
from pcs_dask.engine.writing import acquire_output
from pcs_dask.errors import InputError, ModelRejectedError, RunError
from pcs_dask.options.exporting import validate_exports
from pcs_dask.options.job import Job
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import format_current_time
from pcs_dask.storage.run_directory import KIND, OUTPUTS, Attempt, RunDirectory


@contextmanager
def start_run(location: Location, directory: Location, job: Job, session: Session) -> Iterator[RunInputs]:
    """Lock `directory` and open the inputs. If the block fails, `status` shows why."""
    if any((directory / name).holds(location) for name in OUTPUTS.values()):
        raise InputError(f"the input {location} is one of the outputs in {directory}. Choose another directory.")
    validate_exports(job)
    with acquire_output(directory, KIND, session) as lease, _record_attempt(RunDirectory(directory), bool(lease)):
        inputs = open_inputs(location, RunDirectory(directory), job, session, bool(lease))
        yield replace(inputs, splits=prepare_splits(inputs))


@contextmanager
def _record_attempt(directory: RunDirectory, is_writable: bool) -> Iterator[None]:
    """The record comes first, so that a killed run leaves it too. A run that is refused at once leaves no directory."""
    attempt = Attempt(format_current_time())
    if is_writable and directory.list_started_outputs():
        directory.write_attempt(attempt)
    try:
        yield
    except Exception as error:
        with suppress(OSError, RunError):
            if is_writable and directory.list_started_outputs():
                directory.write_attempt(Attempt(attempt.time, str(error), isinstance(error, ModelRejectedError)))
        raise
    if is_writable:
        directory.get_record("attempt").delete()
