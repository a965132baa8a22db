"""Text files from users."""

import json

from pcs_dask.errors import InputError
from pcs_dask.storage.location import ABSENT, Location


def read_bytes(location: Location) -> bytes:
    try:
        return location.read()
    except ABSENT:
        raise InputError(f"{location} does not exist.") from None
    except IsADirectoryError:
        raise InputError(f"{location} is a directory, not a file.") from None


def read_text(location: Location, encoding: str | None = None) -> str:
    data = read_bytes(location)
    try:
        return data.decode(encoding or json.detect_encoding(data))
    except LookupError:
        raise InputError(f"{encoding!r} is not a known encoding.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"line {line} of {location} is not in the encoding {error.encoding}. Save the file as UTF-8; "
            "for a label table, --encoding cp1252 also reads Western Windows text."
        ) from None


def read_lines(location: Location) -> list[str]:
    return [line.strip() for line in read_text(location).splitlines() if line.strip()]
