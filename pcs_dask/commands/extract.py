"""Images to Fisher vectors, or to vectors of their pixels."""

from dataclasses import replace

from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.options.job import Job
from pcs_dask.stages.factories import FeatureFactory
from pcs_dask.stages.like import pin_fitted_steps, read_like_pipeline
from pcs_dask.stages.settings import Overwrite
from pcs_dask.stages.stores import StoreTarget, open_for_store, update_store
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record


def extract(
    images: Location,
    store: Location,
    job: Job,
    session: Session,
    split: str | None = None,
    like: Location | None = None,
) -> Record:
    source, job = open_for_store(images, store, job, split, session)
    if not source.holds_images:
        raise InputError(f"{images} holds vectors, not images. `pcs-dask reduce` takes those.")
    factory = FeatureFactory.from_job(job, split)
    if like:
        factory = replace(factory, like=read_like_pipeline(like, source, factory.requested).head(1))
    result = update_store(StoreTarget(source, store, factory, job, Overwrite.for_stage(job), session))
    if like and result.counts:
        pin_fitted_steps(like)
    return result.to_record()
