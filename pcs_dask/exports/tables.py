"""CSV and Parquet files that a later export refreshes, unless they were edited."""

import csv
import hashlib
import io
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_64

from pcs_dask.digests import digest
from pcs_dask.errors import InputError, StorageError
from pcs_dask.exports.rows import SCHEMA
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import CorruptionError, Record, read_record, write_record
from pcs_dask.storage.run_directory import RunDirectory
from pcs_dask.text import escape_formula


def write_table_file(
    tables: Iterable[pa.Table], out: Location, file_format: str, directory: RunDirectory, overwrite: bool
) -> Record:
    """The run's directory records a digest of what was written, by which the next export recognises the file."""
    record_key = directory.get_record(f"export-{digest(out.url)}")
    with tempfile.TemporaryFile() as file:
        row_count = {"csv": _write_csv, "parquet": _write_parquet}[file_format](tables, file)
        file.seek(0)
        new_digest, old_digest = _hash_file(file), _hash_existing_file(out)
        if old_digest not in (None, new_digest) and not overwrite and old_digest not in _read_digests(record_key):
            raise InputError(
                f"{out} exists, and is not an unedited export of {directory}. Choose another path, or run "
                "`pcs-dask export` with --overwrite."
            )
        if is_changed := old_digest != new_digest:
            _record_digests(record_key, [old_digest, new_digest])  # After a crash, the file is one or the other.
            file.seek(0)
            with out.writing() as target:
                shutil.copyfileobj(file, target)
    if _read_digests(record_key) != [new_digest]:
        _record_digests(record_key, [new_digest])
    return {"rows": row_count, "written_files": int(is_changed)}


def _write_csv(tables: Iterable[pa.Table], file: IO[bytes]) -> int:
    text, row_count = io.TextIOWrapper(file, "utf-8", newline=""), 0
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(SCHEMA.names)
    for table in tables:
        writer.writerows(zip(*(map(_format_cell, column.to_pylist()) for column in table.columns), strict=True))
        row_count += len(table)
    text.detach()
    return row_count


def _format_cell(value: str | list[Any]) -> str:
    """Each item is escaped, since a spreadsheet in many locales splits cells at the semicolon."""
    items = value if isinstance(value, list) else [value]
    return ";".join("" if item is None else escape_formula(str(item)) for item in items)


def _write_parquet(tables: Iterable[pa.Table], file: IO[bytes]) -> int:
    row_count = 0
    with pq.ParquetWriter(file, SCHEMA, write_page_checksum=True) as writer:
        for table in tables:
            writer.write_table(table)
            row_count += len(table)
    return row_count


def _hash_file(file: Any) -> str:
    return hashlib.file_digest(file, xxh3_64).hexdigest()


def _hash_existing_file(location: Location) -> str | None:
    if not location.get_entry():
        return None
    with location.open() as file:
        return _hash_file(file)


def _read_digests(key: Location) -> list[str | None]:
    with suppress(CorruptionError):
        return (read_record(key) or {}).get("digests", [])
    return []


def _record_digests(key: Location, digests: list[str | None]) -> None:
    with suppress(OSError, StorageError):  # With a read-only directory, a refresh needs --overwrite.
        write_record(key, {"digests": digests})
