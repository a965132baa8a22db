"""Opening again what an output was made from, for the commands that get only the output's path."""

from collections.abc import Collection, Iterator
from typing import Any

from pcs_dask.engine.selection import with_split_counts
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.options.job import Job
from pcs_dask.sources.overlays import SplitFilter
from pcs_dask.sources.source import Source
from pcs_dask.stages.continuity import get_source_location
from pcs_dask.stages.inputs import open_input, validate_split
from pcs_dask.stages.models.tagging import update_tags
from pcs_dask.stages.splits import apply_split_table
from pcs_dask.storage.location import Location
from pcs_dask.storage.models import SavedModel
from pcs_dask.storage.outputs.index_only import IndexOnlyOutput
from pcs_dask.storage.outputs.output import PartitionedOutput
from pcs_dask.storage.outputs.store import Store
from pcs_dask.storage.run_directory import RunDirectory


def reopen_source(output: PartitionedOutput[Any], session: Session) -> Source:
    """Open what a store or a run's index was made from, as it is now."""
    was = output.header.source
    source = open_input(get_source_location(output), Job(**was.reading), session.without_reports(), was)
    directory = RunDirectory(output.location.parent)
    if directory.exists() and not (source.is_own_output and directory.location.holds(source.location)):
        source = apply_split_table(source, directory.read_splits())
    if isinstance(output, Store) and (split := output.header.requested.get("split")):
        validate_split(with_split_counts(source, session), split)
        return source.with_overlay(SplitFilter(split))
    return source


def iterate_run_sources(directory: RunDirectory, session: Session) -> Iterator[Source]:
    """Yield a run's stores from the last to the first, and then its input."""
    if (state := directory.read_state()).source is None:
        raise InputError(f"{directory} is not a finished run. Repeat `pcs-dask run`.")
    stores = [directory.get_output(stage) for stage in state.route or ()]
    yield from (open_input(location, Job(), session) for location in reversed(stores))
    first = Store.find(stores[0]) if stores else IndexOnlyOutput.find(directory.get_output("index"))
    # Format version 1 kept no index.
    yield reopen_source(first, session) if first else open_input(Location(state.source), Job(**state.options), session)


def retag_run(
    directory: RunDirectory, model: SavedModel, session: Session, invalid_chunks: Collection[int] = ()
) -> int:
    """Bring the tags up to date with `model`, and return how many rows were scored."""
    min_probability = directory.read_state().options.get("min_probability")
    sources = iterate_run_sources(directory, session)
    return update_tags(
        directory.get_output("tag"), model, sources, min_probability, session, None, invalid_chunks
    ).computed_rows
