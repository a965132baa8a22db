"""Parquet parts with a column of encoded images, as Hugging Face, img2dataset and Spark write them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from pcs_dask.columns import Strings, find_repeated, is_blank, make_blanks, strings
from pcs_dask.digests import digest_each, mix
from pcs_dask.errors import InputError
from pcs_dask.sources.images.decoding import UnreadableError
from pcs_dask.sources.images.reader import BATCH_IMAGES, Content
from pcs_dask.sources.images.tars import MAX_REQUEST_BYTES, get_size_error, validate_entry_count
from pcs_dask.sources.lakes.index import Block, IndexedRows
from pcs_dask.sources.lakes.tables import (
    ID_COLUMN,
    find_column,
    get_column_bytes,
    iterate_parquet_blocks,
    read_id_column,
    read_splits,
    read_text_column,
)
from pcs_dask.sources.streams import File
from pcs_dask.sources.vectors.formats.parquet import is_text_type, open_parquet_file
from pcs_dask.sources.zips import validate_expansion
from pcs_dask.storage.location import Entry, Location

IMAGE_COLUMN = re.compile(r"(?i)(image|img|photo|jpe?g|png|webp)(_?(bytes|data))?|bytes|content")
"""The names under which a plain binary column counts as images without --key."""
PATH_COLUMN = re.compile(r"(?i)(image_?|img_?|file_?)?path|file_?name|key")


def list_image_columns(schema: pa.Schema, key: str | None) -> list[str]:
    """Return the columns that may hold the images. If `key` names a column, no other one counts."""
    fields = [field for field in schema if key not in schema.names or field.name == key]
    return [
        field.name
        for field in fields
        if _is_image_struct(field.type)
        or (_is_binary(field.type) and (field.name == key or IMAGE_COLUMN.fullmatch(field.name)))
    ]


def index_parquet_part(file: File, key: str | None) -> Iterator[Block]:
    with open_parquet_file(file) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
        image = schema.field(_choose_image_column(file, schema, key))
        validate_entry_count(file, metadata.num_rows)
        validate_expansion(file, sum(map(sum, get_column_bytes(metadata).values())))
        named = [field.name for field in schema if is_text_type(field.type) or pa.types.is_integer(field.type)]
        id_column, path_column = find_column(named, ID_COLUMN), find_column(named, PATH_COLUMN)
        has_inner_path = _is_image_struct(image.type) and image.type.get_field_index("path") >= 0
        required = [f"{image.name}.path"] if has_inner_path else []
        required += filter(None, (id_column, path_column))
        group_rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        version, first_row = digest_each([f"{file.entry.version}/{image.name}".encode()]), 0
        for table in iterate_parquet_blocks(file, parquet, required):
            numbers = np.arange(first_row, first_row + len(table), dtype=np.uint64)
            if id_column:
                names = read_id_column(file, table, id_column, first_row)
            else:
                columns = [table[image.name].flatten()[0]] if has_inner_path else []
                columns += [table[path_column]] if path_column else []
                names = _name_rows(
                    [read_text_column(file, "path", column) for column in columns], first_row, len(table)
                )
            constants = np.full((len(table), 2), (schema.get_field_index(image.name), file.entry.size), np.uint64)
            rows = IndexedRows(
                names=names,
                splits=read_splits(file, table),
                versions=mix(numbers, version),
                urls=make_blanks(len(table)),
                details=np.column_stack([numbers, constants]),
            )
            attributes = table.drop_columns(
                [n for n in (image.name, id_column, path_column) if n in table.column_names]
            )
            has_text_ids = bool(id_column) and is_text_type(schema.field(id_column).type)
            yield Block.encode(rows, attributes, has_unique_names=has_text_ids, sequential_rows=max(group_rows))
            first_row += len(table)


@dataclass(frozen=True)
class ParquetImageFetcher:
    root: Location

    def fetch(self, keys: list[str], details: list[list[int]]) -> Iterator[Content]:
        for (key, field_index, size), rows in groupby(
            zip(keys, details, strict=True), lambda row: (row[0], *row[1][1:])
        ):
            with open_parquet_file(File(self.root / key, Entry(size, "")), MAX_REQUEST_BYTES) as parquet:
                yield from _read_cells(parquet, parquet.schema_arrow.field(field_index), [row[0] for _, row in rows])


def _read_cells(parquet: Any, field: pa.Field, rows: list[int]) -> Iterator[Content]:
    """A row group can only be decoded from its start, so each ascending run of rows in it takes one pass."""
    starts = np.cumsum([0, *(parquet.metadata.row_group(g).num_rows for g in range(parquet.num_row_groups))])
    groups = np.searchsorted(starts, rows, "right") - 1
    cuts = np.flatnonzero((np.diff(groups) != 0) | (np.diff(rows) < 0)) + 1
    path = f"{field.name}.bytes" if _is_image_struct(field.type) else field.name
    for first, stop in pairwise([0, *cuts.tolist(), len(rows)]):
        batches = parquet.iter_batches(BATCH_IMAGES, [int(groups[first])], [path], use_threads=False)
        cells, end = make_blanks(0), int(starts[groups[first]])
        for row in rows[first:stop]:
            while row >= end:
                column = next(batches).column(0)
                cells, end = column.flatten()[0] if _is_image_struct(field.type) else column, end + len(column)
            if (buffer := cells[row - end].as_buffer()) is None:
                yield UnreadableError(f"its cell in {field.name!r} holds no bytes")
            else:
                yield get_size_error(buffer.size) or buffer.to_pybytes()


def _choose_image_column(file: File, schema: pa.Schema, key: str | None) -> str:
    if len(names := list_image_columns(schema, key)) == 1:
        return names[0]
    if names:
        raise InputError(f"{file.location} has several columns of images. Choose with --key among: {', '.join(names)}.")
    raise InputError(
        f"{file.location} has no column of images, but another part has. Pick parts with a glob in quotes."
    )


def _name_rows(path_columns: list[Strings], first_row: int, row_count: int) -> Strings:
    """Hugging Face keeps only a file's base name, or none, so paths that are missing or repeat get row numbers."""
    paths = next((column for column in path_columns if not is_blank(column).all()), make_blanks(row_count))
    if not is_blank(paths).any() and find_repeated(paths) is None:
        return paths
    return strings([f"{row}/{path}".rstrip("/") for row, path in enumerate(paths.to_pylist(), first_row)])


def _is_image_struct(data_type: Any) -> bool:
    return pa.types.is_struct(data_type) and any(f.name == "bytes" and _is_binary(f.type) for f in data_type)


def _is_binary(data_type: Any) -> bool:
    return data_type in (pa.binary(), pa.large_binary(), pa.binary_view())
