"""A temporary row-major copy of an array whose own chunks make rows dear to read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from pcs_dask.arrays import Array, Digests
from pcs_dask.rows import BATCH_BYTES
from pcs_dask.sources.vectors.matrix import Matrix
from pcs_dask.storage.location import Location


@dataclass(frozen=True)
class Block:
    rows: range
    columns: range

    def __len__(self) -> int:
        return 1


@dataclass(frozen=True, kw_only=True)
class StagedMatrix(Matrix):
    """Each of the original's bands is cut into groups of columns, and each such block is one file of raw float32."""

    original: Matrix
    directory: Location
    group_columns: int
    row_groups: frozenset[int] = frozenset()
    """Those that have been copied. Others are read from the original."""

    @classmethod
    def from_matrix(cls, matrix: Matrix, directory: Location, block_bytes: int) -> StagedMatrix:
        chunks = 1 if matrix.streams else max(block_bytes // matrix.chunk_shape_bytes, 1)
        return cls(
            location=matrix.location,
            shape=matrix.shape,
            dtype=np.dtype(np.float32),
            chunk_shape=(1, matrix.shape[1]),
            original=matrix,
            directory=directory,
            group_columns=chunks * matrix.chunk_shape[1],
        )

    def with_row_groups(self, row_groups: Iterable[int]) -> StagedMatrix:
        return replace(self, row_groups=frozenset(row_groups))

    def get_block_file(self, block: Block) -> Location:
        return self.directory / f"{block.rows.start}-{block.columns.start}"

    def get_versions(self) -> Digests:
        return self.original.get_versions()

    def iterate_pieces(self, rows: range, columns: range) -> Iterator[Array]:
        height, step = self.original.chunk_shape[0], max(4 * BATCH_BYTES // (4 * self.shape[1]), 1)
        for row_group in range(rows.start // height, (rows.stop - 1) // height + 1):
            inside = range(max(rows.start, row_group * height), min(rows.stop, (row_group + 1) * height))
            if row_group not in self.row_groups:
                yield from self.original.iterate_pieces(inside, columns)
                continue
            for start in inside[::step]:
                count, skipped = min(step, inside.stop - start), start - row_group * height
                piece = np.empty((count, self.shape[1]), np.float32)
                for block in plan_blocks(self, [row_group]):
                    data = self.get_block_file(block).read_range(
                        4 * skipped * len(block.columns), 4 * count * len(block.columns)
                    )
                    piece[:, block.columns.start : block.columns.stop] = data.view(np.float32).reshape(count, -1)
                yield piece[:, columns.start : columns.stop]


def plan_blocks(staged: StagedMatrix, row_groups: Iterable[int]) -> list[Block]:
    (total, width), height = staged.shape, staged.original.chunk_shape[0]
    return [
        Block(
            range(row_group * height, min((row_group + 1) * height, total)),
            range(left, min(left + staged.group_columns, width)),
        )
        for row_group in row_groups
        for left in range(0, width, staged.group_columns)
    ]


def copy_block(block: Block, staged: StagedMatrix) -> None:
    with staged.get_block_file(block).writing(durable=False) as file, np.errstate(over="ignore"):
        for piece in staged.original.iterate_pieces(block.rows, block.columns):
            file.write(np.ascontiguousarray(piece, np.float32).data)
