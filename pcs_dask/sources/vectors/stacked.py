"""Several files as one matrix, the rows of each below those of the one before."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pcs_dask.arrays import Array, Digests, Ints
from pcs_dask.errors import InputError
from pcs_dask.sources.vectors.matrix import Matrix
from pcs_dask.storage.location import Location


@dataclass(frozen=True, kw_only=True)
class Stacked(Matrix):
    parts: tuple[Matrix, ...]
    starts: Ints

    @classmethod
    def from_parts(cls, parts: Sequence[Matrix], location: Location) -> Stacked:
        for part in parts:
            part.validate()
            validate_same_width(part.location, part.shape[1], parts[0].location, parts[0].shape[1])
        starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        return cls(
            location=location,
            shape=(int(starts[-1]), parts[0].shape[1]),
            dtype=np.dtype(np.float32 if all(part.dtype.itemsize <= 4 for part in parts) else np.float64),
            chunk_shape=(
                max(min(part.chunk_shape[0], part.shape[0]) for part in parts),
                max(part.chunk_shape[1] for part in parts),
            ),
            streams=all(part.streams for part in parts),
            parts=tuple(parts),
            starts=starts,
        )

    @property
    def held_bytes(self) -> int:
        return 2 * max(part.held_bytes for part in self.parts)

    def get_versions(self) -> Digests:
        raise NotImplementedError("each part has versions of its own")

    def iterate_pieces(self, rows: range, columns: range) -> Iterator[Array]:
        first, last = (np.searchsorted(self.starts, [rows.start, rows.stop - 1], "right") - 1).tolist()
        for part, start in zip(self.parts[first : last + 1], self.starts[first:].tolist(), strict=False):
            yield from part.iterate_pieces(
                range(max(rows.start - start, 0), min(rows.stop - start, part.shape[0])), columns
            )


def validate_same_width(file: Location, width: int, first: Location, first_width: int) -> None:
    if width != first_width:
        raise InputError(
            f"{file} has {width:,} values a vector, and {first} has {first_width:,}. "
            "Pick files of one kind with a glob in quotes, such as 'part-*.npy'."
        )
