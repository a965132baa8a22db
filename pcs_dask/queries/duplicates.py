"""Groups of exact and near copies."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from pcs_dask.arrays import Ints
from pcs_dask.columns import index_in, is_blank, take
from pcs_dask.engine.selection import has_id, select_rows
from pcs_dask.engine.session import Session
from pcs_dask.engine.update.operation import open_shuffle
from pcs_dask.errors import InputError
from pcs_dask.queries.collection import Collection
from pcs_dask.queries.descriptors import fit_descriptor
from pcs_dask.queries.grouping import group_rows
from pcs_dask.queries.scan import has_position
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import Source

type Basis = Literal["images", "vectors"]


@dataclass(frozen=True)
class Duplicates:
    """One entry for each row that has a copy, sorted by group. Groups are numbered from 1, by their first row."""

    groups: Ints
    ids: list[str]
    cross_split_groups: list[int]
    """The groups with rows in more than one split."""
    basis: Basis
    min_similarity: float


def find_duplicates(
    collection: Collection, session: Session, by: Basis | None = None, min_similarity: float | None = None
) -> Duplicates:
    if min_similarity is not None and not 0 < min_similarity <= 1:
        raise InputError(f"--min-similarity is a cosine above 0 and at most 1, not {min_similarity!r}.")
    source = _choose_source(collection, by, session)
    descriptor = fit_descriptor(source, session)
    descriptor = replace(descriptor, min_cosine=min_similarity or descriptor.min_cosine)
    with open_shuffle(None, session) as shuffle:
        positions, roots = group_rows(source, descriptor, shuffle, session)
    linked = select_rows(source, session, partial(has_position, positions)).catalog
    # The images may include some that the store lacks, and only the store knows the splits.
    rows = (
        linked
        if source is collection.vectors
        else select_rows(collection.vectors, session, partial(has_id, linked.ids)).catalog
    )
    rows = rows[rows.valid_mask]
    groups, rows = _number_groups(roots[index_in(rows.ids, linked.ids)], rows)
    basis: Basis = "images" if source.holds_images else "vectors"
    return Duplicates(
        groups, rows.ids.to_pylist(), _list_cross_split_groups(groups, rows), basis, descriptor.min_cosine
    )


def _choose_source(collection: Collection, by: Basis | None, session: Session) -> Source:
    if by not in (None, "images", "vectors"):
        raise InputError(f"--by takes images or vectors, not {by!r}.")
    try:
        images = None if by == "vectors" else collection.open_images(session)
    except InputError as error:
        if by:
            raise
        session.reporter.warn(
            f"comparing vectors, which finds fewer resized copies, since the images are absent: {error}"
        )
        return collection.vectors
    if by == "images" and not images:
        raise InputError(f"{collection} was made from vectors, so it has no images to compare. Leave out --by.")
    return images or collection.vectors


def _number_groups(roots: Ints, rows: Catalog) -> tuple[Ints, Catalog]:
    """Return the rows of groups that still have two members, sorted by group, and their group numbers."""
    _, first_indices, inverse, sizes = np.unique(roots, return_index=True, return_inverse=True, return_counts=True)
    kept = np.flatnonzero(sizes[inverse] > 1)
    groups = np.unique(first_indices[inverse[kept]], return_inverse=True)[1] + 1
    order = np.argsort(groups, kind="stable")
    return groups[order], rows[kept[order]]


def _list_cross_split_groups(groups: Ints, rows: Catalog) -> list[int]:
    with_split = np.flatnonzero(~is_blank(rows.splits))
    groups, splits = groups[with_split], take(rows.splits, with_split)
    differs = (np.diff(groups) == 0) & (np.diff(index_in(splits, splits)) != 0)
    return np.unique(groups[1:][differs]).tolist()
