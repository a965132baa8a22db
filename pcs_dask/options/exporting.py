"""Where a run exports its tags."""

from dataclasses import dataclass
from typing import Literal

from pcs_dask.errors import InputError
from pcs_dask.options.base import Options

ExportFormat = Literal["csv", "parquet", "xmp"]
SidecarName = Literal["full", "stem"]


@dataclass(frozen=True, kw_only=True)
class Exporting(Options):
    export: list[str] | None = None
    """After tagging, refresh these exports: a .csv or .parquet file or, with --export-format xmp, a directory."""
    export_format: ExportFormat | None = None
    """The format of an export whose name does not end in .csv or .parquet."""
    sidecar_name: SidecarName | None = None
    """The name of a new sidecar: full is photo.jpg.xmp, and stem is Lightroom's photo.xmp. Default: full."""


def get_table_format(path: str) -> str | None:
    return next((name for name in ("csv", "parquet") if path.lower().endswith(f".{name}")), None)


def choose_export_format(path: str, requested: str | None, flag: str = "--format") -> str:
    by_suffix = get_table_format(path)
    if requested and by_suffix not in (None, requested):
        raise InputError(f"{flag} {requested} does not go with the name {path}. Change one of them.")
    if not (file_format := requested or by_suffix):
        raise InputError(f"{path} does not end in .csv or .parquet. For sidecars in that directory, pass {flag} xmp.")
    return file_format


def validate_exports(options: Exporting) -> None:
    """Refuse now what would fail at the end of a run."""
    if not options.export and (options.export_format or options.sidecar_name):
        raise InputError("--export-format and --sidecar-name need --export.")
    for path in options.export or ():
        choose_export_format(path, get_table_format(path) or options.export_format, "--export-format")
