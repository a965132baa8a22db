"""Where and how the work runs."""

from dataclasses import dataclass
from typing import Literal

from pcs_dask.options.base import Count, Duration, Options, Size


@dataclass(frozen=True, kw_only=True)
class Compute(Options):
    workers: Count | None = None
    """Workers of the local cluster. Default: one a core, as far as the memory goes."""
    memory: Size | None = None
    """A worker's memory, such as 1GB. Default: its share of this machine, up to 4GiB."""
    scheduler: str | None = None
    """Address of a running Dask scheduler. TLS settings come from Dask's configuration."""
    cluster: str | None = None
    """A TOML file whose `cluster` table names a Dask cluster class and its arguments."""
    wait: Duration | None = None
    """How long to wait for a cluster that has no workers. Default: 1m, or 15m with --cluster."""
    scratch: str | None = None
    """Where workers put a temporary copy of an array that is chunked by columns."""
    performance_report: str | None = None
    """Save Dask's performance report as this HTML file."""
    device: Literal["auto", "cpu", "cuda"] | None = None
    """Where a network runs. Default: auto, which is cuda if there is a GPU."""
    dry_run: bool = False
    """Show the plan and write nothing."""
