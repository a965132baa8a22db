"""How far new rows lie from the rows that came before them."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from pcs_dask.arrays import Mask
from pcs_dask.engine.selection import InSplit, sample_rows, with_split_counts
from pcs_dask.engine.session import Session
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import Partition, Source
from pcs_dask.stages.inputs import choose_training_split, get_vectors
from pcs_dask.steps.statistics import compute_statistics

SAMPLED_ROWS, SAMPLED_PARTITIONS = 512, 4


def measure_drift(source: Source, earlier_count: int, train: str | None, session: Session) -> float | None:
    """Return the distance from the earlier training rows' mean to the new rows', in units of the former's spread.

    What sampling alone would put between the means is taken off, so rows of the same kind give about 0.
    """
    if not 0 < earlier_count < source.row_count:
        return None
    split = (source.train or train) or choose_training_split(with_split_counts(source, session), None)
    stops = list(
        zip(source.partitions, accumulate(partition.row_count for partition in source.partitions), strict=True)
    )
    earlier = _subsample_partitions(
        source, [partition for partition, stop in stops if stop - partition.row_count < earlier_count]
    )
    later = _subsample_partitions(source, [partition for partition, stop in stops if stop > earlier_count])
    training = sample_rows(earlier, session, partial(_is_between, split, 0, earlier_count), SAMPLED_ROWS)
    new = sample_rows(later, session, partial(_is_between, "all", earlier_count, source.row_count), SAMPLED_ROWS)
    if len(training) < 2 or not len(new):
        return None
    old, recent = (
        compute_statistics(get_vectors(replace(rows, source=source), session), session.executor(0), "drift")
        for rows in (training, new)
    )
    if not (variance := old.variance * old.count / max(old.count - 1, 1)):
        return None
    distance = float(np.sum((old.mean - recent.mean) ** 2))
    return float(np.sqrt(max(distance / variance - 1 / old.count - 1 / recent.count, 0)))


def _subsample_partitions(source: Source, partitions: list[Partition]) -> Source:
    return replace(source, partitions=partitions[:: -(-len(partitions) // SAMPLED_PARTITIONS)])


def _is_between(split: str, start: int, stop: int, catalog: Catalog) -> Mask:
    return InSplit(split)(catalog) & (catalog.positions >= start) & (catalog.positions < stop)
