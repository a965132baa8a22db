"""What a run's report shows of a named concept without test labels: its top and its borderline rows, and no score."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pcs_dask.columns import to_numpy
from pcs_dask.engine.session import Session
from pcs_dask.kernels.calibration import TagRule
from pcs_dask.reports.concepts import EXAMPLES_IN_ROW, MAX_EXAMPLES
from pcs_dask.storage.location import Location
from pcs_dask.storage.models import SavedModel
from pcs_dask.storage.outputs.tags import TagTable, get_score_columns
from pcs_dask.storage.records import Record

MAX_SCORES = 2**24
"""Of a larger tag table, evenly spaced parts with about this many scores are read."""
TITLES = ("Top", "Borderline, tagged", "Borderline, not tagged")

type Example = tuple[float, str, float]
"""A sort key, the row's id and its probability."""


@dataclass(frozen=True)
class _Examples:
    row_count: int
    tag_counts: list[int]
    lists: list[list[Example]]
    """For each concept in turn, one list for each of TITLES."""
    limit: int

    def __add__(self, other: _Examples) -> _Examples:
        lists = [sorted(first + second)[: self.limit] for first, second in zip(self.lists, other.lists, strict=True)]
        tag_counts = np.add(self.tag_counts, other.tag_counts).tolist()
        return _Examples(self.row_count + other.row_count, tag_counts, lists, self.limit)


def describe_unscored_concepts(
    table: TagTable, model: SavedModel, names: list[str], min_probability: float | None, session: Session
) -> list[Record]:
    header, concepts = table.header, model.concepts
    chunks = range(0, -(-header.rows // header.chunk_rows), -(-header.rows * len(concepts) // MAX_SCORES))
    parts = [table.location / table.get_chunk_keys(chunk)[0] for chunk in chunks]
    column_of = {name: column for column, name in enumerate(concepts)}
    limit = min(max(MAX_EXAMPLES // (len(TITLES) * len(names)), 1), EXAMPLES_IN_ROW)
    arguments = (
        concepts,
        [column_of[name] for name in names],
        TagRule.from_step(model.classifier, min_probability),
        limit,
    )
    total = session.executor(0).reduce("report-examples", _read_examples, _Examples.__add__, parts, *arguments)
    lists = iter(total.lists)
    return [
        {
            "name": name,
            "rows": total.row_count,
            "tagged": tag_count,
            "examples": [[title, [example[1:] for example in next(lists)]] for title in TITLES],
        }
        for name, tag_count in zip(names, total.tag_counts, strict=True)
    ]


def _read_examples(part: Location, concepts: list[str], columns: list[int], rule: TagRule, limit: int) -> _Examples:
    table = pq.ParquetFile(pa.BufferReader(part.read())).read(["id", *get_score_columns(concepts)], use_threads=False)
    scores = np.stack([to_numpy(column.combine_chunks()) for column in table.columns[1:]], axis=1)
    ids, probabilities, tagged = table["id"], rule.get_probabilities(scores), rule.apply(scores)
    lists = []
    for column in columns:
        own, is_tagged = scores[:, column], tagged[:, column]
        for keys, mask in ((-own, is_tagged), (own, is_tagged), (-own, ~is_tagged)):
            rows = np.flatnonzero(mask)
            rows = rows[np.argpartition(keys[rows], limit)[:limit]] if len(rows) > limit else rows
            examples = (
                (float(keys[row]), ids[row].as_py(), round(float(probabilities[row, column]), 2)) for row in rows
            )
            lists.append(sorted(examples))
    return _Examples(len(scores), tagged[:, columns].sum(axis=0).tolist(), lists, limit)
