"""Giving rows their lasting splits: before any step is fitted, and later whenever a row gets its first label."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from pcs_dask.arrays import Mask
from pcs_dask.columns import Strings, is_blank, is_in
from pcs_dask.commands.run.inputs import RunInputs
from pcs_dask.engine.selection import Selection, make_empty_catalog, sample_rows, with_split_counts
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import Source
from pcs_dask.stages.factories import MAX_FIT_ROWS, ProjectionFactory
from pcs_dask.stages.inputs import choose_training_split, validate_disjoint_splits
from pcs_dask.stages.labelled_rows import LabelledRows, join_rows, select_candidates
from pcs_dask.stages.models.training import Trainer
from pcs_dask.stages.settings import Overwrite
from pcs_dask.stages.splits import apply_split_table, assign_splits, hold_out, record_splits
from pcs_dask.storage.outputs.store import Store
from pcs_dask.storage.records import CorruptionError
from pcs_dask.storage.run_directory import SplitTable

MIN_SPLIT_ROWS = 2048
"""Where fewer rows are labelled, unlabelled ones get a split too, so that the steps have enough rows to fit on."""


def prepare_splits(inputs: RunInputs) -> SplitTable:
    """Return the splits that the stores are written with, and refuse now what would fail after hours of extraction."""
    table = known = inputs.splits
    if inputs.like or not _may_fit(inputs):
        return known
    source, labelled = apply_split_table(inputs.source, known), None
    session = inputs.session if inputs.is_first else inputs.session.without_reports()
    # In a later run the labels may name rows that were renamed, which only the stores can tell.
    with suppress(*[InputError] * (not inputs.is_first)):
        if inputs.files:
            labelled = join_rows(
                select_candidates(source, inputs.files, session), inputs.files, session.reporter, inputs.answer_files
            )
            labelled, table = assign_splits(labelled, inputs.files, known, inputs.session, inputs.holds_out)
    if inputs.holds_out:
        table = _split_unlabelled_rows(
            source,
            table,
            MIN_SPLIT_ROWS if inputs.files else MAX_FIT_ROWS,
            session.without_reports() if labelled else session,
        )
    _validate_before_work(inputs, with_split_counts(apply_split_table(inputs.source, table), session), labelled)
    if table is not known and inputs.is_writable:
        inputs.directory.write_splits(table)
    return table


def _may_fit(inputs: RunInputs) -> bool:
    with suppress(CorruptionError):
        stores = [Store.find(inputs.directory.get_output(stage)) for stage in inputs.route]
        is_settled = all(store and store.is_published and not store.is_provisional for store in stores)
        return inputs.is_first or inputs.job.overwrite or not is_settled
    return True


def _split_unlabelled_rows(source: Source, table: SplitTable, total_count: int, session: Session) -> SplitTable:
    """Labels may come later. They could not be evaluated if the steps had been fitted on every row."""
    if len(table) >= total_count:
        return table
    sample = sample_rows(source, session, partial(_is_unsplit, table.ids), total_count - len(table))
    assigned = hold_out(sample, np.ones(len(sample), bool), np.full(len(sample), -1), table, session)
    return record_splits(table, sample, assigned)


def _is_unsplit(assigned_ids: Strings, catalog: Catalog) -> Mask:
    return catalog.valid_mask & is_blank(catalog.splits) & ~is_in(catalog.ids, assigned_ids)


def _validate_before_work(inputs: RunInputs, source: Source, labelled: LabelledRows | None) -> None:
    job, started, session = inputs.job, inputs.directory.list_started_outputs(), inputs.session
    if "reduce" in inputs.route and "reduce" not in started:
        ProjectionFactory.from_job(job, source).plan(source, session)
    if (labelled or inputs.descriptions) and "train" not in started:
        rows = labelled or LabelledRows.without_labels(Selection(source, make_empty_catalog()))
        rows = replace(rows, selection=Selection(source, rows.catalog))
        trainer = Trainer(inputs.directory.get_output("train"), None, job, Overwrite.NEVER, session.without_reports())
        replace(trainer, requested_descriptions=inputs.descriptions).make_request(rows)[0].validate()
    if labelled and job.test:
        validate_disjoint_splits(source, choose_training_split(source, job.train), job.test)
