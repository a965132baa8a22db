"""The rows of a source that label files refer to. They are the only rows that the driver holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
import pyarrow.compute as pc

from pcs_dask.arrays import Ints, Mask
from pcs_dask.columns import Strings, index_in, is_blank, take, to_numpy
from pcs_dask.engine.selection import Selection, select_rows, with_split_counts
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.labels.files import read_label_files
from pcs_dask.labels.id_filter import IdFilter
from pcs_dask.labels.joining import Candidates, find_rows, get_splits, join_labels
from pcs_dask.labels.matrix import LabelMatrix
from pcs_dask.labels.model import Labels
from pcs_dask.options.job import Job
from pcs_dask.progress import Reporter, SilentReporter
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.overlays import SplitOverlay
from pcs_dask.sources.source import Source
from pcs_dask.stages.inputs import open_input
from pcs_dask.storage.location import Location

EXAMPLE_ROWS = 2


@dataclass(frozen=True)
class LabelledRows:
    """Valid rows and their labels. Some rows may have none, such as those that only an earlier model had labels for."""

    selection: Selection
    labels: Labels
    answer_mask: Mask
    """The rows whose only labels are review answers. They are not a random sample, so they train and never test."""

    @classmethod
    def without_labels(cls, selection: Selection) -> LabelledRows:
        selection = selection[selection.catalog.valid_mask]
        labels = Labels("no labels", None, [], LabelMatrix.from_dense(np.zeros((len(selection), 0))))
        return cls(selection, labels, np.zeros(len(selection), bool))

    def __len__(self) -> int:
        return len(self.selection)

    def __getitem__(self, index: Ints | Mask) -> LabelledRows:
        rows = np.arange(len(self))[index]
        return LabelledRows(self.selection[rows], self.labels.take_rows(rows), self.answer_mask[rows])

    @property
    def catalog(self) -> Catalog:
        return self.selection.catalog

    def get_training_rows(self, split: str) -> LabelledRows:
        return self[self.labels.matrix.labelled_mask & (self.catalog.in_split(split) | self.answer_mask)]

    def get_test_rows(self, split: str | None) -> LabelledRows:
        in_split = self.catalog.in_split(split) if split else False
        return self[self.labels.matrix.labelled_mask & in_split & ~self.answer_mask]


def open_with_splits(location: Location, job: Job, session: Session) -> tuple[Source, list[Labels]]:
    """Open a source and its label files, and give its rows the splits that those name."""
    source = open_input(location, job, session)
    files = read_label_files(job, source.collection, session.reporter)
    return add_label_splits(source, files, session), files


def open_labelled(location: Location, job: Job, session: Session, purpose: str) -> LabelledRows:
    source, files = open_with_splits(location, job, session)
    if not files:
        raise InputError(f"{purpose} needs labels. Pass --labels.")
    return join_rows(select_candidates(source, files, session), files, session.reporter)


def add_label_splits(source: Source, files: Sequence[Labels], session: Session) -> Source:
    """Return the source with the files' splits on its rows that have none, and with its split counts."""
    if files := [file for file in files if file.splits]:
        candidates = select_candidates(source, files, session)
        splits = get_file_splits(candidates, files)
        rows = np.flatnonzero(~is_blank(splits))
        source = source.with_overlay(SplitOverlay(take(candidates.catalog.ids, rows), take(splits, rows)))
    return with_split_counts(source, session)


def select_candidates(source: Source, files: Sequence[Labels], session: Session) -> Selection:
    return select_rows(source, session, partial(_mark_candidates, IdFilter.from_files(files)))


def get_file_splits(candidates: Selection, files: Sequence[Labels]) -> Strings:
    return get_splits(files, _describe(candidates))


def join_rows(
    candidates: Selection, files: Sequence[Labels], reporter: Reporter, answer_files: Sequence[Labels] = ()
) -> LabelledRows:
    """`answer_files` are those of `files` that hold review answers."""
    described = _describe(candidates)
    labels, answer_mask = join_labels(files, described, reporter), np.zeros(len(candidates), bool)
    if answer_files:
        others = [file for file in files if file not in answer_files]
        answer_mask = labels.matrix.labelled_mask
        if others:
            answer_mask &= ~join_labels(others, described, SilentReporter()).matrix.labelled_mask
    return LabelledRows(candidates, labels, answer_mask)[candidates.catalog.valid_mask]


def resolve_ids(source: Source, ids: list[str], session: Session) -> dict[str, str]:
    """Return the current id of each row that `ids` refer to, as the ids of a label file would."""
    file = Labels("", ids, [], LabelMatrix.from_dense(np.zeros((len(ids), 0))))
    candidates = select_candidates(source, [file], session)
    rows = find_rows(ids, _describe(candidates), ignore_zeros=False)
    return dict(zip(compress(ids, rows >= 0), candidates.catalog.get_ids(rows[rows >= 0]), strict=True))


def find_by_any_id(catalog: Catalog, ids: Strings) -> Ints:
    """Return the index in `ids` of each row's id or, failing that, of an id that it had and no row has now; or -1."""
    indices = index_in(catalog.ids, ids)
    renamed = np.flatnonzero((indices < 0) & ~is_blank(catalog.former_ids))
    lines = pc.split_pattern(take(catalog.former_ids, renamed), "\n")
    former = index_in(lines.flatten(), ids)
    is_free = (former >= 0) & ~np.isin(former, indices)
    indices[renamed[to_numpy(pc.list_parent_indices(lines))[is_free]]] = former[is_free]
    return indices


def _mark_candidates(id_filter: IdFilter, catalog: Catalog) -> Mask:
    mask, renamed = id_filter(catalog.ids), np.flatnonzero(~is_blank(catalog.former_ids))
    mask[renamed] |= id_filter(take(catalog.former_ids, renamed))
    return mask | (catalog.positions < EXAMPLE_ROWS)


def _describe(candidates: Selection) -> Candidates:
    source, catalog = candidates.source, candidates.catalog
    return Candidates(
        source_name=str(source),
        ids=catalog.ids,
        valid_mask=catalog.valid_mask,
        former_ids=catalog.former_ids,
        numbered=source.state.numbered,
        row_count=source.row_count,
        waiting_count=source.waiting_count,
        width=source.template.width,
        example_ids=catalog.ids[:EXAMPLE_ROWS].to_pylist(),
        in_natural_order=source.state.in_natural_order,
    )
