"""A model on disk: numbered generations, and one key that says which is current."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedPipeline, FittedStep
from pcs_dask.storage import zarr_keys
from pcs_dask.storage.headers import ModelHeader, parse_header
from pcs_dask.storage.location import PARTIAL, Location
from pcs_dask.storage.lock import Lease
from pcs_dask.storage.outputs.journal import Journal
from pcs_dask.storage.records import CorruptionError, format_current_time, from_record, write_with_checksum

KIND = "model"
KEPT_GENERATIONS = 5
LABELS_KEY = "labels.npz"
GENERATION_KEY = re.compile(rf"generation-(\d+)/({LABELS_KEY}|(steps/(\d+/(\w+/)?)?)?(zarr\.json|c(/\d+)+))")


@dataclass(frozen=True)
class ModelRoot:
    current: int
    latest: int = 0
    """The highest generation that was ever current."""
    held_for: str | None = None
    """After a rollback, a digest of the labels that must not lead to a new generation."""
    kind: str = KIND


@dataclass(frozen=True)
class SavedModel:
    location: Location
    directory: Location
    """Of this generation."""
    header: ModelHeader
    pipeline: FittedPipeline
    """Every step from the raw input to the scores."""

    @property
    def generation(self) -> int:
        return self.header.generation

    @property
    def classifier(self) -> FittedStep:
        return self.pipeline.steps[-1]

    @property
    def concepts(self) -> list[str]:
        return list(self.classifier.parameters["concepts"])

    @property
    def inputs(self) -> FittedPipeline:
        """The steps before the classifier."""
        return self.pipeline.head(len(self.pipeline.steps) - 1)


def read_model_root(location: Location) -> ModelRoot | None:
    record = zarr_keys.read_root(location)
    if record and "current" in record:
        return from_record(record, ModelRoot)
    # Without the journal's record, generation 1 alone is an interrupted first one.
    if not record and (get_model_journal(location).read_last_success() or (location / "generation-2").list_names()):
        raise CorruptionError(f"{location}/zarr.json is missing. Restore it, or train again with --overwrite.")
    return None


def read_model_header(directory: Location) -> ModelHeader | None:
    record = zarr_keys.read_root(directory)
    return parse_header(record, ModelHeader) if record and record["kind"] == KIND else None


def find_model(location: Location, generation: int | None = None) -> SavedModel | None:
    """Open `generation`, or else the current one, or else the generation that `location` itself is."""
    root = read_model_root(location)
    directory = location / f"generation-{generation or root.current}" if root else location
    if header := read_model_header(directory):
        return SavedModel(location, directory, header, zarr_keys.read_pipeline(directory, header))
    if root:
        raise CorruptionError(f"{directory}/zarr.json is missing.")
    return None


def read_model(location: Location) -> SavedModel:
    if not (model := find_model(location) or find_model(location / "model")):
        raise InputError(f"{location} is not a model. `pcs-dask train` and `pcs-dask run` write one.")
    return model


def list_generations(location: Location, root: ModelRoot) -> list[int]:
    keys = (key for key in location.files() if re.fullmatch(r"generation-\d+/zarr\.json", key))
    return sorted(number for key in keys if (number := _get_generation(key)) <= max(root.latest, root.current))


def switch_generation(location: Location, root: ModelRoot, lease: Lease) -> None:
    lease.check()
    zarr_keys.write_root(location, root, {})


def save_model(location: Location, pipeline: FittedPipeline, labels: bytes, lease: Lease, **details: Any) -> SavedModel:
    """Write a new generation with its labels, switch to it, and delete the oldest ones."""
    files = list(location.files())
    latest = previous = max(map(_get_generation, files), default=0)
    with suppress(CorruptionError):
        root = read_model_root(location) or ModelRoot(0)
        latest, previous = max(root.latest, root.current), root.current
    lease.check()
    for key in files:
        if _get_generation(key) > latest or PARTIAL.search(key):
            (location / key).delete()
    directory = location / f"generation-{latest + 1}"
    header = ModelHeader(
        generation=latest + 1, time=format_current_time(), **zarr_keys.write_pipeline(directory, pipeline), **details
    )
    write_with_checksum(directory / LABELS_KEY, labels)
    zarr_keys.write_root(directory, header, zarr_keys.get_step_nodes(header.steps))
    switch_generation(location, ModelRoot(latest + 1, latest + 1), lease)
    get_model_journal(location).record_success()
    for key in sorted(files, key=len):  # A generation's header goes first.
        if 0 < (generation := _get_generation(key)) <= latest + 1 - KEPT_GENERATIONS and generation != previous:
            (location / key).delete()
    location.prune()
    return SavedModel(location, directory, header, pipeline)


def get_rejection_key(model: Location) -> Location:
    return model / f"_{KIND}/rejection.json"


def get_model_journal(location: Location) -> Journal:
    return Journal(location / f"_{KIND}")


def _get_generation(key: str) -> int:
    """Return the generation that a key belongs to, or 0."""
    return int(match[1]) if (match := GENERATION_KEY.fullmatch(key)) else 0
