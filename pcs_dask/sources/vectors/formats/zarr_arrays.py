"""External Zarr arrays, v2 and v3, read so that a hole never passes for zeros."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import google_crc32c
import numcodecs
import numpy as np
import pyarrow as pa
import zarr

from pcs_dask.arrays import Array, Digests
from pcs_dask.digests import digest_each
from pcs_dask.errors import InputError
from pcs_dask.options.reading import ReadOptions
from pcs_dask.rows import BATCH_BYTES
from pcs_dask.sources.streams import translate_decoder_errors
from pcs_dask.sources.vectors.contents import Vectors
from pcs_dask.sources.vectors.conventions import apply_cf_encoding
from pcs_dask.sources.vectors.formats.zarr_coordinates import open_id_coordinate
from pcs_dask.sources.vectors.formats.zarr_store import open_zarr_store
from pcs_dask.sources.vectors.matrix import Matrix, choose_key, get_2d_shape, stream_rows
from pcs_dask.storage import zarr_keys
from pcs_dask.storage.location import ABSENT, Location

STREAMED_CHUNK_BYTES = 4 * BATCH_BYTES
"""Chunks above this size are decoded piece by piece, where their codecs allow it."""

ABSENT_IN_SHARD = 2**64 - 1


def open_zarr_vectors(location: Location, options: ReadOptions) -> Vectors:
    stored = open_zarr(location, options.key, bool(options.allow_missing_chunks))
    attributes = dict(stored.array.attrs)
    # In Zarr 2, xarray keeps _FillValue as the fill value. But 0 is also zarr's own default.
    if "_ARRAY_DIMENSIONS" in attributes and (stored.fill or not {"scale_factor", "add_offset"}.isdisjoint(attributes)):
        attributes.setdefault("_FillValue", stored.array.metadata.fill_value)
    matrix = apply_cf_encoding(stored, attributes)
    ids = open_id_coordinate(stored.location, stored.array, int(bool(options.transpose)))
    return Vectors(matrix.transpose() if options.transpose else matrix, ids)


def open_zarr(location: Location, key: str | None, allow_missing: bool) -> ZarrMatrix:
    try:
        node = zarr.open(open_zarr_store(location), mode="r", use_consolidated=False)
        if isinstance(node, zarr.Group):
            arrays = {path: a.shape for path, a in node.members(max_depth=None) if isinstance(a, zarr.Array)}
            return open_zarr(location / choose_key(arrays, key, location), None, allow_missing)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"cannot read the Zarr metadata of {location}: {error}") from None
    shape, chunk_shape = get_2d_shape(node.shape, location), get_2d_shape(node.chunks, location)
    layout = _get_plain_layout(node)
    large = math.prod(chunk_shape) * node.dtype.itemsize > STREAMED_CHUNK_BYTES
    return ZarrMatrix(
        location=location,
        shape=shape,
        dtype=node.dtype,
        chunk_shape=chunk_shape,
        streams=large and layout is not None,
        layout=layout,
        grows=True,
        fill=node.fill_value or 0,
        array=node.with_config({"read_missing_chunks": allow_missing}),
        allow_missing=allow_missing,
    )


@dataclass(frozen=True, kw_only=True)
class ZarrMatrix(Matrix):
    array: Any
    allow_missing: bool
    layout: _Layout | None

    @property
    def block(self) -> tuple[int, int]:
        return get_2d_shape(self.array.shards or self.array.chunks, self.location)

    @property
    def _prefers_direct_reads(self) -> bool:
        """zarr fills holes, and fetches small remote chunks many at a time."""
        large = math.prod(self.chunk_shape) * self.dtype.itemsize > BATCH_BYTES // 2
        return not self.allow_missing and (self.location.is_local or large)

    def get_versions(self) -> Digests:
        files = self.location.files()
        grid = [-(-side // block) for side, block in zip(self.shape, self.block, strict=True)]
        entries = [files.get(self.array.metadata.encode_chunk_key(at)) for at in product(*map(range, grid))]
        meaning = f"{self.dtype}{self.array.fill_value}"
        versions = digest_each(f"{meaning}{entry}".encode() for entry in entries)
        return np.where([entry is not None for entry in entries], versions, np.uint64(0)).reshape(grid)

    def iterate_pieces(self, rows: range, columns: range) -> Iterator[Array]:
        for span in self.iterate_spans(rows, columns):
            with self._translate_errors(span):
                if self.streams and columns.start // self.chunk_shape[1] == (columns.stop - 1) // self.chunk_shape[1]:
                    yield from self._stream_chunk(span, columns)
                    continue
                if self.layout and len(columns) == self.chunk_shape[1] == self.shape[1] and self._prefers_direct_reads:
                    yield self._read_whole_chunks(span)
                    continue
                if self.array.shards and not self.allow_missing:
                    self._validate_shards(span, columns)
                yield self.array[span.start : span.stop, columns.start : columns.stop]

    def allow_missing_blocks(self) -> ZarrMatrix:
        return open_zarr(self.location, None, allow_missing=True)

    @contextmanager
    def _translate_errors(self, rows: range) -> Iterator[None]:
        with translate_decoder_errors(f"{self.location} has a damaged chunk in rows {rows[0]}-{rows[-1]}"):
            try:
                yield
            except (*ABSENT, zarr.errors.ChunkNotFoundError):
                raise self.make_missing_error(rows) from None

    def _read_whole_chunks(self, rows: range) -> Array:
        """Read chunks of whole rows without zarr's copies, which take longer than the reading and the checksum."""
        assert self.layout
        (dtype, compression, has_crc), height, chunks = self.layout, self.chunk_shape[0], []
        for row_group in range(rows.start // height, (rows.stop - 1) // height + 1):
            key = self.location / self.array.metadata.encode_chunk_key((row_group, 0))
            data: Any = key.read()
            if has_crc:
                data = zarr_keys.verify_crc(data, key)
            if compression:
                data = numcodecs.get_codec({"id": compression}).decode(data)
            chunks.append(np.frombuffer(data, dtype).reshape(self.chunk_shape))
        values = np.vstack(chunks) if chunks[1:] else chunks[0]
        return values[rows.start % height :][: len(rows)]

    def _stream_chunk(self, rows: range, columns: range) -> Iterator[Array]:
        (row_group, skipped), (group, left) = (
            divmod(rows.start, self.chunk_shape[0]),
            divmod(columns.start, self.chunk_shape[1]),
        )
        key = self.location / self.array.metadata.encode_chunk_key((row_group, group))
        assert self.layout
        dtype, compression, has_crc = self.layout
        if self.allow_missing and not key.get_entry():
            for start in range(0, len(rows), step := max(BATCH_BYTES // (8 * len(columns)), 1)):
                yield np.full((min(step, len(rows) - start), len(columns)), self.fill, dtype)
            return
        with key.open() as file:
            if has_crc:
                _validate_crc(file)
            if compression:
                stream = pa.CompressedInputStream(pa.PythonFile(file, "r"), compression)
                for _ in stream_rows(stream, skipped, self.chunk_shape[1], dtype, key):
                    pass
            else:
                file.seek(skipped * self.chunk_shape[1] * dtype.itemsize)
            for piece in stream_rows(stream if compression else file, len(rows), self.chunk_shape[1], dtype, key):
                yield piece[:, left : left + len(columns)]

    def _validate_shards(self, rows: range, columns: range) -> None:
        """zarr reads a chunk that is absent inside a shard as fill, even in strict mode; so look at the index."""
        codec, per_shard = self.array.metadata.codecs[0], np.floor_divide(self.block, self.chunk_shape)
        size, checksum = 16 * int(per_shard.prod()), 4 * (len(codec.index_codecs) - 1)
        inner = [
            np.arange(r.start // side, (r.stop - 1) // side + 1)
            for r, side in zip((rows, columns), self.chunk_shape, strict=True)
        ]
        for shard in product(*(np.unique(at // n).tolist() for at, n in zip(inner, per_shard, strict=True))):
            key = self.location / self.array.metadata.encode_chunk_key(shard)
            if not (entry := key.get_entry()):
                raise self.make_missing_error(rows)
            start = entry.size - size - checksum if codec.to_dict()["configuration"]["index_location"] == "end" else 0
            offsets = key.read_range(start, size).view("<u8")[::2].reshape(per_shard)
            within = [at[at // n == s] % n for at, n, s in zip(inner, per_shard, shard, strict=True)]
            if (offsets[np.ix_(*within)] == ABSENT_IN_SHARD).any():
                raise self.make_missing_error(rows)


class _Layout(NamedTuple):
    dtype: np.dtype
    compression: str | None
    has_crc: bool


def _get_plain_layout(array: Any) -> _Layout | None:
    """Describe the chunks if they are row-major values, at most compressed in a way that can be streamed."""
    metadata = array.metadata.to_dict()
    if metadata["zarr_format"] == 2:
        if metadata["order"] != "C" or metadata["filters"]:
            return None
        dtype, names = array.dtype, [codec.codec_id for codec in array.compressors]
    else:
        first, *rest = metadata["codecs"]
        if first["name"] != "bytes":
            return None
        big = first.get("configuration", {}).get("endian") == "big"
        dtype, names = array.dtype.newbyteorder(">" if big else "<"), [codec["name"] for codec in rest]
    has_crc = names[-1:] == ["crc32c"]
    names = names[: len(names) - has_crc]
    return _Layout(dtype, next(iter(names), None), has_crc) if names in ([], ["zstd"], ["gzip"]) else None


def _validate_crc(file: Any) -> None:
    left, crc = file.seek(-4, 2), 0
    file.seek(0)
    while left:
        data = file.read(min(left, BATCH_BYTES))
        left, crc = left - len(data), google_crc32c.extend(crc, data)
    if file.read(4) != crc.to_bytes(4, "little"):
        raise ValueError("it does not match its checksum")
    file.seek(0)
