"""How vectors are made smaller."""

from dataclasses import dataclass
from typing import Literal

from pcs_dask.options.base import Count, Options, Size


@dataclass(frozen=True, kw_only=True)
class Reduction(Options):
    projection: str | None = None
    """pcs, the paper's random projection, or pca, which is fitted and needs a tenth of the bytes. Default: pcs."""
    dims: Count | Literal["auto", "none"] | None = None
    """Values in a reduced vector. Default: auto, from the sparsity, or 1,024 for pca. "none" keeps the vectors."""
    blocks: Count | None = None
    """PCS blocks; 1 is plain CS. Default: enough for about 40 rows in the matrix."""
    bits: Literal[32, 8, 4, 2, 1] | None = None
    """Bits for each value; below 32, the vectors are stored as packed codes. Default: 32."""
    bytes: Size | None = None
    """A budget for each row, such as 5KiB. It chooses the dimensions and, unless given, the bits."""
