"""Changes to a source's catalogs that do not come from its partitions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow.compute as pc

from pcs_dask.columns import Strings, digest_strings, fill_blanks, index_in, strings, take, to_numpy
from pcs_dask.digests import digest
from pcs_dask.sources.catalog import Catalog


@dataclass(frozen=True, eq=False)
class SplitOverlay:
    """Gives the listed rows that have no split their split, and likewise their former ids."""

    ids: Strings
    splits: Strings
    former_ids: Strings | None = None

    @cached_property
    def version(self) -> str:
        return digest([digest_strings(column) for column in (self.ids, self.splits, self.former_ids or self.ids)])

    def __call__(self, catalog: Catalog) -> Catalog:
        rows = np.flatnonzero((entries := index_in(catalog.ids, self.ids)) >= 0)
        given = {"splits": self.splits} | ({"former_ids": self.former_ids} if self.former_ids else {})
        filled = {n: fill_blanks(take(getattr(catalog, n), rows), take(c, entries[rows])) for n, c in given.items()}
        return catalog.put(rows, **filled)


@dataclass(frozen=True)
class DirectorySplits:
    """Gives each row the split of the directory that it is in."""

    split_of_prefix: dict[str, str]

    @property
    def version(self) -> str:
        return digest(self.split_of_prefix)

    def __call__(self, catalog: Catalog) -> Catalog:
        choices = np.zeros(len(catalog), np.intp)
        for number, prefix in enumerate(self.split_of_prefix, 1):
            choices[to_numpy(pc.starts_with(catalog.ids, prefix))] = number
        return replace(catalog, splits=take(strings(["", *self.split_of_prefix.values()]), choices))


@dataclass(frozen=True)
class SplitFilter:
    """Keeps the rows of one split, valid or not."""

    version: str
    """Also the split."""

    def __call__(self, catalog: Catalog) -> Catalog:
        return catalog[catalog.in_split(self.version)]
