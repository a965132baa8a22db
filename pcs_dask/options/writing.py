"""What an update may do to an existing output."""

from dataclasses import dataclass

from pcs_dask.options.base import Options


@dataclass(frozen=True, kw_only=True)
class Writing(Options):
    overwrite: bool = False
    """Redo the output with these settings."""
    allow_removals: bool = False
    """Go on even if over a tenth of the images have vanished."""
    erase_removed: bool | None = None
    """Overwrite the stored vectors of removed rows. If such a row comes back, it is computed again."""
