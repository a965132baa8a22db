"""A table that names images by their paths or URLs, so that nothing has to be listed."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from posixpath import normpath

import numpy as np
import pyarrow as pa

from pcs_dask.columns import strings
from pcs_dask.digests import digest_each
from pcs_dask.errors import InputError
from pcs_dask.sources.images.reader import Content, read_files
from pcs_dask.sources.images.tars import MAX_REQUEST_BYTES, validate_entry_count
from pcs_dask.sources.lakes.index import Block, IndexedRows
from pcs_dask.sources.lakes.tables import (
    ID_COLUMN,
    find_column,
    get_block_rows,
    iterate_parquet_blocks,
    read_id_column,
    read_splits,
    read_text_column,
)
from pcs_dask.sources.streams import File, translate_read_errors
from pcs_dask.sources.vectors.formats.parquet import is_text_type, open_parquet_file
from pcs_dask.storage.location import ABSENT, Location
from pcs_dask.text import MIB, format_truncated_list

PATH_COLUMNS = (
    re.compile(r"(?i)((image|img|file|photo|rel|relative|full|s3)[ _-]?)?path"),
    re.compile(r"(?i)((image|img|photo)[ _-]?)?file([ _-]?name)?|fname"),
    re.compile(r"(?i)image|img|photo"),
    re.compile(r"(?i)((image|img|file|photo|s3|gcs)[ _-]?)?ur[li]"),
)
"""In order of preference: a table that also says where each file was downloaded from means the files."""
VERSION_COLUMN = re.compile(r"(?i)e_?tag|md5|sha\d+|checksum|version(_?id)?|mtime|last_?modified(_?date)?")
MAX_LINE_CHARACTERS = MIB


def list_path_columns(names: Sequence[str], key: str | None) -> list[str]:
    if key is not None:
        return [name for name in names if name == key]
    matches = ([name for name in names if pattern.fullmatch(name.strip())] for pattern in PATH_COLUMNS)
    return next(filter(None, matches), [])


def index_csv_manifest(file: File, key: str | None) -> Iterator[Block]:
    with translate_read_errors(file.location), file.open(MAX_REQUEST_BYTES) as stream:
        encoding = "utf-16" if stream.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        stream.seek(0)
        lines = _iterate_lines(file, io.TextIOWrapper(stream, encoding, newline=""))
        first_line = next(lines, "")
        delimiter = max(",\t;|", key=first_line.count)
        reader = csv.reader(chain([first_line], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
        header = [name.strip() for name in next(reader, [])]
        path_column = _choose_path_column(file, header, key)

        def iterate_rows() -> Iterator[list[str]]:
            for row in filter(any, reader):
                if len(row) != len(header):
                    raise InputError(
                        f"line {reader.line_num} of {file.location} has {len(row)} cells, and its header has "
                        f"{len(header)}. Quote cells that hold {delimiter!r}."
                    )
                yield row

        blocks = batched(iterate_rows(), get_block_rows(len(header)), strict=False)
        tables = (pa.Table.from_arrays(list(map(strings, zip(*rows, strict=True))), header) for rows in blocks)
        yield from _index_tables(file, tables, path_column)


def index_parquet_manifest(file: File, key: str | None) -> Iterator[Block]:
    with open_parquet_file(file) as parquet:
        validate_entry_count(file, parquet.metadata.num_rows, min_entry_bytes=1)
        path_column = _choose_path_column(file, [f.name for f in parquet.schema_arrow if is_text_type(f.type)], key)
        yield from _index_tables(file, iterate_parquet_blocks(file, parquet, [path_column]), path_column)


@dataclass(frozen=True)
class UrlFetcher:
    manifest: Location

    def fetch(self, keys: list[str], _details: list[list[int]]) -> Iterator[Content]:
        contents = read_files(list(map(Location, keys)))
        for url in keys:
            try:
                yield next(contents)
            except (*ABSENT, IsADirectoryError):
                raise InputError(_describe_missing_file(str(self.manifest), url)) from None


def _iterate_lines(file: File, text: io.TextIOWrapper) -> Iterator[str]:
    try:
        for line in iter(partial(text.readline, MAX_LINE_CHARACTERS), ""):
            if len(line) == MAX_LINE_CHARACTERS:
                raise InputError(f"{file.location} has a line above the limit of {MAX_LINE_CHARACTERS:,} characters.")
            yield line
    except UnicodeError:
        raise InputError(f"{file.location} is not Unicode text. Save it as UTF-8.") from None


def _choose_path_column(file: File, names: list[str], key: str | None) -> str:
    if len(candidates := list_path_columns(names, key)) == 1 and len(set(names)) == len(names):
        return candidates[0]
    listed = format_truncated_list(map(repr, candidates or names), len(candidates or names), 10) or "none"
    if len(set(names)) < len(names):
        raise InputError(f"{file.location} has two columns of the same name. Rename one.")
    raise InputError(
        f"{file.location} has no single column of image paths. Add a header that calls it `path`, or choose with "
        f"--key among: {listed}."
    )


def _index_tables(file: File, tables: Iterator[pa.Table], path_column: str) -> Iterator[Block]:
    first_row = 0
    for table in tables:
        others = [name for name in table.column_names if name != path_column]
        id_column, version_columns = find_column(others, ID_COLUMN), list(filter(VERSION_COLUMN.fullmatch, others))
        paths = read_id_column(file, table, path_column, first_row)
        parts = [paths.to_pylist(), *(read_text_column(file, n, table[n]).to_pylist() for n in version_columns)]
        urls = [_resolve_path(file, path, row) for row, path in enumerate(parts[0], first_row + 1)]
        is_local = ["://" not in url for url in urls]
        if is_checked := any(is_local) and not version_columns:
            parts.append([_get_file_version(file, url, row) for row, url in enumerate(urls, first_row + 1)])
        rows = IndexedRows(
            names=read_id_column(file, table, id_column, first_row) if id_column else paths,
            splits=read_splits(file, table),
            versions=digest_each("\n".join(row).encode() for row in zip(*parts, strict=True)),
            urls=strings(urls),
            details=np.zeros((len(table), 1), np.uint64),
        )
        attributes = table.select([name for name in others if name not in (id_column, *version_columns)])
        yield Block.encode(
            rows, attributes, has_unique_names=True, has_remote_urls=not all(is_local), is_reusable=not is_checked
        )
        first_row += len(table)


def _resolve_path(file: File, path: str, row: int) -> str:
    if "\0" in path:
        raise InputError(f"row {row} of {file.location} has a null character in its path.")
    if "://" in path:
        try:
            return Location.from_path(path).url
        except InputError as error:
            raise InputError(f"row {row} of {file.location}: {error}") from None
    if path.startswith("/"):
        return path
    scheme, separator, directory = file.location.url.rpartition("/")[0].rpartition("://")
    # An object store does not resolve `..`; a file system does, and knows the symbolic links.
    return f"{scheme}://{normpath(f'{directory}/{path}')}" if separator else f"{directory}/{path}"


def _get_file_version(file: File, url: str, row: int) -> str:
    """A remote file is taken to be immutable, since asking would take a request."""
    if "://" in url:
        return ""
    if not (entry := Location(url).get_entry()):
        raise InputError(_describe_missing_file(f"row {row} of {file.location}", url))
    return entry.version


def _describe_missing_file(origin: str, url: str) -> str:
    return f"{origin} names {url}, which is not a file. Correct or remove that row; paths are relative to the manifest."
