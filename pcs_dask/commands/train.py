"""Vectors, and labels or names, to a model."""

from dataclasses import replace

from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError, ModelRejectedError
from pcs_dask.options.job import Job
from pcs_dask.stages.labelled_rows import LabelledRows, join_rows, open_with_splits, select_candidates
from pcs_dask.stages.like import pin_fitted_steps
from pcs_dask.stages.models.names import is_answer_table, read_descriptions
from pcs_dask.stages.models.training import CurrentModel, Trainer
from pcs_dask.stages.settings import Overwrite
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record


def train(vectors: Location, model: Location, job: Job, session: Session, split: str | None = None) -> Record:
    source, files = open_with_splits(vectors, job, session)
    if source.holds_images:
        raise InputError(f"{source} holds images. `pcs-dask run` goes from images to a model.")
    overwrite, job = Overwrite.for_stage(job), replace(job, train=split or job.train)
    current = CurrentModel.find(model, overwrite)
    trainer = Trainer(model, current, job, overwrite, session, requested_descriptions=read_descriptions(job))
    if not (files or trainer.descriptions):
        raise InputError("training needs labels or names. Pass --labels or --concepts.")
    candidates = select_candidates(source, [*files, *(current.get_label_files() if current else ())], session)
    answer_files = list(filter(is_answer_table, files)) if trainer.descriptions else []
    result = trainer.update(
        join_rows(candidates, files, session.reporter, answer_files)
        if files
        else LabelledRows.without_labels(candidates)
    )
    if result.is_rejected:
        raise ModelRejectedError(result.get_rejection_message(), result.to_record())
    if result.retrained and source.is_own_output:
        pin_fitted_steps(vectors)
    return result.to_record()
