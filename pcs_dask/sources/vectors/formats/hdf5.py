"""HDF5 files, and MATLAB's version 7.3, which is HDF5 with every matrix transposed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import h5py
import numpy as np

from pcs_dask.arrays import Array, Digests
from pcs_dask.errors import InputError
from pcs_dask.sources.streams import File, translate_read_errors
from pcs_dask.sources.vectors.contents import Numbers, Texts, Vectors, choose_vectors
from pcs_dask.sources.vectors.conventions import CF_ATTRIBUTES, apply_cf_encoding, choose_id_coordinate, is_row_numbers
from pcs_dask.sources.vectors.formats.raw import open_raw_matrix
from pcs_dask.sources.vectors.formats.sparse import open_compressed_rows
from pcs_dask.sources.vectors.matrix import FileMatrix, Matrix, get_long_axes, get_matrix_shape

MATLAB_NUMBERS = ("double", "single", "logical", "int", "uint")
NETCDF_PLACEHOLDER = "not a netCDF variable"


def open_hdf5(file: File, key: str | None) -> Vectors:
    result: dict[str, Numbers | Texts] = {}

    def visit(name: str, node: Any) -> None:
        if not any(name.startswith(f"{outer}/") for outer in sparse) and (item := _describe_node(file, node)):
            result[name] = item
            sparse.extend([name] * isinstance(node, h5py.Group))

    sparse = ["#refs#", "#subsystem#"]  # Groups whose members are not arrays of their own.
    with _open_root(file) as root:
        root.visititems(visit)  # It passes over soft and external links.
        return choose_vectors(result, key, file.location)


@contextmanager
def _open_root(file: File) -> Iterator[Any]:
    # Through a Python file, HDF5 has no path from which to reach other files.
    with translate_read_errors(file.location), file.open() as stream, h5py.File(stream, "r") as root:
        yield root


def _describe_node(file: File, node: Any) -> Numbers | Texts | None:
    kind = np.asarray(node.attrs.get("MATLAB_class", "")).astype(str).item()
    if (kind and not kind.startswith(MATLAB_NUMBERS)) or "MATLAB_empty" in node.attrs:
        return None
    if isinstance(node, h5py.Group) and "MATLAB_sparse" in node.attrs:
        shape = int(node.attrs["MATLAB_sparse"]), _open_member(file, node, "jc").shape[1] - 1
        return Numbers(shape, partial(_open_sparse, file, node, shape))
    if not isinstance(node, h5py.Dataset) or not node.shape:
        return None
    if h5py.check_string_dtype(node.dtype):
        return Texts(node.size, lambda: _validate_internal(file, node).asstr("utf-8")[...].ravel().tolist())
    if kind or file.suffix == ".mat":
        return Numbers(node.shape[::-1], lambda: _open_dense(file, node).transpose())
    read_coordinate = partial(_read_id_coordinate, file, node) if "DIMENSION_LIST" in node.attrs else None
    return Numbers(node.shape, partial(_open_encoded, file, node), read_coordinate)


def _open_encoded(file: File, dataset: Any) -> Matrix:
    attributes = {name: dataset.attrs[name] for name in CF_ATTRIBUTES if name in dataset.attrs}
    return apply_cf_encoding(_open_dense(file, dataset), attributes)


def _read_id_coordinate(file: File, dataset: Any, matrix_axis: int) -> list[str] | None:
    """netCDF attaches a dimension scale to each axis; it is a placeholder where there is no coordinate."""
    axes = get_long_axes(dataset.shape)
    if len(axes) != 2 or not (scales := dataset.dims[axes[matrix_axis]].values()):
        return None
    scale, group = scales[0], dataset.parent
    members = {name: group[name] for name in group if isinstance(group.get(name, getlink=True), h5py.HardLink)}
    members[dimension := scale.name.rpartition("/")[2]] = scale

    def is_coordinate(node: Any) -> bool:
        if (
            not isinstance(node, h5py.Dataset)
            or node.shape != (dataset.shape[axes[matrix_axis]],)
            or "units" in node.attrs
        ):
            return False
        if node.is_scale:
            return node == scale and NETCDF_PLACEHOLDER not in str(node.attrs.get("NAME"))
        return node.dims[0].values() in ([], [scale])

    arrays = {name: node for name, node in members.items() if is_coordinate(node)}
    if not (chosen := choose_id_coordinate(dimension, {name: node.dtype for name, node in arrays.items()})):
        return None
    if h5py.check_string_dtype((coordinate := _validate_internal(file, arrays[chosen])).dtype):
        return list(coordinate.asstr("utf-8")[...].tolist())
    return None if is_row_numbers(values := coordinate[...]) else list(map(str, values.tolist()))


def _open_sparse(file: File, group: Any, shape: tuple[int, int]) -> Matrix:
    if "data" not in group:
        raise InputError(f"every value of {group.name} in {file.location} is zero.")
    parts = [_open_member(file, group, name) for name in ("data", "ir", "jc")]
    return open_compressed_rows(file, group.name, shape[::-1], *parts).transpose()


def _open_member(file: File, group: Any, name: str) -> Matrix:
    if not isinstance(group.get(name, getlink=True), h5py.HardLink):
        raise ValueError(f"its sparse matrix {group.name} has no {name}")
    return _open_dense(file, group[name])


def _validate_internal(file: File, dataset: Any) -> Any:
    if dataset.is_virtual or dataset.external:
        raise InputError(
            f"{dataset.name} in {file.location} keeps its values in other files, which are never followed. "
            "Name those files instead, as a directory or a glob."
        )
    return dataset


def _open_dense(file: File, dataset: Any) -> Matrix:
    shape, offset = get_matrix_shape(_validate_internal(file, dataset).shape, file.location), dataset.id.get_offset()
    if dataset.size and not dataset.id.get_storage_size():
        raise InputError(f"{dataset.name} in {file.location} has not been written. Run again once it has.")
    # The first write allocates a whole contiguous dataset, so only its values tell which rows were written.
    is_preallocated = not dataset.chunks and file.suffix != ".mat"
    if offset is not None and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype):
        matrix = open_raw_matrix(file, dataset.name, shape, dataset.dtype, offset)
        return replace(matrix, grows=is_preallocated, fill=dataset.fillvalue)
    for code, _, _, name in map((plist := dataset.id.get_create_plist()).get_filter, range(plist.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"{file.location} is compressed with {name.decode() or code}, which h5py lacks. Save it with gzip or "
                "lzf, or point HDF5_PLUGIN_PATH at that filter."
            )
    axes = get_long_axes(dataset.shape)
    chunks = dataset.chunks or tuple(side if axis == axes[-1] else 1 for axis, side in enumerate(dataset.shape))
    rows, columns = (1, *(chunks[axis] for axis in axes))[-2:]
    holes = bool(dataset.chunks) and dataset.id.get_num_chunks() < math.prod(_get_grid_shape(shape, (rows, columns)))
    return Hdf5Matrix(
        location=file.location, file=file, name=dataset.name, shape=shape, dtype=dataset.dtype,
        chunk_shape=(rows, columns),
        grows=holes or is_preallocated or (None in dataset.maxshape and file.suffix != ".mat"),
        has_holes=holes, fill=dataset.fillvalue,
    )  # fmt: skip


def _get_grid_shape(shape: tuple[int, int], block: tuple[int, int]) -> list[int]:
    return [-(-side // step) for side, step in zip(shape, block, strict=True)]


@dataclass(frozen=True, kw_only=True)
class Hdf5Matrix(FileMatrix):
    has_holes: bool
    """Some chunks were never written. HDF5 would read them as the fill value."""

    @property
    def block(self) -> tuple[int, int]:
        return self.chunk_shape if self.has_holes else self.shape

    def get_versions(self) -> Digests:
        if not self.has_holes:
            return super().get_versions()
        written, corners = np.zeros(_get_grid_shape(self.shape, self.chunk_shape), np.uint64), []
        with _open_root(self.file) as root:
            axes = get_long_axes(root[self.name].shape)
            root[self.name].id.chunk_iter(lambda chunk: corners.append((0, *(chunk.chunk_offset[a] for a in axes))))
        cells = np.array(corners)[:, -2:] // self.chunk_shape
        written[tuple(cells[(cells < written.shape).all(axis=1)].T)] = 1
        return written * super().get_versions()

    def iterate_pieces(self, rows: range, columns: range) -> Iterator[Array]:
        with _open_root(self.file) as root:
            dataset = _validate_internal(self.file, root[self.name])
            axes = get_long_axes(dataset.shape)[::-1]
            for span in self.iterate_spans(rows, columns):
                cuts = {axis: slice(part.start, part.stop) for axis, part in zip(axes, (columns, span), strict=False)}
                yield dataset[tuple(cuts.get(axis, 0) for axis in range(dataset.ndim))].reshape(len(span), len(columns))
