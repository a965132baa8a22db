"""`compare` as a flow, with a task for each group of trials."""

from prefect import flow

from pcs_dask.experiments.compare import start_comparison
from pcs_dask.flows.tasks import call_as_task, reuse_or_start
from pcs_dask.options.job import Job
from pcs_dask.options.studies import Comparison
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record


@flow(name="pcs-dask-compare", persist_result=False)
def compare(vectors: str, directory: str, job: Job | None = None, options: Comparison | None = None) -> Record:
    """Do what `pcs-dask compare` does, and return the same summary."""
    job, locations = job or Job(), (Location.from_path(vectors), Location.from_path(directory))
    with reuse_or_start(
        job, lambda session: start_comparison(*locations, job, options or Comparison(), session)
    ) as work:
        return work.execute(call_as_task)
