"""`--like`: the steps that another store or a model has fitted."""

from pcs_dask.engine.session import Session
from pcs_dask.engine.writing import acquire_output
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedPipeline
from pcs_dask.options.base import Settings, format_flag, validate_no_stray_options
from pcs_dask.options.features import Features
from pcs_dask.options.job import Job
from pcs_dask.options.reduction import Reduction
from pcs_dask.options.training import FitOptions, Training
from pcs_dask.sources.source import Source
from pcs_dask.stages.labelled_rows import LabelledRows
from pcs_dask.stages.models.stored_labels import StoredLabels
from pcs_dask.stages.models.training import CurrentModel, TrainResult
from pcs_dask.stages.settings import get_requested_settings
from pcs_dask.storage import models
from pcs_dask.storage.location import Location
from pcs_dask.storage.models import SavedModel, find_model, read_model, save_model
from pcs_dask.storage.outputs.store import Store
from pcs_dask.storage.run_directory import OUTPUTS


def read_like_pipeline(location: Location, source: Source, requested: Settings) -> FittedPipeline:
    known: list[Settings] = []
    if store := Store.find(location):
        pipeline, known = store.read_pipeline(), [store.header.requested, store.header.settings]
    elif model := find_model(location) or find_model(location / OUTPUTS["train"]):
        pipeline = model.inputs
    else:
        raise InputError(f"--like needs a store, a model or a run's directory with one, and {location} is neither.")
    for name, value in requested.items():
        if name != "split" and all(value != settings.get(name) for settings in known):
            raise InputError(f"--like applies the steps of {location} as they are, so leave out {format_flag(name)}.")
    pipeline.get_steps_after(source.pipeline, str(location), str(source))
    return pipeline


def read_like_model(location: Location, source: Source, job: Job) -> SavedModel:
    """Return the model of `run --like`, which must take the rows of `source`."""
    given = get_requested_settings(
        job, Features, Reduction, FitOptions, Training, exclusive=job.exclusive, concepts=job.concepts
    )
    validate_no_stray_options(given, given, f"--like, which applies the steps and the model of {location} as they are")
    model = read_model(location)
    model.inputs.get_steps_after(source.pipeline, str(location), str(source))
    return model


def adopt_model(
    location: Location, like: SavedModel, current: CurrentModel | None, labelled: LabelledRows, session: Session
) -> TrainResult:
    """Keep a copy of `like` at `location`, with this collection's labels, so that the directory stands alone."""
    labels, header = StoredLabels.from_rows(labelled), like.header
    with acquire_output(location, models.KIND, session) as lease:
        if not lease:
            return TrainResult(location, None)
        pin_fitted_steps(like.location)
        if current and current.model.pipeline.lineage == like.pipeline.lineage:
            if not (current.labels and current.labels.equals(labels)):
                labels.write(current.model)
            return TrainResult(location, current.model)
        details = {name: getattr(header, name) for name in ("requested", "settings", "rows", "made_from")}
        return TrainResult(location, save_model(location, like.pipeline, labels.to_bytes(), lease, **details))


def pin_fitted_steps(location: Location) -> None:
    """Another output is about to depend on the steps at `location`, so a run that owns them must not refit them."""
    for directory in (location, location.parent):
        if "_run" in directory.list_names():
            for stage in ("extract", "reduce"):
                if store := Store.find(directory / OUTPUTS[stage]):
                    store.pin()
