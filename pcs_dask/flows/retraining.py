"""Repeating a finished run in this process, as the review page does."""

from dataclasses import replace

from pcs_dask.commands.run.stages import execute_run
from pcs_dask.commands.run.start import start_run
from pcs_dask.commands.run.summary import finish_run, raise_if_rejected
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.options.job import Job
from pcs_dask.progress import Reporter
from pcs_dask.reports.run_report import write_report
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record
from pcs_dask.storage.run_directory import RunDirectory


def repeat_run(directory: RunDirectory, job: Job, accept_model: bool, reporter: Reporter) -> Record:
    """Use the remembered source and options. Prefect is left out, since starting it takes longer than retraining."""
    if (source := directory.read_state().source) is None:
        raise InputError(f"{directory} is not a finished run. Repeat `pcs-dask run`.")
    job = replace(job, accept_model=accept_model)
    with Session(job, reporter) as session, start_run(Location(source), directory.location, job, session) as inputs:
        summary = finish_run(result := execute_run(inputs))
        summary |= write_report(result, summary)
        raise_if_rejected(result, summary)
    return summary
