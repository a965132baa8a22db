"""A source of rows, whatever it is on disk. docs/development.md shows how to add one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from pcs_dask.columns import is_blank, to_paths
from pcs_dask.digests import digest
from pcs_dask.fitted import IMAGES, FittedPipeline
from pcs_dask.options.reading import ReadOptions
from pcs_dask.rows import Rows
from pcs_dask.sources.catalog import Catalog
from pcs_dask.storage.headers import SourceState
from pcs_dask.storage.location import Location

type Mapper = Callable[[str, Callable[..., Any], Iterable[Any]], Iterable[Any]]
"""`Executor.map`: takes a name for the tasks, a function and its items."""


def map_serially(_name: str, function: Callable[..., Any], items: Iterable[Any]) -> Iterable[Any]:
    return (function(*item) if type(item) is tuple else function(item) for item in items)


@dataclass(frozen=True)
class OpenRequest:
    location: Location
    options: ReadOptions
    previous: SourceState | None = None
    """What the output that is being updated remembers of this source."""
    map_tasks: Mapper = map_serially


@dataclass(frozen=True)
class Partition:
    """Some tens of thousands of rows. The driver sees only these fields; a worker calls `read_catalog`."""

    key: str
    """Unique in its source, and the same on every run."""
    version: str
    """Changes whenever the catalog may have changed."""
    row_count: int
    read_catalog: Callable[[], Catalog]


class Overlay(Protocol):
    """A change to every partition's catalog, such as splits from a label file."""

    @property
    def version(self) -> str: ...

    def __call__(self, catalog: Catalog) -> Catalog: ...


@dataclass(frozen=True, kw_only=True)
class Source:
    location: Location
    partitions: Sequence[Partition]
    template: Rows
    """The reader, the width and the cost of a row, without any row."""
    pipeline: FittedPipeline
    """What made the rows."""
    state: SourceState = field(default_factory=SourceState)
    """What an output should remember of it."""
    overlays: tuple[Overlay, ...] = ()
    collection: Any = None
    """Its files as a `labels.FileCollection`, if they may carry labels."""
    split_counts: dict[str, int] | None = None
    """The valid rows of each split, where that is known without reading the partitions."""
    waiting_count: int = 0
    """Trailing rows that their producer has not written yet. They are in no partition."""
    train: str | None = None
    """The split that the steps behind a store were fitted on."""
    is_append_only: bool = False
    """Rows are identified by their position, so having fewer of them than before is an error."""
    is_own_output: bool = False
    """This package wrote it, so its removals and unreadable rows have been reported already."""
    planned_rows: int | None = None
    """In a dry run, for a store that is yet to be updated: the rows that the update would compute."""
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        return str(self.location)

    @classmethod
    def open(cls, request: OpenRequest) -> Source:
        """Implemented by the sources that other packages register."""
        raise NotImplementedError

    @property
    def row_count(self) -> int:
        """Of any status, before overlays."""
        return sum(partition.row_count for partition in self.partitions)

    @property
    def holds_images(self) -> bool:
        return self.pipeline.width == IMAGES

    def get_version(self, partition: Partition) -> str:
        return digest(partition.version, [overlay.version for overlay in self.overlays])

    def read_catalog(self, partition: Partition) -> Catalog:
        catalog = partition.read_catalog()
        for overlay in self.overlays:
            catalog = overlay(catalog)
        return catalog

    def get_rows(self, catalog: Catalog) -> Rows:
        """The reader's `read` gets the catalog's `positions`, `keys` and `details`."""
        keys = (
            np.zeros(len(catalog), "U1") if is_blank(catalog.keys).all() else np.array(to_paths(catalog.keys), object)
        )
        return replace(self.template, positions=catalog.positions, details=(keys, catalog.details))

    def with_embeddings(self) -> Self:
        """Return the source with a reader that yields `EmbeddedRows`, if it has embeddings."""
        return self

    def with_overlay(self, overlay: Overlay) -> Self:
        return replace(self, overlays=(*self.overlays, overlay), split_counts=None)

    def for_workers(self) -> Self:
        """Leave out what only the driver needs."""
        return replace(self, partitions=(), collection=None, state=SourceState())
