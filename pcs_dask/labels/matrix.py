"""A sparse matrix of labels: for each row and concept, positive, negative or unknown."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np

from pcs_dask.arrays import Array, Digests, Ints, Mask
from pcs_dask.digests import digest_each, mix

POSITIVE, UNKNOWN, NEGATIVE = 1, 0, -1


@dataclass(frozen=True, eq=False)
class LabelMatrix:
    """Each row is one of a few default rows, plus CSR entries for the cells that differ from it.

    A complete list of tags thus costs its positives, however many concepts it is negative for.
    """

    defaults: Array
    """int8, shape (default rows, concepts). Negative or unknown, so that every positive is an entry."""
    default_indices: Ints
    """The default row of each row."""
    offsets: Ints
    columns: Ints
    """Ascending within a row."""
    signs: Array

    @classmethod
    def from_entries(cls, defaults: Array, default_indices: Ints, keys: Ints, signs: Array) -> LabelMatrix:
        """`keys` are `row * concept_count + column`, ascending and unique."""
        rows, columns = np.divmod(keys, max(defaults.shape[1], 1))
        differs = signs != defaults[default_indices[rows], columns]
        offsets = _to_offsets(np.bincount(rows[differs], minlength=len(default_indices)))
        entries = columns[differs].astype(np.int32), signs[differs].astype(np.int8)
        return cls(defaults, default_indices.astype(np.int32), offsets, *entries)

    @classmethod
    def from_constant_rows(cls, negative_mask: Mask, concept_mask: Mask) -> LabelMatrix:
        """The rows of `negative_mask` are negative for the concepts of `concept_mask`; all else is unknown."""
        defaults = np.outer([UNKNOWN, NEGATIVE], concept_mask).astype(np.int8)
        return cls.from_entries(defaults, negative_mask.astype(np.int32), np.empty(0, np.int64), np.empty(0, np.int8))

    @classmethod
    def from_dense(cls, values: Array) -> LabelMatrix:
        values = np.asarray(values, np.int8)
        mostly_negative = np.count_nonzero(values == NEGATIVE, axis=1) > np.count_nonzero(values == UNKNOWN, axis=1)
        base = cls.from_constant_rows(mostly_negative, np.ones(values.shape[1], bool))
        keys = np.flatnonzero(values != base.to_dense())
        return cls.from_entries(base.defaults, base.default_indices, keys, values.ravel()[keys])

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> LabelMatrix:
        return cls(*(np.asarray(arrays[field.name]) for field in fields(cls)))

    def to_arrays(self) -> dict[str, Array]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to_dense(self) -> Array:
        """Return int8 values: 1 positive, -1 negative, 0 unknown."""
        values: Array = self.defaults[self.default_indices]
        values[self._get_entry_rows(), self.columns] = self.signs
        return values

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.defaults.shape[1]

    def __len__(self) -> int:
        return len(self.default_indices)

    def __getitem__(self, rows: Array | Sequence[int] | slice) -> LabelMatrix:
        return self.take_rows(np.arange(len(self))[rows])

    def take_rows(self, indices: Ints | Sequence[int]) -> LabelMatrix:
        """An index of -1 gives an unknown row."""
        indices = np.asarray(indices, np.intp)
        defaults, unknown_rows = self.defaults, np.flatnonzero(~self.defaults.any(axis=1))
        if not len(unknown_rows):
            defaults, unknown_rows = np.pad(defaults, ((0, 1), (0, 0))), np.array([len(defaults)])
        counts = np.append(np.diff(self.offsets), 0)[indices]
        entries = _expand_ranges(self.offsets[indices], counts)
        default_indices = np.append(self.default_indices, unknown_rows[0]).astype(np.int32)[indices]
        return LabelMatrix(defaults, default_indices, _to_offsets(counts), self.columns[entries], self.signs[entries])

    def take_concepts(self, columns: Ints | Sequence[int]) -> LabelMatrix:
        """A column of -1 gives an unknown concept."""
        columns = np.asarray(columns, np.intp)
        if np.array_equal(columns, np.arange(self.shape[1])):
            return self
        order = np.argsort(columns, kind="stable")
        bounds = np.searchsorted(columns[order], np.arange(self.shape[1] + 1))
        copy_counts = np.diff(bounds)[self.columns]
        targets = order[_expand_ranges(bounds[self.columns], copy_counts)]
        keys = np.repeat(self._get_entry_rows(), copy_counts) * len(columns) + targets
        key_order = np.argsort(keys, kind="stable")
        defaults = np.pad(self.defaults, ((0, 0), (0, 1)))[:, columns]
        signs = np.repeat(self.signs, copy_counts)[key_order]
        return self.from_entries(defaults, self.default_indices, keys[key_order], signs)

    def combine(self, other: LabelMatrix, function: Callable[[Array, Array], Array]) -> LabelMatrix:
        """Apply an elementwise function to two matrices of one shape. It must give no positive without one."""
        pairs = self.default_indices.astype(np.int64) * len(other.defaults) + other.default_indices
        used_pairs, pair_indices = np.unique(pairs, return_inverse=True)
        first, second = np.divmod(used_pairs, max(len(other.defaults), 1))
        defaults, merged = _deduplicate_rows(function(self.defaults[first], other.defaults[second]).astype(np.int8))
        keys = np.sort(np.concatenate([self._get_keys(), other._get_keys()]), kind="stable")
        keys = keys[np.diff(keys, prepend=-1) > 0]
        signs = function(self._get_signs(keys), other._get_signs(keys))
        return self.from_entries(defaults, merged[pair_indices], keys, signs)

    @property
    def labelled_mask(self) -> Mask:
        """The rows that have any known value."""
        return np.asarray(self.count_by_row(UNKNOWN) < self.shape[1])

    def count_by_row(self, sign: int) -> Ints:
        counts = (self.defaults == sign).sum(axis=1)[self.default_indices]
        return self._add_entries(counts, self._get_entry_rows(), sign)

    def count_by_concept(self, sign: int) -> Ints:
        counts = np.bincount(self.default_indices, minlength=len(self.defaults)) @ (self.defaults == sign)
        return self._add_entries(counts, self.columns, sign)

    @property
    def is_single_label(self) -> bool:
        """Whether every row has exactly one positive among two or more concepts."""
        return self.shape[1] > 1 and bool((self.count_by_row(POSITIVE) == 1).all())

    def get_rarest_concepts(self) -> Ints:
        """Return each row's rarest positive concept, or -1. Stratifying by these gives every concept its share."""
        commonest_first = np.argsort(-self.count_by_concept(POSITIVE), kind="stable")
        positive, ranks = self.signs == POSITIVE, np.full(len(self), -1)
        np.maximum.at(ranks, self._get_entry_rows()[positive], np.argsort(commonest_first)[self.columns[positive]])
        return np.append(commonest_first, -1)[ranks]

    def hash_rows(self, concepts: Sequence[str]) -> Digests:
        """Hash each row's known values by concept name, whatever the column order. An unlabelled row gives 0."""
        names = digest_each(concept.encode() for concept in concepts)
        # Indexed by sign and column. A row's hash is the sum of its cells', modulo 2^64.
        cell_hashes = np.stack([np.zeros_like(names), mix(names, 1), mix(names, 2)])
        default_hashes = cell_hashes[self.defaults, np.arange(len(names))].sum(axis=1, dtype=np.uint64)
        hashes: Digests = default_hashes[self.default_indices]
        changes = cell_hashes[self.signs, self.columns] - cell_hashes[self._get_replaced_signs(), self.columns]
        np.add.at(hashes, self._get_entry_rows(), changes)
        return hashes

    def _get_entry_rows(self) -> Ints:
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def _get_keys(self) -> Ints:
        return self._get_entry_rows() * self.shape[1] + self.columns

    def _get_replaced_signs(self) -> Array:
        """Return the default value of each entry's cell."""
        return np.asarray(self.defaults[np.repeat(self.default_indices, np.diff(self.offsets)), self.columns])

    def _get_signs(self, keys: Ints) -> Array:
        """Return the values at ascending `keys`, which include those of all entries."""
        rows, columns = np.divmod(keys, max(self.shape[1], 1))
        signs: Array = self.defaults[self.default_indices[rows], columns]
        signs[np.searchsorted(keys, self._get_keys())] = self.signs
        return signs

    def _add_entries(self, default_counts: Ints, groups: Ints, sign: int) -> Ints:
        added, removed = groups[self.signs == sign], groups[self._get_replaced_signs() == sign]
        size = len(default_counts)
        return default_counts + np.bincount(added, minlength=size) - np.bincount(removed, minlength=size)


def _to_offsets(counts: Ints) -> Ints:
    return np.cumulative_sum(counts, dtype=np.int64, include_initial=True)


def _expand_ranges(starts: Ints, counts: Ints) -> Ints:
    """Concatenate `range(start, start + count)` for each pair."""
    offsets = _to_offsets(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def _deduplicate_rows(rows: Array) -> tuple[Array, Ints]:
    _, first, inverse = np.unique(digest_each(np.ascontiguousarray(rows)), return_index=True, return_inverse=True)
    return rows[first], inverse
