"""Groups of rows with close fingerprints, found out of core.

Each row's fingerprint goes to one bucket for each of its words, chosen by that word's leading bits. A task sorts one
bucket by the orderings that start in that word, and links close neighbours. The driver sees only the linked rows.
"""

from dataclasses import dataclass

import numpy as np

from pcs_dask.arrays import Digests, Ints
from pcs_dask.columns import Columns
from pcs_dask.engine.reduction import reduce_rows
from pcs_dask.engine.selection import Selection
from pcs_dask.engine.session import Session
from pcs_dask.engine.shuffle import Buckets, Piece, Shuffle, count_buckets, gather, merge_buckets
from pcs_dask.kernels import fingerprints
from pcs_dask.kernels.fingerprints import ORDERING_COUNT, WORD_COUNT
from pcs_dask.queries.descriptors import Descriptor
from pcs_dask.sources.source import Source

SPILL_ROWS = 2**16
"""Fingerprints are combined up to this count before they are scattered, so that small tasks give no tiny pieces."""


@dataclass(frozen=True, kw_only=True, eq=False)
class FingerprintTable(Columns):
    positions: Ints
    words: Digests


NO_FINGERPRINTS = FingerprintTable(positions=np.empty(0, np.int64), words=np.empty((0, WORD_COUNT), np.uint64))


def group_rows(source: Source, descriptor: Descriptor, shuffle: Shuffle, session: Session) -> tuple[Ints, Ints]:
    """Return the ascending positions of the rows that have a copy, and for each the first position of its group."""
    prefix_bits = (count_buckets(source.row_count) - 1).bit_length()
    scatter = _Scatter(descriptor, shuffle.for_tasks(source.row_count // SPILL_ROWS + 1), prefix_bits)
    total = reduce_rows("fingerprint", source, scatter.map_chunk, scatter.combine, session) or _Partial(
        NO_FINGERPRINTS, {}
    )
    tasks = [(bucket >> prefix_bits, pieces) for bucket, pieces in scatter.spill(total).buckets.items()]
    executor = session.executor(source.row_count * source.template.row_work)
    links: list[Ints] = [np.empty((2, 0), np.int64)]
    with session.reporter.bar("link buckets", len(tasks)) as advance:
        for result in executor.map("link", _link_bucket, tasks, fingerprints.get_max_distance(descriptor.min_cosine)):
            links.append(result)
            advance(1)
    positions, nodes = np.unique(np.hstack(links), return_inverse=True)
    return positions, positions[fingerprints.connect_pairs(nodes[0], nodes[1], len(positions))]


@dataclass(frozen=True)
class _Partial:
    pending: FingerprintTable
    buckets: Buckets


@dataclass(frozen=True)
class _Scatter:
    descriptor: Descriptor
    shuffle: Shuffle
    prefix_bits: int

    def map_chunk(self, selection: Selection) -> _Partial:
        tables, start = [NO_FINGERPRINTS], 0
        for batch in self.descriptor.apply(selection.rows, selection.source).iterate_batches():
            positions, valid_mask = selection.catalog.positions[start : (start := start + len(batch))], batch.valid_mask
            if valid_mask.any():
                hyperplanes = fingerprints.draw_hyperplanes(self.descriptor.width)
                words = fingerprints.compute_fingerprints(batch.values, hyperplanes, batch.content_hashes[valid_mask])
                tables.append(FingerprintTable(positions=positions[valid_mask], words=words))
        return self.spill(_Partial(FingerprintTable.concatenate(tables), {}), SPILL_ROWS)

    def combine(self, first: _Partial, second: _Partial) -> _Partial:
        pending = FingerprintTable.concatenate([first.pending, second.pending])
        return self.spill(_Partial(pending, merge_buckets([first.buckets, second.buckets])), SPILL_ROWS)

    def spill(self, partial: _Partial, min_row_count: int = 1) -> _Partial:
        if len(table := partial.pending) < min_row_count:
            return partial
        prefixes = (table.words >> np.uint64(32)).astype(np.int64) >> (32 - self.prefix_bits)
        scattered = (
            self.shuffle.scatter(table, prefixes[:, word] | word << self.prefix_bits) for word in range(WORD_COUNT)
        )
        return _Partial(NO_FINGERPRINTS, merge_buckets([partial.buckets, *scattered]))


def _link_bucket(word: int, pieces: list[Piece], max_distance: int) -> Ints:
    """Return pairs of positions, shape (2, links)."""
    table, per_word = gather(pieces, NO_FINGERPRINTS), ORDERING_COUNT // WORD_COUNT
    roots = fingerprints.find_components(table.words, range(word * per_word, (word + 1) * per_word), max_distance)
    linked = np.flatnonzero(roots != np.arange(len(roots)))
    return table.positions[np.stack([linked, roots[linked]])]
