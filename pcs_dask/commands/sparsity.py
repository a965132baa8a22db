"""How compressible some vectors are, and the size that follows."""

from pcs_dask.engine.memory_plan import MemoryPlan
from pcs_dask.engine.reading import estimate_reading_bytes
from pcs_dask.engine.reduction import plan_reduction
from pcs_dask.engine.session import Session
from pcs_dask.options.job import Job
from pcs_dask.stages.inputs import choose_training_split, get_split_names, validate_split, validate_vectors
from pcs_dask.stages.labelled_rows import open_with_splits
from pcs_dask.steps.statistics import compute_source_statistics, summarise_sparsity
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record

HELD_SUMS = 40
"""Partial results that a worker may hold while the tree waits for their siblings."""


def sparsity(location: Location, job: Job, session: Session, split: str | None = None) -> Record:
    source, _ = open_with_splits(location, job, session)
    validate_vectors(source)
    split = split or job.train or (choose_training_split(source, None) if "train" in get_split_names(source) else "all")
    count, width, tasks = validate_split(source, split), source.pipeline.width, len(plan_reduction(source))
    working = estimate_reading_bytes(source, session) + min(tasks + 1, HELD_SUMS) * 16 * width
    plan = MemoryPlan("sparsity", count, tasks, count * source.pipeline.row_bytes, 0, working)
    if not plan.announce(session):
        return {"plan": plan.summary()}
    result = summarise_sparsity(compute_source_statistics(source, split, session))
    names = ("rows", "k_paper", "dims_paper", "k", "dims", "reason")
    return {"width": width, "split": split, **{name: getattr(result, name) for name in names}, "plan": plan.summary()}
