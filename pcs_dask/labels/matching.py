"""Finding the row that an id means: exactly, or else with directories or an extension that only one side has."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pcs_dask.arrays import Ints, Mask
from pcs_dask.columns import Strings, index_in, strings, take, to_numpy
from pcs_dask.labels.model import fold
from pcs_dask.sources.images.decoding import EXTENSIONS

UNMATCHED, AMBIGUOUS = -1, -2
SUFFIXES = sorted({*EXTENSIONS, ".npy", ".npz", ".mat", ".h5"})
MAX_ROWS_PER_NAME = 8
"""Beyond this many rows of one name, an id is ambiguous whatever their extensions are."""


def match_ids(requested: Strings, ids: Strings, valid_mask: Mask, ignore_zeros: bool = False) -> Ints:
    """Return each requested id's row, UNMATCHED or AMBIGUOUS. With `ignore_zeros`, 5 also means 000005."""
    rows = index_in(requested, ids)
    if len(unmatched := np.flatnonzero(rows < 0)) and len(ids):
        requested_names, names = Names.from_ids(take(requested, unmatched)), Names.from_ids(ids)
        matches = _match_loosely(requested_names, names, valid_mask)
        if ignore_zeros and UNMATCHED in matches:
            unpadded_matches = _match_loosely(requested_names, names.strip_zeros(), valid_mask)
            matches = np.where(matches == UNMATCHED, unpadded_matches, matches)
        rows[unmatched] = matches
    return rows


@dataclass(frozen=True)
class Names:
    """Ids in the form that loose matching compares: case-folded, with `/`, and the extension apart."""

    stems: Strings
    suffixes: Ints
    """The index in SUFFIXES, or -1."""
    owners: Ints
    """The id or row that each name comes from."""

    @classmethod
    def from_ids(cls, ids: Strings) -> Names:
        is_ascii = pc.all(pc.string_is_ascii(ids)).as_py()
        paths = pc.ascii_lower(ids) if is_ascii else strings([fold(name) for name in ids.to_pylist()])
        paths = pc.replace_substring(paths, "\\", "/")
        stems, suffixes = paths, np.full(len(ids), -1)
        for index, suffix in enumerate(SUFFIXES if pc.match_substring(paths, ".").true_count else ()):
            if (ends := pc.ends_with(paths, suffix)).true_count:
                stems = pc.if_else(ends, pc.utf8_slice_codeunits(paths, 0, -len(suffix)), stems)
                suffixes[_find_true(ends)] = index
        return cls(stems, suffixes, np.arange(len(ids)))

    def __getitem__(self, indices: Ints) -> Names:
        return Names(take(self.stems, indices), self.suffixes[indices], self.owners[indices])

    def strip_zeros(self) -> Names:
        return Names(pc.replace_substring_regex(self.stems, r"(^|/)0+(\d+)$", r"\1\2"), self.suffixes, self.owners)

    def iter_tails(self) -> Iterator[Names]:
        """Yield the names without their first directory, then without their first two, and so on."""
        names = self
        while len(nested := _find_true(pc.match_substring(names.stems, "/"))):
            names = names[nested]
            parts = pc.split_pattern(names.stems, "/", max_splits=1).flatten()
            yield (names := Names(take(parts, np.arange(1, len(parts), 2)), names.suffixes, names.owners))


class _Index:
    """The rows that go by each name."""

    def __init__(self, *names: Names) -> None:
        encoded = pc.dictionary_encode(pa.concat_arrays([part.stems for part in names]))
        order = np.argsort(codes := to_numpy(encoded.indices), kind="stable")
        self._stems, self._counts = encoded.dictionary, np.bincount(codes)
        self._starts = np.cumsum(self._counts) - self._counts
        self._rows = np.concatenate([part.owners for part in names])[order]
        self._suffixes = np.concatenate([part.suffixes for part in names])[order]

    def look_up(self, requested: Names, valid_mask: Mask) -> tuple[Ints, Ints]:
        """Return the ids whose name is here, and for each its row. Valid rows come before others."""
        groups = index_in(requested.stems, self._stems)
        suffixes, owners, groups = (column[groups >= 0] for column in (requested.suffixes, requested.owners, groups))
        counts, rows, valid_counts = self._counts[groups], np.full(len(groups), UNMATCHED), np.zeros(len(groups), int)
        for rank in range(min(int(counts.max(initial=0)), MAX_ROWS_PER_NAME)):
            indices = self._starts[groups] + np.minimum(rank, counts - 1)
            row, suffix = self._rows[indices], self._suffixes[indices]
            fits = (rank < counts) & ((suffix == suffixes) | (suffix < 0) | (suffixes < 0))
            rows = np.where(fits & (valid_mask[row] | (rows == UNMATCHED)), row, rows)
            valid_counts += fits & valid_mask[row]
        return owners, np.where((valid_counts > 1) | (counts > MAX_ROWS_PER_NAME), AMBIGUOUS, rows)


def _match_loosely(requested: Names, names: Names, valid_mask: Mask) -> Ints:
    """Try the whole name, then the id as the end of a row's name, then a row's name as the end of the id."""
    rows, pending = np.full(len(requested.owners), UNMATCHED), np.ones(len(requested.owners), bool)

    def iter_attempts() -> Iterator[tuple[Names, _Index]]:
        yield requested, (whole := _Index(names))
        if tails := list(names.iter_tails()):
            yield requested, _Index(*tails)
        yield from ((tail, whole) for tail in requested.iter_tails())

    for ids, index in iter_attempts():
        owners, matches = index.look_up(ids[np.flatnonzero(pending[ids.owners])], valid_mask)
        rows[owners], pending[owners] = matches, False
        if not pending.any():
            break
    return rows


def _find_true(mask: pa.Array) -> Ints:
    return np.flatnonzero(to_numpy(mask.cast(pa.uint8())))
