"""Wide vectors to smaller vectors or codes."""

from dataclasses import replace

from pcs_dask.engine.session import Session
from pcs_dask.options.job import Job
from pcs_dask.stages.factories import ProjectionFactory
from pcs_dask.stages.like import pin_fitted_steps, read_like_pipeline
from pcs_dask.stages.settings import Overwrite
from pcs_dask.stages.stores import StoreTarget, open_for_store, update_store
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record


def reduce(
    vectors: Location,
    store: Location,
    job: Job,
    session: Session,
    split: str | None = None,
    like: Location | None = None,
) -> Record:
    source, job = open_for_store(vectors, store, job, split, session)
    factory = ProjectionFactory.from_job(job, source, split)
    if like:
        factory = replace(factory, like=read_like_pipeline(like, source, factory.requested))
    result = update_store(StoreTarget(source, store, factory, job, Overwrite.for_stage(job), session))
    if result.counts and (origin := like or (source.is_own_output and vectors)):
        pin_fitted_steps(origin)
    return result.to_record()
