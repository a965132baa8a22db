"""What is known about some rows of a source, without reading their values."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pcs_dask.arrays import Array, Digests, Ints, Mask
from pcs_dask.columns import Columns, Strings, is_in, make_blanks, strings, take
from pcs_dask.storage.outputs.row_index import Status

SPLIT_UNIONS = {"trainval": ("train", "val")}


@dataclass(frozen=True, kw_only=True, eq=False)
class Catalog(Columns):
    ids: Strings
    former_ids: Strings
    """The ids that a renamed row had, joined by newlines."""
    splits: Strings
    """Empty for a row in no split."""
    status: Array
    reasons: Strings
    """Why a row is unreadable."""
    versions: Digests
    """Changes whenever the row's values may have changed."""
    content_hashes: Digests
    """0 where only reading the row would tell."""
    positions: Ints
    """Ascending through the source. With `keys` and `details`, it is what the source's reader needs."""
    keys: Strings
    details: Digests
    """Shape (rows, 1 or more)."""

    @classmethod
    def create(cls, ids: Strings, versions: Digests, positions: Ints, **columns: Any) -> Self:
        """Columns that are not given are blank, and every row is valid."""
        count = len(ids)
        defaults: dict[str, Any] = dict.fromkeys(("former_ids", "splits", "reasons", "keys"), make_blanks(count)) | {
            "status": np.full(count, Status.OK, np.uint8),
            "content_hashes": np.zeros(count, np.uint64),
            "details": np.zeros((count, 1), np.uint64),
        }
        return cls(ids=ids, versions=versions, positions=positions.astype(np.int64), **defaults | columns)

    @property
    def valid_mask(self) -> Mask:
        return np.asarray(self.status == Status.OK)

    def in_split(self, split: str) -> Mask:
        """`split` is a name, names joined by commas, or "all"."""
        return np.ones(len(self), bool) if split == "all" else is_in(self.splits, strings(expand_split(split)))

    def get_ids(self, indices: Ints) -> list[str]:
        return list(take(self.ids, indices).to_pylist())


def expand_split(split: str) -> list[str]:
    return [name for part in split.split(",") for name in (part, *SPLIT_UNIONS.get(part, ()))]
