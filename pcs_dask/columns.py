"""Arrow string columns, and dataclasses of columns.

Arrays are built from their buffers, because `pa.array` and `pa.scalar` spend 0.3 s on importing pandas.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pcs_dask.arrays import Array, Digests, Ints, Mask
from pcs_dask.digests import digest, mix

type Strings = pa.LargeStringArray


@dataclass(frozen=True, kw_only=True, eq=False)
class Columns:
    """A table whose fields are its columns: strings, or NumPy arrays of one or two dimensions."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, index: slice | Ints | Mask) -> Self:
        """Return a copy of some rows."""
        rows = np.arange(len(self))[index]
        columns = self._get_columns().items()
        return replace(self, **{n: c[rows] if isinstance(c, np.ndarray) else take(c, rows) for n, c in columns})

    def put(self, rows: Ints, **columns: Any) -> Self:
        """Return a table in which `rows` of the named columns have the given values."""
        return replace(self, **{name: put(getattr(self, name), rows, values) for name, values in columns.items()})

    @classmethod
    def concatenate(cls, tables: Sequence[Self]) -> Self:
        """`tables` must not be empty. Narrower two-dimensional columns are padded with zeros."""
        if len(tables) == 1:
            return tables[0]
        return cls(**{f.name: _concatenate([getattr(table, f.name) for table in tables]) for f in fields(cls)})

    def to_bytes(self, compression: str | None = "zstd") -> bytes:
        """Serialise as an Arrow IPC stream."""
        columns = self._get_columns()
        arrays = [to_arrow(column) if isinstance(column, np.ndarray) else column for column in columns.values()]
        batch, sink = pa.RecordBatch.from_arrays(arrays, list(columns)), pa.BufferOutputStream()
        options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
        with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
            writer.write_batch(batch)
        return sink.getvalue().to_pybytes()

    @classmethod
    def from_bytes(cls, data: Any) -> Self:
        batch = pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_next_batch()
        columns = ((field.name, batch.column(field.name)) for field in fields(cls))
        return cls(**{name: c if pa.types.is_large_string(c.type) else to_numpy(c) for name, c in columns})

    def _get_columns(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def strings(values: Sequence[str]) -> Strings:
    """A file name that is not valid Unicode keeps its bytes; `to_paths` reads it back."""
    encoded = [value.encode(errors="surrogateescape") for value in values]
    offsets = np.cumsum(np.fromiter(chain([0], map(len, encoded)), np.int64))
    return pa.LargeStringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def to_paths(column: Strings) -> list[str]:
    return [value.decode(errors="surrogateescape") for value in column.view(pa.large_binary()).to_pylist()]


def make_blanks(count: int) -> Strings:
    return pa.LargeStringArray.from_buffers(count, pa.py_buffer(np.zeros(count + 1, np.int64)), pa.py_buffer(b""))


def to_arrow(values: Array) -> pa.Array:
    if values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(to_arrow(values.ravel()), values.shape[1])
    if values.dtype == bool:
        return to_arrow(values.view(np.uint8)).cast(pa.bool_())
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def to_numpy(column: pa.Array) -> Array:
    if pa.types.is_fixed_size_list(column.type):
        return to_numpy(column.flatten()).reshape(len(column), column.type.list_size)
    if pa.types.is_boolean(column.type):
        return to_numpy(column.cast(pa.uint8())).view(bool)
    return np.from_dlpack(column).copy() if len(column) else np.empty(0, column.type.to_pandas_dtype())


def take(column: Strings, indices: Ints) -> Strings:
    return pc.take(column, to_arrow(indices)) if _has_text(column) else make_blanks(len(indices))


def put(column: Any, indices: Ints, values: Any) -> Any:
    """Return a copy of `column` with `values` at `indices`."""
    if isinstance(column, np.ndarray):
        column = column.copy()
        column[indices] = values
        return column
    choice = np.arange(len(column))
    choice[indices] = len(column) + np.arange(len(values))
    return take(pa.concat_arrays([column, values]), choice)


def is_blank(column: Strings) -> Mask:
    return np.asarray(np.diff(get_offsets(column)) == 0)


def is_equal(first: Strings, second: Strings) -> Mask:
    return to_numpy(pc.equal(first, second))


def is_in(column: Strings, values: Strings) -> Mask:
    return to_numpy(pc.is_in(column, values))


def fill_blanks(column: Strings, defaults: Strings) -> Strings:
    return pc.if_else(to_arrow(is_blank(column)), defaults, column)


def find(requested: Strings, among: Strings) -> Ints:
    """Return the index of each requested string in `among`, or -1. Neither column repeats a string."""
    shared = min(len(requested), len(among))
    if requested[:shared].equals(among[:shared]):  # The usual case, where one side has only grown.
        return np.where(np.arange(len(requested)) < shared, np.arange(len(requested)), -1)
    return index_in(requested, among)


def index_in(requested: Strings, among: Strings) -> Ints:
    """The same as `find`, for requested strings that may repeat."""
    return to_numpy(pc.index_in(requested, among).fill_null(to_arrow(np.array([-1], np.int32))[0])).astype(np.intp)


def find_repeated(column: Strings) -> str | None:
    """Return a string that occurs more than once, if there is one."""
    if len(pc.unique(column)) == len(column):
        return None
    return str(column[int(np.argmax(index_in(column, column) != np.arange(len(column))))].as_py())


def digest_strings(column: Strings) -> str:
    return digest(np.diff(get_offsets(column)), get_text(column))


def hash_strings(column: Strings) -> Digests:
    """Hash each string, eight bytes of all of them at a time. The values are never stored."""
    offsets = get_offsets(column)
    text = np.pad(get_text(column), (0, 8))
    words = np.ndarray(len(text) - 7, "<u8", text, strides=1)
    rows, starts, remaining = np.arange(len(column)), offsets[:-1] - offsets[0], np.diff(offsets)
    hashes = remaining.astype(np.uint64)
    while len(rows):
        unused_bits = (8 * (8 - remaining.clip(1, 8))).astype(np.uint64)
        hashes[rows] = mix(hashes[rows], np.where(remaining > 0, words[starts] << unused_bits, 0))
        longer = remaining > 8
        rows, starts, remaining = rows[longer], starts[longer] + 8, remaining[longer] - 8
    return hashes


def get_offsets(column: Strings) -> Ints:
    if not len(column):
        return np.zeros(1, np.int64)
    return np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, 8 * column.offset)


def get_text(column: Strings) -> Array:
    offsets = get_offsets(column)
    return np.frombuffer(column.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]


def _has_text(column: Strings) -> bool:
    offsets = get_offsets(column)
    return bool(offsets[-1] > offsets[0])


def _concatenate(columns: list[Any]) -> Any:
    if not isinstance(columns[0], np.ndarray):
        return pa.concat_arrays(columns)
    if columns[0].ndim == 2:
        width = max(column.shape[1] for column in columns)
        columns = [c if c.shape[1] == width else np.pad(c, ((0, 0), (0, width - c.shape[1]))) for c in columns]
    return np.concatenate(columns)
