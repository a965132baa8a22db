"""MATLAB's .mat files. For versions 5 to 7 this finds where each matrix lies, since SciPy can only load one whole.

Such a file is a series of elements: a tag with the type and size, then the data, padded to 8 bytes. A variable is an
element made of others (flags, shape, name, values), and may be wrapped in a zlib stream.
"""

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from pcs_dask.errors import InputError
from pcs_dask.sources.streams import File, Unpacked
from pcs_dask.sources.vectors.contents import Numbers, Vectors, choose_vectors
from pcs_dask.sources.vectors.formats.raw import open_raw_matrix
from pcs_dask.sources.vectors.formats.sparse import open_compressed_rows
from pcs_dask.sources.vectors.matrix import Matrix, make_truncation_error
from pcs_dask.text import MIB

HEADER_BYTES = 128
BYTE_ORDERS = {b"\x00\x01IM": "<", b"\x01\x00MI": ">"}
"""How the header of versions 5 to 7 ends."""

VALUE_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
COMPRESSED = 15
STRUCT, SPARSE, NUMERIC = 2, 5, range(6, 16)
COMPLEX_FLAG = 0x800


def open_mat(file: File, key: str | None) -> Vectors:
    with file.open() as stream:
        header = stream.read(HEADER_BYTES)
    if order := BYTE_ORDERS.get(header[-4:]):
        return choose_vectors(dict(_iterate_variables(file, order)), key, file.location)
    if not header.startswith((b"MATLAB", b"\x89HDF")):
        raise InputError(f"{file.location} is not a MAT-file of version 5 to 7.3. Save it with -v7 or -v7.3.")
    from pcs_dask.sources.vectors.formats.hdf5 import open_hdf5

    return open_hdf5(file, key)


class _Element(NamedTuple):
    type: int
    start: int
    size: int
    end: int


@dataclass
class _Cursor:
    """Reads elements from a stream, forwards only."""

    stream: Any
    order: str
    position: int = 0
    small: bytes = b""
    """An element of up to four bytes lies inside its tag."""

    def read(self, start: int, size: int) -> bytes:
        if self.stream.seekable():
            self.position = self.stream.seek(start)
        while self.position < start and (skipped := self.stream.read(min(start - self.position, MIB))):
            self.position += len(skipped)
        if size > MIB or len(data := self.stream.read(size)) < size:
            raise ValueError("a variable is cut short")
        self.position += size
        return bytes(data)

    def read_element(self, start: int) -> _Element:
        tag = self.read(start, 8)
        kind, size = struct.unpack(f"{self.order}II", tag)
        self.small = tag[4:][: kind >> 16]
        if self.small:
            return _Element(kind & 0xFFFF, start + 4, len(self.small), start + 8)
        return _Element(kind, start + 8, size, start + 8 + size + (0 if kind == COMPRESSED else -size % 8))

    def read_content(self, start: int) -> tuple[bytes, int]:
        """Return a short element's bytes, and where the next one starts."""
        element = self.read_element(start)
        return self.small or self.read(element.start, element.size), element.end

    def parse_integers(self, data: bytes) -> tuple[int, ...]:
        return tuple(np.frombuffer(data, f"{self.order}u4").tolist())


def _iterate_variables(file: File, order: str) -> Iterator[tuple[str, Numbers]]:
    with file.open() as stream:
        cursor, start = _Cursor(stream, order), HEADER_BYTES
        while start < file.entry.size:
            element = cursor.read_element(start)
            if element.start + element.size > file.entry.size:
                raise make_truncation_error(file.location)
            if element.type == COMPRESSED:
                yield from _iterate_compressed_variable(file, order, element)
            else:
                yield from _Variable(file, cursor, lambda: None).iterate_arrays(element, "")
            start = element.end


def _iterate_compressed_variable(file: File, order: str, packed: _Element) -> Iterator[tuple[str, Numbers]]:
    with (opener := partial(_open_inflated, file, packed))() as stream:
        element = (cursor := _Cursor(stream, order)).read_element(0)
        unpacked = cache(partial(Unpacked, opener, element.end, file.location))
        yield from _Variable(file, cursor, unpacked).iterate_arrays(element, "")


@contextmanager
def _open_inflated(file: File, packed: _Element) -> Iterator[Any]:
    with file.open() as stream:
        yield pa.CompressedInputStream(pa.PythonFile(stream, "r").get_stream(packed.start, packed.size), "gzip")


@dataclass(frozen=True)
class _Variable:
    file: File
    cursor: _Cursor
    unpacked: Callable[[], Unpacked | None]

    def iterate_arrays(self, element: _Element, path: str) -> Iterator[tuple[str, Numbers]]:
        """Yield the matrix, or those in a struct's fields."""
        if not element.size:
            return
        data, at = self.cursor.read_content(element.start)
        if (kind := (flags := self.cursor.parse_integers(data)[0]) & 0xFF) not in (STRUCT, SPARSE, *NUMERIC):
            return
        sides, at = self.cursor.read_content(at)
        own_name, at = self.cursor.read_content(at)
        shape, name = self.cursor.parse_integers(sides), path or own_name.decode()
        if not name:  # MATLAB's own workspace for objects.
            return
        if kind == STRUCT:
            yield from self._iterate_fields(at, name) if math.prod(shape) == 1 else ()
        elif flags & COMPLEX_FLAG:
            yield name, Numbers(shape, partial(self._raise_complex_error, name))
        elif kind == SPARSE:
            pointers = self.cursor.read_element((indices := self.cursor.read_element(at)).end)
            values = self.cursor.read_element(pointers.end)
            yield name, Numbers(shape, partial(self._open_sparse, name, shape, values, indices, pointers))
        else:
            yield name, Numbers(shape, partial(self._open_values, name, self.cursor.read_element(at), shape))

    def _iterate_fields(self, at: int, path: str) -> Iterator[tuple[str, Numbers]]:
        length, at = self.cursor.read_content(at)
        names, at = self.cursor.read_content(at)
        for name in np.frombuffer(names, f"S{self.cursor.parse_integers(length)[0]}") if names else ():
            element = self.cursor.read_element(at)
            yield from self.iterate_arrays(element, f"{path}/{name.decode()}")
            at = element.end

    def _open_values(self, name: str, element: _Element, shape: tuple[int, ...] | None = None) -> Matrix:
        dtype = np.dtype(self.cursor.order + VALUE_TYPES[element.type])
        shape = shape or (element.size // dtype.itemsize,)
        if math.prod(shape) * dtype.itemsize != element.size:
            raise ValueError(f"the values of {name} do not fit its shape")
        return open_raw_matrix(self.file, name, shape, dtype, element.start, by_columns=True, unpacked=self.unpacked())

    def _open_sparse(self, name: str, shape: tuple[int, ...], values: _Element, *index: _Element) -> Matrix:
        indices, pointers = (self._open_values(name, element) for element in index)
        if values.size == indices.shape[1]:  # MATLAB writes logical values as bytes, whatever their tag says.
            values = values._replace(type=1 if values.type == 1 else 2)
        parts = self._open_values(name, values), indices, pointers
        return open_compressed_rows(self.file, name, (shape[1], shape[0]), *parts).transpose()

    def _raise_complex_error(self, name: str) -> Matrix:
        raise InputError(f"{name} in {self.file.location} holds complex values; vectors must be real numbers.")
