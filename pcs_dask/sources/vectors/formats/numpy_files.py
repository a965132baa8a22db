"""NumPy's .npy and .npz files, and SciPy's sparse .npz. Only headers and raw values are read, never a pickle."""

import io
import math
import zipfile
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib import format as npy

from pcs_dask.arrays import Array
from pcs_dask.errors import InputError
from pcs_dask.sources.directory_names import escape_name
from pcs_dask.sources.streams import File, Unpacked, translate_decoder_errors
from pcs_dask.sources.text_files import read_bytes
from pcs_dask.sources.vectors.contents import Numbers, Texts, Vectors, choose_vectors
from pcs_dask.sources.vectors.formats.raw import open_raw_matrix
from pcs_dask.sources.vectors.formats.sparse import LoadedSparse, open_compressed_rows
from pcs_dask.sources.vectors.matrix import Matrix, get_matrix_shape, make_truncation_error
from pcs_dask.sources.zips import Member, list_zip, open_member, read_data_offset
from pcs_dask.storage.location import Location


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    by_columns: bool
    dtype: np.dtype
    length: int

    @classmethod
    def read(cls, stream: Any) -> Header:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        return cls(*read(stream), stream.tell())

    @property
    def file_bytes(self) -> int:
        return self.length + math.prod(self.shape) * self.dtype.itemsize

    def validate_no_objects(self, location: Location) -> None:
        if self.dtype.hasobject:
            raise InputError(f"{location} holds a pickle, which is never loaded. Save numbers or strings, not objects.")

    def open_matrix(self, file: File, name: str, start: int = 0, unpacked: Unpacked | None = None) -> Matrix:
        self.validate_no_objects(file.location)
        return open_raw_matrix(file, name, self.shape, self.dtype, start + self.length, self.by_columns, unpacked)


def open_npy(file: File, _key: str | None) -> Vectors:
    with file.open() as stream:
        return Vectors(Header.read(stream).open_matrix(file, ""))


def read_npy(location: Location) -> Array:
    """Return a whole small array, such as labels."""
    data = read_bytes(location)
    with translate_decoder_errors(f"{location} is not a valid .npy file"):
        (header := Header.read(io.BytesIO(data))).validate_no_objects(location)
        if header.file_bytes > len(data):
            raise make_truncation_error(location)
        return npy.read_array(io.BytesIO(data), allow_pickle=False)


def convert_to_text(array: Array, location: Location) -> list[str]:
    with translate_decoder_errors(f"{location} does not hold text"):
        texts = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array.astype(str)
        return [escape_name(text) for text in texts.ravel().tolist()]


def open_npz(file: File, key: str | None) -> Vectors:
    members = {name: member for name, member in list_zip(file).items() if name.endswith(".npy")}
    arrays = {name[:-4]: _NpzArray.from_member(file, name[:-4], member) for name, member in members.items()}
    if {"format", "shape", "data"} <= arrays.keys():
        return Vectors(_open_sparse(file, arrays))
    return choose_vectors({name: array.describe_array() for name, array in arrays.items()}, key, file.location)


@dataclass(frozen=True)
class _NpzArray:
    """An array in an .npz file."""

    file: File
    name: str
    member: Member
    header: Header

    @classmethod
    def from_member(cls, file: File, name: str, member: Member) -> _NpzArray:
        with open_member(file, member) as stream:
            header = Header.read(io.BytesIO(stream.read(2**14)))
        if header.file_bytes > member.size and not header.dtype.hasobject:
            raise make_truncation_error(file.location)
        return cls(file, name, member, header)

    def describe_array(self) -> Numbers | Texts:
        if self.header.dtype.kind in "SU":
            return Texts(math.prod(self.header.shape), lambda: convert_to_text(self.load(), self.file.location))
        return Numbers(self.header.shape, self.open_matrix)

    def load(self) -> Array:
        with open_member(self.file, self.member) as stream:
            return npy.read_array(stream, allow_pickle=False)

    def open_matrix(self) -> Matrix:
        if self.member.method != zipfile.ZIP_STORED:
            unpacked = Unpacked(partial(open_member, self.file, self.member), self.member.size, self.file.location)
            return self.header.open_matrix(self.file, self.name, unpacked=unpacked)
        with self.file.open() as stream:
            return self.header.open_matrix(self.file, self.name, read_data_offset(stream, self.member))


def _open_sparse(file: File, arrays: dict[str, _NpzArray]) -> Matrix:
    form, sides = convert_to_text(arrays["format"].load(), file.location)[0], tuple(arrays["shape"].load().tolist())
    shape, values = get_matrix_shape(sides, file.location), arrays["data"].header
    if form in ("csr", "csc"):
        parts = [arrays[name].open_matrix() for name in ("data", "indices", "indptr")]
        matrix = open_compressed_rows(file, "", shape if form == "csr" else shape[::-1], *parts)
        return matrix if form == "csr" else matrix.transpose()
    return LoadedSparse(
        location=file.location, file=file, name="", shape=shape, dtype=values.dtype, chunk_shape=(1, shape[1]),
        load=partial(_load_sparse, file, shape), count=math.prod(values.shape),
    )  # fmt: skip


def _load_sparse(file: File, shape: tuple[int, int]) -> Any:
    from scipy.sparse import load_npz

    with file.open() as stream:
        return load_npz(stream).reshape(shape)
