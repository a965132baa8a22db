"""What a query is addressed to: a run's directory, or a store."""

from dataclasses import dataclass
from typing import Any

from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError, RunError
from pcs_dask.sources.source import Source
from pcs_dask.sources.stores import StoreSource, open_store_source
from pcs_dask.stages.models.tagging import explain_stale_tags
from pcs_dask.stages.reopening import iterate_run_sources, reopen_source
from pcs_dask.storage.location import Location
from pcs_dask.storage.outputs.store import Store
from pcs_dask.storage.outputs.tags import TagTable
from pcs_dask.storage.run_directory import OUTPUTS, RunDirectory


@dataclass(frozen=True)
class Collection:
    location: Location
    vectors: Source
    """The last store or, in a run that wrote none, its input."""
    directory: RunDirectory | None
    """The run that it belongs to."""

    def __str__(self) -> str:
        return str(self.location)

    @property
    def store(self) -> Store | None:
        return self.vectors.store if isinstance(self.vectors, StoreSource) else None

    def is_current(self) -> bool:
        """Whether its store has not been published again since it was opened."""
        if not (self.store and (latest := Store.find(self.store.location))):
            return False
        return (latest.header.lineage, latest.header.manifest) == (
            self.store.header.lineage,
            self.store.header.manifest,
        )

    def open_tags(self) -> TagTable:
        """Return the run's tag table, which must follow from its current model and rows."""
        if not (self.directory and (table := TagTable.find(self.directory.get_output("tag")))):
            raise InputError(f"{self} has no tags. `pcs-dask run` writes them, given --labels or --concepts.")
        if not (table.is_published and table.is_finished(table.read_manifest())):
            raise table.make_update_error()
        if reason := explain_stale_tags(table):
            raise RunError(f"the tags of {self.directory} are out of date: {reason}. Repeat `pcs-dask run`.")
        return table

    def open_images(self, session: Session) -> Source | None:
        """Return the images behind the vectors, as they are now; None if the input was vectors."""
        source: Any = self.vectors
        while isinstance(source, StoreSource) and (store := Store.find(source.location)):
            if store.header.input_width:
                return None
            source = reopen_source(store, session)
        return source if source.holds_images else None


def open_collection(location: Location, session: Session) -> Collection:
    if (directory := RunDirectory(location)).exists():
        return Collection(location, next(iterate_run_sources(directory, session)), directory)
    if store := Store.find(location):
        parent = RunDirectory(location.parent)
        is_in_run = location.name in OUTPUTS.values() and parent.exists()
        return Collection(location, open_store_source(store), parent if is_in_run else None)
    raise InputError(f"{location} is neither a run's directory nor a store. `pcs-dask run` and `reduce` write them.")
