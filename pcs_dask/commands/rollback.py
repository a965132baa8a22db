"""Restoring an earlier generation of a model, with its tags."""

from contextlib import nullcontext, suppress
from dataclasses import replace

from pcs_dask.engine.session import Session
from pcs_dask.engine.writing import acquire_output
from pcs_dask.errors import InputError
from pcs_dask.options.job import Job
from pcs_dask.stages.models.names import add_names_to_digest, get_descriptions
from pcs_dask.stages.models.stored_labels import StoredLabels
from pcs_dask.stages.models.training import ANY_LABELS
from pcs_dask.stages.reopening import retag_run
from pcs_dask.storage import models, run_directory
from pcs_dask.storage.location import Location
from pcs_dask.storage.models import (
    ModelRoot,
    find_model,
    get_rejection_key,
    list_generations,
    read_model_root,
    switch_generation,
)
from pcs_dask.storage.records import CorruptionError, Record
from pcs_dask.storage.run_directory import RunDirectory


def roll_back(location: Location, _job: Job, session: Session, generation: int | None = None) -> Record:
    candidates = RunDirectory(location), RunDirectory(location.parent)
    directory = next((each for each in candidates if each.exists()), None)
    model_location = directory.get_output("train") if directory and directory.location == location else location
    directory = directory if directory and directory.get_output("train") == model_location else None
    if not read_model_root(model_location):
        raise InputError(f"{location} is neither a model nor a run's directory with one.")
    with (
        acquire_output(directory.location, run_directory.KIND, session) if directory else nullcontext(),
        acquire_output(model_location, models.KIND, session) as lease,
    ):
        root = read_model_root(model_location)
        assert root
        kept = list_generations(model_location, root)
        model = find_model(model_location, generation := _choose_generation(model_location, root, kept, generation))
        assert model
        summary = {
            "model": model_location.url,
            "generation": generation,
            "previous_generation": root.current,
            "generations": kept,
        }
        if not lease:
            return summary
        StoredLabels.read(model)  # A damaged generation must not become the current one.
        latest = max(root.latest, root.current)
        held_for = None if generation == latest else root.held_for or _get_labels_digest(model_location)
        switch_generation(model_location, replace(root, current=generation, latest=latest, held_for=held_for), lease)
        get_rejection_key(model_location).delete()
        return summary | ({"tagged_rows": retag_run(directory, model, session)} if directory else {})


def _choose_generation(location: Location, root: ModelRoot, kept: list[int], requested: int | None) -> int:
    listed = ", ".join(map(str, kept))
    if requested is None and not (requested := max((number for number in kept if number < root.current), default=0)):
        raise InputError(f"{location} keeps no generation before the current one, {root.current}. It keeps: {listed}.")
    if requested not in kept:
        raise InputError(f"{location} has no generation {requested}. It keeps: {listed}.")
    return requested


def _get_labels_digest(location: Location) -> str:
    """Of the generation that is being abandoned, which may be damaged."""
    with suppress(CorruptionError):
        if (model := find_model(location)) and (labels := StoredLabels.read(model)):
            return add_names_to_digest(labels.digest, get_descriptions(model))
    return ANY_LABELS
