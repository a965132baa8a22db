"""`get_or_compute`: the one way in which a result that takes work is kept."""

from collections.abc import Callable
from contextlib import suppress

from pcs_dask.storage.location import Location
from pcs_dask.storage.records import FORMAT, CorruptionError, from_record, read_record, to_record, write_record


def get_or_compute[T](location: Location, input_digest: str, model: type[T], compute: Callable[[], T]) -> T:
    """Return the result at `location` if it was made from `input_digest`; otherwise compute it and keep it there."""
    if (cached := get_cached(location, input_digest, model)) is not None:
        return cached
    write_record(location, {"made_from": input_digest, "result": to_record(result := compute())})
    return result


def get_cached[T](location: Location, input_digest: str | None, model: type[T]) -> T | None:
    """An `input_digest` of None accepts any result."""
    with suppress(CorruptionError):
        record = read_record(location)
        if record and record["format"] == FORMAT and input_digest in (None, record["made_from"]):
            return from_record(record["result"], model)
    return None
