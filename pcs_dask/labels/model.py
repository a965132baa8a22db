"""The labels of one file, or of several files joined to a source."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np

from pcs_dask.arrays import Array, Ints, Mask
from pcs_dask.errors import InputError
from pcs_dask.labels.matrix import NEGATIVE, POSITIVE, LabelMatrix

MAX_CONCEPTS = 25_000


class LabelKind(Enum):
    """What a file says about the cells that it does not list, which decides how it merges with other files."""

    CLASSES = auto()
    """One label an entry. It is a complete list, except on multi-label data, where it only adds that label."""
    TAG_LISTS = auto()
    """Each row lists all its tags, so it is also negative for the concepts of earlier files and of other lists."""
    INDICATORS = auto()
    """A value for each of the file's own concepts; it says nothing about others."""
    PAIRS = auto()
    """Yes or no for some pairs of id and concept. It never implies single-label data."""

    @property
    def is_complete(self) -> bool:
        return self in (LabelKind.CLASSES, LabelKind.TAG_LISTS)


@dataclass(frozen=True, eq=False)
class Labels:
    origin: str
    ids: list[str] | None
    """None for labels that go by row order."""
    concepts: list[str]
    matrix: LabelMatrix
    splits: Mapping[str, str] = field(default_factory=dict)
    """By id, or by row number where there are no ids."""
    kind: LabelKind = LabelKind.INDICATORS
    conflicts: Sequence[str] = ()
    """Ids with contradictory labels, which are left unknown."""
    has_numeric_ids: bool = False
    """The ids may have been stored as numbers, which have no leading zeros."""
    description: str = ""
    """How the file was read, for the summary: its format or its columns."""
    complete_mask: Mask | None = None
    """In merged labels, the rows whose positives do not come from, and were not changed by, a table of pairs."""

    @classmethod
    def from_cells(
        cls,
        origin: object,
        ids: Sequence[str],
        concepts: Sequence[str | None],
        signs: Sequence[int] | Array | int,
        splits: Mapping[str, str],
        kind: LabelKind,
        declared_concepts: Iterable[str] = (),
    ) -> Labels:
        """Gather (id, concept, sign) cells. A concept of None only says that the id is labelled.

        Cells that are not given are negative if `kind` is complete, and otherwise unknown.
        """
        unique_ids, rows = _encode_ids(ids)
        counts = Counter(concepts)
        counts.update(declared_concepts)
        names, column_of = merge_spellings({name: count for name, count in counts.items() if name is not None})
        validate_concept_count(origin, len(names))
        column_or_none: dict[str | None, int] = {None: -1} | column_of
        columns = np.fromiter(map(column_or_none.__getitem__, concepts), np.intp, len(concepts))
        named = columns >= 0
        given = np.broadcast_to(np.asarray(signs, np.int8), named.shape)[named]
        keys, cell_indices = np.unique(rows[named] * len(names) + columns[named], return_inverse=True)
        positive, negative = (
            np.bincount(cell_indices[given == sign], minlength=len(keys)) > 0 for sign in (POSITIVE, NEGATIVE)
        )
        base = LabelMatrix.from_constant_rows(np.full(len(unique_ids), kind.is_complete), np.ones(len(names), bool))
        values = positive.astype(np.int8) - negative
        matrix = LabelMatrix.from_entries(base.defaults, base.default_indices, keys, values)
        conflicts = [unique_ids[row] for row in np.unique(keys[positive & negative] // max(len(names), 1))]
        return cls(str(origin), unique_ids, names, matrix, splits, kind, conflicts)

    @cached_property
    def values(self) -> Array:
        """int8, shape (ids, concepts): 1 positive, -1 negative, 0 unknown."""
        return self.matrix.to_dense()

    @property
    def may_be_single_label(self) -> bool:
        """False if the labels come from tables of pairs alone."""
        return self.kind is not LabelKind.PAIRS

    @property
    def is_single_label(self) -> bool:
        """Whether each labelled row has one class. Rows that a table of pairs added or changed do not count."""
        mask = self.matrix.labelled_mask if self.complete_mask is None else self.complete_mask
        return self.may_be_single_label and bool(mask.any()) and self.matrix[mask].is_single_label

    def take_rows(self, indices: Ints) -> Labels:
        """Select rows of joined labels. An index of -1 gives an unknown row."""
        mask = None if self.complete_mask is None else np.append(self.complete_mask, False)[indices]
        return replace(self, ids=None, matrix=self.matrix.take_rows(indices), complete_mask=mask)


def validate_concept_count(origin: object, concept_count: int) -> None:
    if concept_count > MAX_CONCEPTS:
        raise InputError(
            f"{origin} has {concept_count:,} concepts; the limit is {MAX_CONCEPTS:,}. "
            "Check that the label column does not hold ids or captions, or name another with --label-column."
        )


def fold(text: str) -> str:
    """Return the form in which names are compared: letter case and Unicode composition do not count."""
    return unicodedata.normalize("NFC", text).casefold()


def merge_spellings(concepts: Iterable[str] | Mapping[str, int]) -> tuple[list[str], dict[str, int]]:
    """Return the sorted concepts, each in its commonest plain spelling, and the column of every spelling.

    Letter case, full-width letters, repeated spaces and a final period make no concept of their own.
    """
    counts = Counter(concepts)
    plain = {name: " ".join(unicodedata.normalize("NFKC", name).split()).removesuffix(".") for name in counts}
    chosen: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (plain[name] != unicodedata.normalize("NFC", name), -counts[name])):
        chosen.setdefault(fold(plain[name]), unicodedata.normalize("NFC", name))
    keys = sorted(chosen, key=lambda key: (len(key), key) if key.isdecimal() else (2**31, key))
    column = {key: index for index, key in enumerate(keys)}
    return [chosen[key] for key in keys], {name: column[fold(plain[name])] for name in counts}


def to_signs(indicators: Array, origin: object) -> Array:
    """Read 1 and 0 as positive and negative or, where there is a -1, as VOC's 1, -1 and 0. NaN is unknown."""
    if indicators.dtype.kind not in "biuf" or not (np.isin(indicators, (-1, 0, 1)) | np.isnan(indicators)).all():
        raise InputError(f"{origin} must hold only 1 and 0, or 1, -1 and 0 for unknown.")
    return (indicators == 1).astype(np.int8) - (indicators == (-1 if (indicators < 0).any() else 0))


def _encode_ids(ids: Sequence[str]) -> tuple[list[str], Ints]:
    """Return the distinct ids in order of appearance, and the index of each given id among them."""
    row_of: dict[str, int] = {}
    rows = np.fromiter((row_of.setdefault(name, len(row_of)) for name in ids), np.intp, len(ids))
    return list(row_of), rows
