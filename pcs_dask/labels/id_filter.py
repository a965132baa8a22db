"""A filter that lets workers pick the rows that labels may refer to, so that the driver never holds all ids."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pcs_dask.arrays import Digests, Ints, Mask
from pcs_dask.columns import Strings, strings, to_numpy
from pcs_dask.digests import mix
from pcs_dask.labels.matching import Names
from pcs_dask.labels.model import Labels

BATCH_ROWS = 8192
"""Few enough for a batch's temporary arrays to stay in the processor's cache."""
WEIGHTS = mix(np.arange(1, 257), 0)


@dataclass(frozen=True, eq=False)
class IdFilter:
    """Marks a row if its name ends with a label's name, or a label's name ends with its own, at a `/`.

    It holds sorted hashes, so it is small to send and builds nothing on each call.
    """

    names: Digests
    tails: Digests
    """Of the labels' names without their first directory, without their first two, and so on."""
    ignore_zeros: bool

    @classmethod
    def from_files(cls, files: Sequence[Labels]) -> IdFilter:
        ids = [name for file in files for name in (*_list_ids(file), *file.splits)]
        # Rows that differ only by leading zeros are needed to match a workbook, or to explain a failed match.
        ignore_zeros = any(name.isdecimal() for file in files for name in (file.ids or ())[:100])
        ignore_zeros |= any(file.has_numeric_ids for file in files)
        column, empty = strings(ids), np.empty(0, np.uint64)
        batches = [
            _hash_names(column[start : start + BATCH_ROWS], ignore_zeros) for start in range(0, len(ids), BATCH_ROWS)
        ]
        names, tails = (np.sort(np.concatenate([empty, *(batch[part] for batch in batches)])) for part in (0, 1))
        return cls(names, tails, ignore_zeros)

    def __call__(self, ids: Strings) -> Mask:
        """An item may also be several ids joined by newlines, and is marked if any of them is."""
        mask = self._mark(ids)
        if pc.match_substring(ids, "\n").true_count:
            lines = pc.split_pattern(ids, "\n")
            mask[to_numpy(pc.list_parent_indices(lines))[self._mark(lines.flatten())]] = True
        return mask

    def _mark(self, ids: Strings) -> Mask:
        mask = np.zeros(len(ids), bool)
        for start in range(0, len(ids) if len(self.names) else 0, BATCH_ROWS):
            names, tails, tail_rows = _hash_names(ids[start : start + BATCH_ROWS], self.ignore_zeros)
            mask[start : start + BATCH_ROWS] = _is_in(names, self.names) | _is_in(names, self.tails)
            mask[start + tail_rows[_is_in(tails, self.names)]] = True
        return mask


def _list_ids(file: Labels) -> list[str]:
    return list(map(str, range(len(file.matrix)))) if file.ids is None else file.ids


def _hash_names(ids: Strings, ignore_zeros: bool) -> tuple[Digests, Digests, Ints]:
    """Return the hash of each name, the hash of each of their tails, and the row of each tail.

    A hash is a sum of bytes, weighted by their distance from the end, so one cumulative sum gives all tails.
    """
    names = Names.from_ids(ids)
    stems = pa.concat_arrays([(names.strip_zeros() if ignore_zeros else names).stems])
    lengths = to_numpy(pc.binary_length(stems))
    ends = np.cumsum(lengths)
    text = np.frombuffer(stems.buffers()[2] or b"", np.uint8, ends[-1])
    distances = np.repeat(ends.astype(np.uint8), lengths) - np.arange(len(text), dtype=np.uint32).astype(np.uint8)
    sums = np.cumulative_sum(WEIGHTS.take(distances) * text, include_initial=True)
    slashes = np.flatnonzero(text == ord("/"))
    tail_rows = np.searchsorted(ends, slashes, side="right")
    return sums[ends] - sums[ends - lengths], sums[ends[tail_rows]] - sums[slashes + 1], tail_rows


def _is_in(hashes: Digests, sorted_hashes: Digests) -> Mask:
    if not len(sorted_hashes):
        return np.zeros(len(hashes), bool)
    return np.asarray(sorted_hashes.take(np.searchsorted(sorted_hashes, hashes), mode="clip") == hashes)
