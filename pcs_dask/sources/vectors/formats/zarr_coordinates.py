"""The ids that xarray stores as a coordinate beside a Zarr array."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
import zarr

from pcs_dask.columns import Strings, strings
from pcs_dask.digests import digest
from pcs_dask.errors import InputError
from pcs_dask.sources.streams import translate_read_errors
from pcs_dask.sources.vectors.conventions import choose_id_coordinate, is_row_numbers
from pcs_dask.sources.vectors.formats.numpy_files import convert_to_text
from pcs_dask.sources.vectors.formats.zarr_store import open_zarr_store
from pcs_dask.storage.location import Location

GROUP_MARKERS = {"zarr.json", ".zgroup"}


def get_dimension_names(array: Any) -> tuple[str, ...]:
    return tuple(getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ()))


def open_id_coordinate(location: Location, array: Any, axis: int) -> ZarrText | None:
    """`array` lies at `location`, and its coordinates in the same group."""
    names = get_dimension_names(array)
    if len(names) != 2 or GROUP_MARKERS.isdisjoint(location.parent.list_names()):
        return None
    with translate_read_errors(location.parent):
        group = zarr.open_group(open_zarr_store(location.parent), mode="r", use_consolidated=False)
        arrays = {
            name: member
            for name, member in group.arrays()
            if get_dimension_names(member) == (names[axis],) and "units" not in member.attrs
        }
        if not (chosen := choose_id_coordinate(names[axis], {name: member.dtype for name, member in arrays.items()})):
            return None
        if (coordinate := arrays[chosen]).shape != (array.shape[axis],):
            raise InputError(
                f"{location.parent / chosen} has {coordinate.size:,} ids, but {location} has {array.shape[axis]:,} "
                "rows. If it is still being written, run again later."
            )
        if coordinate.dtype.kind in "iu" and coordinate[0] == 0 and is_row_numbers(np.asarray(coordinate[:])):
            return None
    files, block_rows = (location.parent / chosen).files(), (coordinate.shards or coordinate.chunks)[0]
    keys = (coordinate.metadata.encode_chunk_key((block,)) for block in range(-(-coordinate.size // block_rows)))
    versions = tuple(str(files.get(key)) for key in keys)
    return ZarrText(location.parent / chosen, coordinate, range(coordinate.size), block_rows, versions)


@dataclass(frozen=True)
class ZarrText:
    location: Location
    array: Any
    rows: range
    block_rows: int
    block_versions: tuple[str, ...]
    """Of the files that hold `rows`."""

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, rows: range) -> ZarrText:
        selected, first = self.rows[rows.start : rows.stop], self.rows.start // self.block_rows
        blocks = slice(selected.start // self.block_rows - first, -(-selected.stop // self.block_rows) - first)
        return replace(self, rows=selected, block_versions=self.block_versions[blocks])

    def read(self) -> Strings:
        with translate_read_errors(self.location):
            values = np.asarray(self.array[self.rows.start : self.rows.stop])
        values = np.array(values.tolist()) if values.dtype.kind in "OT" else values
        return pc.utf8_trim_whitespace(strings(convert_to_text(values, self.location)))

    @property
    def version(self) -> str:
        return digest(self.location.name, self.block_versions)
