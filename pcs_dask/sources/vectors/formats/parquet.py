"""Parquet files: a column of embeddings, or a numbered column for each value."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pcs_dask.arrays import Array
from pcs_dask.columns import Strings, strings, to_numpy
from pcs_dask.errors import InputError
from pcs_dask.rows import BATCH_BYTES
from pcs_dask.sources.streams import READ_AHEAD_BYTES, File, translate_read_errors
from pcs_dask.sources.vectors.contents import IDS_NAME, Vectors
from pcs_dask.sources.vectors.matrix import FileMatrix
from pcs_dask.text import MIB, format_truncated_list

GEOMETRY_NAME = re.compile("(?i)box|point|landmark|polygon")


def open_parquet(file: File, key: str | None) -> Vectors:
    with open_parquet_file(file) as table:
        schema, metadata = table.schema_arrow, table.metadata
        names, is_list = _find_value_columns(schema, key, file)
        groups = tuple(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        width = _read_first_length(table, names[0]) if is_list else len(names)
        matrix = (ListColumn if is_list else NumberedColumns)(
            location=file.location, file=file, name=names[0], shape=(sum(groups), width), dtype=np.dtype(np.float32),
            chunk_shape=(max((1, *groups)), max(width, 1) if is_list else 1), streams=is_list,
            columns=names, groups=groups,
        )  # fmt: skip
        return Vectors(matrix, *open_text_columns(file, table))


def open_text_columns(file: File, table: Any) -> tuple[ParquetText | None, ParquetText | None]:
    """Return the ids and the splits."""
    split = next((f.name for f in table.schema_arrow if f.name.lower() == "split" and is_text_type(f.type)), None)
    rows, id_name = range(table.metadata.num_rows), _find_id_column(table.schema_arrow, file)
    ids = ParquetText(file, id_name, rows) if id_name else None
    return ids, ParquetText(file, split, rows, lower_case=True) if split else None


@dataclass(frozen=True)
class ParquetText:
    file: File
    name: str
    rows: range
    lower_case: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, rows: range) -> ParquetText:
        return replace(self, rows=self.rows[rows.start : rows.stop])

    def read(self) -> Strings:
        with open_parquet_file(self.file) as table:
            starts = np.cumsum([0, *(table.metadata.row_group(g).num_rows for g in range(table.num_row_groups))])
            first, last = (np.searchsorted(starts, [self.rows.start, self.rows.stop - 1], "right") - 1).tolist()
            column = table.read_row_groups(range(first, last + 1), [self.name], use_threads=False).column(0)
        chunks = column.slice(self.rows.start - starts[first], len(self)).cast(pa.large_string()).chunks
        texts = pc.utf8_trim_whitespace(pa.concat_arrays([strings([]), *chunks]).fill_null(strings([""])[0]))
        return pc.utf8_lower(texts) if self.lower_case else texts

    @property
    def version(self) -> str:
        return f"{self.file.entry.version}/{self.name}"


@dataclass(frozen=True, kw_only=True)
class ParquetMatrix(FileMatrix):
    columns: tuple[str, ...]
    groups: tuple[int, ...]
    """The rows in each row group."""

    def iterate_pieces(self, rows: range, columns: range) -> Iterator[Array]:
        with open_parquet_file(self.file) as table:
            for group, (start, stop) in enumerate(pairwise(accumulate(self.groups, initial=0))):
                if inside := range(max(rows.start, start) - start, min(rows.stop, stop) - start):
                    yield from self._read_group(table, group, inside, columns)

    @abstractmethod
    def _read_group(self, table: Any, group: int, rows: range, columns: range) -> Iterator[Array]:
        """`rows` count from the start of the group. A null, as a value or as a whole vector, becomes NaN."""


class NumberedColumns(ParquetMatrix):
    def _read_group(self, table: Any, group: int, rows: range, columns: range) -> Iterator[Array]:
        names, values = self.columns[columns.start : columns.stop], np.empty((len(columns), len(rows)), np.float32)
        # Every column that is open has buffers of its own, so they are read a few at a time.
        for first in range(0, len(names), step := min(max(BATCH_BYTES // (8 * self.groups[group]), 1), 64)):
            read = table.read_row_group(group, list(names[first : first + step]), use_threads=False)
            for index, name in enumerate(names[first : first + step], first):
                values[index] = _convert_to_floats(read[name].slice(rows.start, len(rows)).combine_chunks())
        yield values.T


class ListColumn(ParquetMatrix):
    def _read_group(self, table: Any, group: int, rows: range, columns: range) -> Iterator[Array]:
        step, start = max(BATCH_BYTES // (16 * self.shape[1]), 1), 0  # Decoding takes several times the values' size.
        for batch in table.iter_batches(step, [group], list(self.columns), use_threads=False):
            if inside := range(max(rows.start - start, 0), min(rows.stop - start, len(batch))):
                values = self._read_values(batch.slice(inside.start, len(inside)), group, start + inside.start)
                yield values[:, columns.start : columns.stop]
            if (start := start + len(batch)) >= rows.stop:
                return

    def _read_values(self, batch: Any, group: int, first_row: int) -> Array:
        lists = getattr(batch.column(0), "storage", batch.column(0))
        given = to_numpy(lists.is_valid().cast(pa.uint8())).astype(bool)
        lengths = to_numpy(pc.list_value_length(lists).drop_null())
        if len(ragged := np.flatnonzero(lengths != self.shape[1])):
            row = sum(self.groups[:group]) + first_row + np.flatnonzero(given)[ragged[0]]
            raise InputError(
                f"row {row} of {self.location} has {lengths[ragged[0]]:,} values, "
                f"and the first has {self.shape[1]:,}. All vectors must have one length."
            )
        values = _convert_to_floats(lists.flatten()).reshape(-1, self.shape[1])
        if not given.all():
            values, present = np.full((len(given), self.shape[1]), np.nan, np.float32), values
            values[given] = present
        return values


@contextmanager
def open_parquet_file(file: File, read_ahead_bytes: int = READ_AHEAD_BYTES, **options: Any) -> Iterator[Any]:
    with translate_read_errors(file.location), file.open(read_ahead_bytes) as stream:
        yield pq.ParquetFile(stream, buffer_size=MIB, pre_buffer=False, page_checksum_verification=True, **options)


def list_vector_columns(schema: Any) -> list[str]:
    """Return every name that --key accepts."""
    return [*(field.name for field in schema if _get_item_type(field.type)), *_find_numbered_series(schema)]


def list_embedding_columns(schema: Any) -> list[str]:
    """Return the columns of lists of floats, except for the boxes that data sets of images have."""
    lists = (field for field in schema if (item := _get_item_type(field.type)) and pa.types.is_floating(item))
    return [field.name for field in lists if not GEOMETRY_NAME.search(field.name)]


def _convert_to_floats(column: Any) -> Array:
    values = column.cast(pa.float32(), safe=False)
    return np.from_dlpack(values) if not values.null_count else np.asarray(values.to_numpy(zero_copy_only=False))


def _find_value_columns(schema: Any, key: str | None, file: File) -> tuple[tuple[str, ...], bool]:
    """Return the columns that hold the vectors, and whether that is one column of lists."""
    lists = {field.name: kind for field in schema if (kind := _get_item_type(field.type))}
    series = _find_numbered_series(schema)
    if key is None:
        usual = [name for name, kind in lists.items() if pa.types.is_floating(kind)] or [*lists, *series]
        key = usual[0] if len(usual) == 1 else None
    if key is not None and key in lists:
        return (key,), True
    if key in series:
        return series[key], False
    problem = "has no single column of vectors" if key is None else f"has no column of vectors named {key!r}"
    if options := [*lists, *map(repr, series)]:
        raise InputError(
            f"{file.location} {problem}. Choose with --key among: {format_truncated_list(options, len(options), 10)}."
        )
    raise InputError(
        f"{file.location} {problem}: that takes lists of numbers, or columns such as f0, f1, f2. "
        f"It has {format_truncated_list((f'{field.name} ({field.type})' for field in schema), len(schema))}."
    )


def _find_numbered_series(schema: Any) -> dict[str, tuple[str, ...]]:
    """Group columns such as f0, f1, f2 by the text before their number."""
    series = defaultdict(list)
    for field in schema:
        if _is_number(field.type) and (match := re.fullmatch(r"(.*?)([0-9]+)", field.name)):
            series[match[1]].append((int(match[2]), field.name))
    return {stem: tuple(name for _, name in sorted(result)) for stem, result in series.items() if len(result) > 1}


def _get_item_type(kind: Any) -> Any:
    kind = getattr(kind, "storage_type", kind)
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return kind.value_type if is_list and _is_number(kind.value_type) else None


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def is_text_type(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _read_first_length(table: Any, name: str) -> int:
    for batch in table.iter_batches(1, columns=[name], use_threads=False):
        if (cell := getattr(batch.column(0), "storage", batch.column(0))[0]).is_valid:
            return len(cell)
    return 0


def _find_id_column(schema: Any, file: File) -> str | None:
    """Take the column called id, or the only one with a name of that kind, or the text that pandas had as its index."""
    candidates = [field.name for field in schema if is_text_type(field.type) or pa.types.is_integer(field.type)]
    index = [name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if name in candidates]
    named = [name for name in candidates if IDS_NAME.fullmatch(name.strip())]
    result = (
        [name for name in named if name.strip().lower() == "id"]
        or [name for name in named if name == "image_path"]  # clip-retrieval also copies img2dataset's `key`.
        or named
        or [name for name in index if is_text_type(schema.field(name).type) or not name.startswith("__")]
    )
    if len(result) > 1:
        raise InputError(f"{' and '.join(map(repr, result))} could each be the ids of {file.location}. Call one 'id'.")
    return result[0] if result else None
