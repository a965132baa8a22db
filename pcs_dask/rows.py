"""A handle on some rows of a source. It is small enough to send to a worker, which reads the rows itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Protocol, runtime_checkable

import numpy as np

from pcs_dask.arrays import Array, Digests, Floats, Ints, Mask
from pcs_dask.digests import digest_each
from pcs_dask.errors import InputError
from pcs_dask.text import MIB

BATCH_BYTES = 8 * MIB
"""What a reader yields at once: large enough to hide Python, small enough to stay in the last cache."""

IMAGE_WORK_BYTES = 32 * MIB
"""Encoding an image takes about as long as streaming a few times this much, so work has one unit."""

TASK_WORK_BYTES = 256 * MIB
"""The work in one task: enough to hide the scheduler, and little to lose in a crash."""

type Transform = Callable[[Any], Any]


@dataclass(frozen=True)
class EmbeddedRows:
    """Rows together with their packed text-aligned embeddings, which later steps pass on and stores keep."""

    values: Array
    embeddings: Array
    """uint8, shape (rows, embedding_bytes)."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: slice | Ints | Mask) -> EmbeddedRows:
        return EmbeddedRows(self.values[index], self.embeddings[index])


def drop_embeddings(values: Array | EmbeddedRows) -> Array:
    return values.values if isinstance(values, EmbeddedRows) else values


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a `Rows`."""

    values: Any
    """The usable rows only: a matrix, or a list of images."""
    content_hashes: Digests
    """For every row, a digest of the image file or raw vector that it goes back to."""
    problems: dict[int, str] = field(default_factory=dict)
    """Why a row is not usable, by its place in the batch."""

    def __len__(self) -> int:
        return len(self.content_hashes)

    @property
    def valid_mask(self) -> Mask:
        mask = np.ones(len(self), bool)
        mask[list(self.problems)] = False
        return mask

    def split(self, count: int) -> tuple[Batch, Batch]:
        """Return the first `count` rows, and the others."""
        first = {index: reason for index, reason in self.problems.items() if index < count}
        rest = {index - count: reason for index, reason in self.problems.items() if index >= count}
        cut = count - len(first)
        return Batch(self.values[:cut], self.content_hashes[:count], first), Batch(
            self.values[cut:], self.content_hashes[count:], rest
        )


class Reader(Protocol):
    def read(self, positions: Ints, *details: Array) -> Iterator[Batch]: ...


@runtime_checkable
class Viewer(Protocol):
    def view(self, positions: Ints) -> Floats | None:
        """Return the rows without copying them, if they lie in memory as one float32 matrix."""


@runtime_checkable
class ContentHasher(Protocol):
    def hash_contents(self, positions: Ints, *details: Array) -> Digests:
        """Return the rows' content hashes without decoding them."""


@dataclass(frozen=True)
class Rows:
    reader: Reader
    positions: Ints
    width: int
    """Values in a row; 0 for images."""
    details: tuple[Array, ...] = ()
    """What else the reader needs for each row, such as its path or checksum."""
    row_group: int = 1
    """The source decodes this many rows together, so a task should take all of them."""
    transforms: tuple[Transform, ...] = ()
    work_bytes: int = 0
    """The cost of one row, where it is more than its size."""
    remote: bool = False
    """Reading is mostly waiting, so the next batch is read while this one is in use."""

    @classmethod
    def from_reader(cls, reader: Reader, width: int, **costs: Any) -> Rows:
        """Return a template without rows, as a `Source` has."""
        return cls(reader, np.empty(0, np.int64), width, **costs)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: slice | Ints | Mask) -> Rows:
        return replace(self, positions=self.positions[index], details=tuple(d[index] for d in self.details))

    @property
    def row_work(self) -> int:
        return max(self.work_bytes, 4 * self.width)

    def then(self, transform: Transform, width: int) -> Rows:
        return replace(self, width=width, transforms=(*self.transforms, transform), work_bytes=self.row_work)

    def iterate_batches(self) -> Iterator[Batch]:
        batches = self.reader.read(self.positions, *self.details)
        for batch in _prefetch(batches) if self.remote else batches:
            values = batch.values
            for transform in self.transforms:
                values = transform(values) if len(values) else values
            yield replace(batch, values=values)

    def hash_contents(self) -> Digests:
        if isinstance(self.reader, ContentHasher):
            return self.reader.hash_contents(self.positions, *self.details)
        batches = self.reader.read(self.positions, *self.details)
        return np.concatenate([np.empty(0, np.uint64), *(batch.content_hashes for batch in batches)])

    def iterate_matrices(self) -> Iterator[Floats]:
        """Yield the values of rows that are all known to be usable."""
        for batch in self.iterate_batches():
            if batch.problems:
                raise InputError(f"a row became unreadable during the command: {next(iter(batch.problems.values()))}.")
            yield drop_embeddings(batch.values)

    def load(self) -> Floats:
        if isinstance(self.reader, Viewer) and not self.transforms:
            view = self.reader.view(self.positions)
            if view is not None:
                return view
        out, done = np.empty((len(self), self.width), np.float32), 0
        for values in self.iterate_matrices():
            if len(values) == len(self):
                return values
            out[done : done + len(values)] = values
            done += len(values)
        return out

    def split_into_slices(self, max_rows: int) -> list[slice]:
        """Cut the rows into runs of about `max_rows`, never inside a band."""
        row_groups = self.positions // self.row_group
        cuts = np.arange(max(max_rows, 1), len(self), max(max_rows, 1))
        if self.row_group > 1:
            starts = np.flatnonzero(np.diff(row_groups, prepend=-1))
            cuts = starts[np.searchsorted(starts, cuts, side="right") - 1]
        edges = np.unique([0, *cuts.tolist(), len(self)]).tolist()
        return [slice(start, stop) for start, stop in pairwise(edges)]

    def split_into_parts(self, max_work_bytes: int, at_least: int = 8) -> list[Rows]:
        """Cut the rows into tasks. The cut never depends on the cluster, so neither do sums over it."""
        spread = max(-(-len(self) // at_least), MIB // self.row_work)
        return [self[part] for part in self.split_into_slices(min(max_work_bytes // self.row_work, spread))]


def _prefetch(batches: Iterator[Batch]) -> Iterator[Batch]:
    with ThreadPoolExecutor(1, "pcs-dask-read") as pool:
        coming = pool.submit(next, batches, None)
        while (batch := coming.result()) is not None:
            coming = pool.submit(next, batches, None)
            yield batch


def iterate_runs(values: Ints) -> Iterator[slice]:
    """Yield the stretches over which `values` stays the same."""
    edges = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)] if len(values) else []
    return map(slice, edges, edges[1:])


def to_finite_float32(values: Array) -> tuple[Floats, Mask]:
    """Return the rows as float32, and which are finite. A row whose squares would overflow later is not."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.ascontiguousarray(values, np.float32)
        return values, np.isfinite(np.vecdot(values, values))


def make_validated_batch(values: Array, positions: Ints, source: str, skip_nan: bool) -> Batch:
    """Turn a foreign array's rows into a batch of finite float32 values."""
    values, finite = to_finite_float32(values)
    content_hashes = digest_each(values)
    if finite.all():
        return Batch(values, content_hashes)
    if not skip_nan:
        raise InputError(
            f"row {positions[np.argmin(finite)]} of {source} holds NaN, infinity or values too large for float32. "
            "Correct it, or pass --skip-nan to leave such rows out."
        )
    return Batch(
        values[finite], content_hashes, dict.fromkeys(np.flatnonzero(~finite).tolist(), "NaN or infinite values")
    )
