"""The user's cache directory."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    """Return where this machine keeps what can be computed again."""
    if directory := os.environ.get("PCS_DASK_CACHE"):
        return Path(directory).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "pcs-dask"  # noqa: PTH111
