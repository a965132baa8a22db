"""The Gram matrix X X^T, built on the workers from pairs of row panels."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from pcs_dask.arrays import Array
from pcs_dask.engine.executor import Executor, Handle
from pcs_dask.engine.memory_plan import get_spare_bytes
from pcs_dask.rows import Rows
from pcs_dask.text import MIB

PANEL_BYTES = 128 * MIB
MAX_INT16 = 32_767


class Gram(NamedTuple):
    """The products are `scale` times `values`, which are float32 or, in half the memory, int16."""

    values: Array
    scale: float


def estimate_gram_bytes(row_count: int, compact: bool) -> int:
    """Count the matrix, and the blocks of one triangle that it is joined from."""
    return (3 if compact else 6) * row_count**2


def compute_gram_matrix(rows: Rows, compact: bool, executor: Executor) -> Handle:
    count, panel_bytes = len(rows), min(PANEL_BYTES, get_spare_bytes(executor.memory_bytes) // 6)
    panel_rows = min(max(panel_bytes // (4 * rows.width), 1), max(-(-count // 4), 256))
    edges = np.linspace(0, count, -(-count // panel_rows) + 1).astype(int)
    pairs = list(combinations_with_replacement(map(slice, edges, edges[1:]), 2))
    pairs.sort(key=lambda pair: pair[0] == pair[1])  # Diagonal blocks cost half, so they balance the load.
    items = [_Panels(rows[first], None if first == second else rows[second]) for first, second in pairs]
    with executor.track_progress("Gram matrix", items) as tracked:
        blocks = executor.hold("train-gram", _multiply_panels, tracked, compact)
    return executor.submit("train-gram-join", _join_blocks, count, pairs, *blocks)


@dataclass(frozen=True)
class _Panels:
    first: Rows
    second: Rows | None

    def __len__(self) -> int:
        return 1


def _multiply_panels(panels: _Panels, compact: bool) -> Gram:
    first = panels.first.load()
    block = first @ (first if panels.second is None else panels.second.load()).T
    if not compact:
        return Gram(block, 1.0)
    scale = max(float(np.abs(block).max()), 1e-30) / MAX_INT16
    return Gram(np.rint(block / scale).astype(np.int16), scale)


def _join_blocks(count: int, pairs: list[tuple[slice, slice]], *blocks: Gram) -> Gram:
    gram = Gram(np.empty((count, count), blocks[0].values.dtype), max(block.scale for block in blocks))
    for (first, second), block in zip(pairs, blocks, strict=True):
        values = block.values if block.scale == gram.scale else np.rint(block.values * (block.scale / gram.scale))
        gram.values[first, second], gram.values[second, first] = values, values.T
    return gram
