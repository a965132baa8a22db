"""A run's tags as Arrow tables, with each tag's probability and origin."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from pcs_dask.arrays import Ints, Mask
from pcs_dask.columns import index_in, strings, take, to_numpy
from pcs_dask.kernels.calibration import TagRule
from pcs_dask.labels.matrix import POSITIVE
from pcs_dask.rows import iterate_runs
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.stores import describe_output
from pcs_dask.stages.models.label_changes import find_concepts
from pcs_dask.stages.models.stored_labels import StoredLabels
from pcs_dask.storage.models import SavedModel
from pcs_dask.storage.outputs.tags import TagTable, get_score_columns

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "split": pa.string(),
        "tags": pa.list_(pa.string()),
        "probabilities": pa.list_(pa.float64()),
        "origins": pa.list_(pa.string()),
    }
)
ORIGINS = ("prediction", "label")


def iterate_tag_tables(table: TagTable, model: SavedModel) -> Iterator[pa.Table]:
    """Yield the valid rows, one chunk at a time. A concept that only the labels have gets a null probability."""
    stored, rule = StoredLabels.read(model), TagRule.from_step(model.classifier, None)
    score_columns, concepts = get_score_columns(model.concepts), strings(model.concepts)
    for partition in describe_output(table)["partitions"]:
        catalog = partition.read_catalog()
        catalog = catalog[catalog.valid_mask]
        for run in iterate_runs(chunks := catalog.positions // table.header.chunk_rows):
            rows, part = catalog[run], table.read_columns(int(chunks[run.start]), ["id", "tags", *score_columns])
            if not part["id"].combine_chunks().equals(rows.ids):
                raise table.make_update_error()
            tags = part["tags"].combine_chunks()
            names, parents = tags.flatten().cast(pa.large_string()), to_numpy(tags.value_parent_indices())
            scores = np.stack([to_numpy(part[name].combine_chunks()) for name in score_columns], axis=1)
            columns = index_in(names, concepts)
            probabilities = pa.array(
                rule.get_probabilities(scores)[parents, columns].astype(float).round(4), mask=columns < 0
            )
            is_label = _mark_labels(stored, rows, parents, names) if stored else np.zeros(len(names), bool)
            origins = take(strings(ORIGINS), is_label.astype(np.intp))
            lists = (pa.ListArray.from_arrays(tags.offsets, values) for values in (names, probabilities, origins))
            yield pa.table([rows.ids, rows.splits, *lists], names=SCHEMA.names).cast(SCHEMA)


def _mark_labels(stored: StoredLabels, rows: Catalog, parents: Ints, names: pa.Array) -> Mask:
    """Return whether each tag, given by its row in `parents` and its name, is a positive label."""
    labels, encoded = stored.align(rows), names.dictionary_encode()
    columns = find_concepts(encoded.dictionary.to_pylist(), stored.concepts)[to_numpy(encoded.indices)]
    labelled_mask, is_label = labels.labelled_mask, np.zeros(len(names), bool)
    candidates = np.flatnonzero(labelled_mask[parents] & (columns >= 0))
    dense_rows = (np.cumsum(labelled_mask) - 1)[parents[candidates]]
    is_label[candidates] = labels[labelled_mask].to_dense()[dense_rows, columns[candidates]] == POSITIVE
    return is_label
