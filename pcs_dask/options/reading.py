"""How a source is read."""

from dataclasses import dataclass

from pcs_dask.options.base import Options


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    ids: str | None = None
    """A text file with one id a line, for vectors that have none."""
    key: str | None = None
    """The array, column or WebDataset field to take, where a file holds several."""
    transpose: bool | None = None
    """The array holds one vector a column, as in the paper."""
    allow_missing_chunks: bool | None = None
    """Read a Zarr array's absent chunks as its fill value."""
    skip_nan: bool | None = None
    """Leave out and report rows with NaN or infinite values."""
