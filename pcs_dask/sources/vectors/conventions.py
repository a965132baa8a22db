"""The CF conventions, by which xarray and netCDF store packed values, missing values and coordinates."""

import base64
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pcs_dask.arrays import Array, Digests
from pcs_dask.digests import digest_each, mix
from pcs_dask.errors import InputError
from pcs_dask.sources.vectors.contents import IDS_NAME
from pcs_dask.sources.vectors.matrix import Matrix

CF_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


def apply_cf_encoding(matrix: Matrix, attributes: Mapping[str, Any]) -> Matrix:
    """Return the matrix that reads as `stored * scale_factor + add_offset`, with NaN for missing values."""

    def parse_numbers(name: str, default: list[float]) -> list[Any]:
        if (value := attributes.get(name)) is None:
            return default
        try:
            if isinstance(value, str) and value.endswith("="):  # xarray's form of a float in Zarr 3.
                value = np.frombuffer(base64.b64decode(value), "<f8")
            numbers = np.ravel(value)
            numbers = numbers if numbers.dtype.kind in "iu" else numbers.astype(float)
            if not default or (len(numbers) == 1 and np.isfinite(numbers[0])):
                return list(numbers.tolist())
        except TypeError, ValueError:
            pass
        raise InputError(f"the attribute {name} of {matrix.location} must be a number, not {str(value)[:60]!r}.")

    if matrix.dtype.kind not in "iuf":
        return matrix
    (scale,), (offset,) = parse_numbers("scale_factor", [1.0]), parse_numbers("add_offset", [0.0])
    missing = tuple(v for name in ("_FillValue", "missing_value") for v in parse_numbers(name, []) if not np.isnan(v))
    is_unsigned = matrix.dtype.kind == "i" and "true" in str(attributes.get("_Unsigned")).lower()
    if (scale, offset) == (1, 0) and not missing and not is_unsigned:
        return matrix
    return PackedMatrix(
        location=matrix.location, shape=matrix.shape, dtype=np.result_type(matrix.dtype, np.float32),
        chunk_shape=matrix.chunk_shape, streams=matrix.streams, grows=matrix.grows,
        stored=matrix, scale=scale, offset=offset, missing_values=missing, is_unsigned=is_unsigned,
    )  # fmt: skip


def choose_id_coordinate(dimension: str, dtypes: Mapping[str, np.dtype]) -> str | None:
    """`dtypes` are of the arrays that lie along `dimension` alone and have no units, as times do.

    Take the dimension's own coordinate if it is text, or else the only array that is named like ids, or else the
    dimension's own integers.
    """
    texts = [name for name, dtype in dtypes.items() if dtype.kind in "OSUT"]
    integers = [name for name, dtype in dtypes.items() if dtype.kind in "iu"]
    if dimension in texts:
        return dimension
    named = list(filter(IDS_NAME.fullmatch, texts)) or list(filter(IDS_NAME.fullmatch, integers))
    if len(named := [name for name in named if name.lower() == "id"] or named) == 1:
        return named[0]
    return dimension if dimension in integers else None


def is_row_numbers(coordinate: Array) -> bool:
    return coordinate.dtype.kind in "iu" and np.array_equal(coordinate, np.arange(len(coordinate)))


@dataclass(frozen=True, kw_only=True)
class PackedMatrix(Matrix):
    stored: Matrix
    scale: float
    offset: float
    missing_values: tuple[float, ...]
    is_unsigned: bool

    @property
    def block(self) -> tuple[int, int]:
        return self.stored.block

    def get_versions(self) -> Digests:
        versions = self.stored.get_versions()
        encoding = digest_each([repr((self.scale, self.offset, self.missing_values, self.is_unsigned)).encode()])
        return np.where(versions != 0, mix(versions, encoding) | np.uint64(1), versions)

    def iterate_pieces(self, rows: range, columns: range) -> Iterator[Array]:
        return map(self._unpack, self.stored.iterate_pieces(rows, columns))

    def iterate_fill_masks(self, rows: range, columns: range) -> Iterator[Array]:
        for piece in self.stored.iterate_pieces(rows, columns):
            yield self.stored.mark_fill(piece) | self._mark_missing(piece)

    def allow_missing_blocks(self) -> Matrix:
        return replace(self, stored=self.stored.allow_missing_blocks())

    def _mark_missing(self, stored: Array) -> Array:
        mask = np.zeros(stored.shape, bool)
        with np.errstate(over="ignore"):
            for value in self.missing_values:
                mask |= stored == value
        return mask

    def _unpack(self, stored: Array) -> Array:
        signless = stored.view(stored.dtype.str.replace("i", "u")) if self.is_unsigned else stored
        with np.errstate(over="ignore", invalid="ignore"):
            values = (signless.astype(np.float64) * self.scale + self.offset).astype(self.dtype)
        values[self._mark_missing(stored)] = np.nan
        return values
