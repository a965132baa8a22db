"""JSON records and binary files that carry their own checksum."""

import json
from datetime import UTC, datetime
from typing import Any

import msgspec

from pcs_dask.digests import digest
from pcs_dask.errors import InputError, StorageError
from pcs_dask.storage.location import Location

FORMAT = 2
CHECKSUM_BYTES = 16

type Record = dict[str, Any]


class CorruptionError(InputError):
    """Something that this package wrote is missing, or does not match its checksum."""


def to_record(value: Any) -> Record:
    """Convert a dataclass to JSON types."""
    return msgspec.to_builtins(value)


def from_record[T](record: Record, model: type[T]) -> T:
    return msgspec.convert(record, model)


def add_checksum(record: Record) -> Record:
    body: Record = json.loads(json.dumps({**record, "format": FORMAT}, allow_nan=False))
    return {**body, "checksum": digest(body)}


def verify_checksum(stored: Any, location: Location) -> Record:
    """Return the record without its checksum. It keeps the key `format`."""
    record = dict(stored) if isinstance(stored, dict) else {}
    if isinstance(record.get("format"), int) and record["format"] > FORMAT:
        raise InputError(
            f"{location} has format version {record['format']}, and this pcs-dask reads up to version {FORMAT}. "
            "Upgrade pcs-dask."
        )
    if record.pop("checksum", None) != digest(record):
        raise CorruptionError(f"{location} is damaged: it does not match its checksum.")
    return record


def read_if_listed(location: Location) -> bytes | None:
    """Return None only if the listing agrees that the key is absent, because a store can answer 404 spuriously."""
    if (data := location.read_if_present()) is not None or location.name not in location.parent.list_names():
        return data
    if (data := location.read_if_present()) is None and location.name in location.parent.list_names():
        raise StorageError(f"{location} is listed, but reading it answers 'not found'.", transient=True)
    return data


def read_json(location: Location) -> Any:
    """Return None where there is no file."""
    data = read_if_listed(location)
    try:
        return None if data is None else json.loads(data)
    except ValueError:
        raise CorruptionError(f"{location} is damaged: it is not JSON.") from None


def to_json(value: Any) -> bytes:
    return json.dumps(value, indent=1, sort_keys=True).encode()


def read_record(location: Location) -> Record | None:
    stored = read_json(location)
    return None if stored is None else verify_checksum(stored, location)


def read_typed_record[T](location: Location, model: type[T]) -> T | None:
    record = read_record(location)
    return None if record is None else from_record(record, model)


def write_record(location: Location, value: Any, durable: bool = True) -> None:
    """`value` is a dictionary or a dataclass."""
    location.write(json.dumps(add_checksum(to_record(value))).encode(), durable=durable)


def write_with_checksum(location: Location, data: bytes, durable: bool = True) -> str:
    """Write `data` followed by its digest, and return that digest."""
    location.write(data, (checksum := digest(data)).encode(), durable=durable)
    return checksum


def read_with_checksum(location: Location) -> tuple[bytes, str]:
    """Return what `write_with_checksum` wrote, and its digest."""
    if (stored := read_if_listed(location)) is None:
        raise CorruptionError(f"{location} is missing.")
    if (checksum := digest(data := stored[:-CHECKSUM_BYTES])).encode() != stored[-CHECKSUM_BYTES:]:
        raise CorruptionError(f"{location} is damaged: it does not match its checksum.")
    return data, checksum


def format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
