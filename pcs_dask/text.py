"""Sizes and lists, as people write and read them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from pcs_dask.errors import InputError

KIB, MIB, GIB = 2**10, 2**20, 2**30


def parse_size(size: str | int) -> int:
    """Return the bytes in a size such as 5120, 5KiB or 1.5GB."""
    from dask.utils import parse_bytes  # Every command that takes a size imports Dask anyway.

    with suppress(ValueError, OverflowError):
        # Dask reads a bare unit as one of it.
        if (text := str(size).strip())[:1].isdigit() and (byte_count := parse_bytes(text)) > 0:
            return byte_count
    raise InputError(f"{size!r} is not a size. Write one such as 5120, 5KiB or 2GB.")


def parse_seconds(duration: str | float) -> float:
    """Return the seconds in a duration such as 90s, 30m, 26h or 7d.

    `dask.utils.parse_timedelta` is not used, since importing Dask would slow `status --max-age` by a quarter.
    """
    match = re.fullmatch(r"(\d+\.?\d*)\s*([smhd]?)", str(duration).strip().lower())
    if not match or float(match[1]) == 0:
        raise InputError(f"{duration!r} is not a duration. Write one such as 90s, 30m, 26h or 7d.")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):  # noqa: B007
        if size < 999.5:
            break
        size /= 1000
    return f"{size:.3g} {unit}"


def escape_formula(cell: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    return f"'{cell}" if re.match(r"[=+@\t\r]|-(?!\d+\.?\d*$)", cell) else cell


def escape_cell(cell: str) -> str:
    """Like `escape_formula`, but `unescape_cell` inverts it, even after a reader has stripped leading spaces."""
    return f"'{cell}" if _needs_escape(cell) else cell


def unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_escape(cell) else cell


def _needs_escape(cell: str) -> bool:
    bare = cell.lstrip("'")
    return bare[:1].isspace() or escape_formula(bare) != bare


def escape_controls(text: str) -> str:
    """Keep a terminal from obeying control characters in users' names."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def format_truncated_list(names: Iterable[object], total: int, shown: int = 5) -> str:
    """List the first few of `total` names."""
    listed = ", ".join(map(str, islice(names, shown)))
    return listed if total <= shown else f"{listed} and {total - shown:,} more"


def format_nonzero_items(items: dict[str, Any]) -> str:
    """Format {"new_rows": 3, "lost": []} as "new rows 3"."""
    return "; ".join(f"{name.replace('_', ' ')} {format_value(value)}" for name, value in items.items() if value)


def format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(format_value, value))
    return f"{value:.4g}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)
