"""What Parquet parts and manifests share: the roles of their columns, and reading those in blocks."""

import re
import string
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pcs_dask.columns import Strings, index_in, is_blank, make_blanks, strings, take
from pcs_dask.errors import InputError
from pcs_dask.sources.directory_names import SPLIT_OF_WORD
from pcs_dask.sources.lakes.index import MAX_BLOCK_ROWS
from pcs_dask.sources.streams import File
from pcs_dask.sources.vectors.formats.parquet import is_text_type, open_parquet_file
from pcs_dask.text import GIB, KIB, format_size

ID_COLUMN = re.compile("(?i)(image_?)?id")
SPLIT_COLUMN = re.compile("(?i)split")
MISSING_SPLITS = ("nan", "none", "null", "na", "n/a")
MAX_NAME_BYTES = 4 * KIB
MAX_ATTRIBUTE_ROW_BYTES = KIB
"""A column with longer cells on average holds captions or annotations, and no labels."""
MAX_BLOCK_CELLS = 2**21
MAX_COLUMN_CHUNK_BYTES = GIB


def find_column(names: Sequence[str], pattern: re.Pattern[str]) -> str | None:
    """Return the shortest name that matches, so that `id` comes before `image_id`."""
    return min((name for name in names if pattern.fullmatch(name.strip())), key=len, default=None)


def get_block_rows(column_count: int) -> int:
    return max(min(MAX_BLOCK_ROWS, MAX_BLOCK_CELLS // max(column_count, 1)), 1)


def read_text_column(file: File, name: str, column: pa.ChunkedArray) -> Strings:
    """Return trimmed text, with a null as an empty string."""
    chunks = [make_blanks(0)]
    for chunk in column.chunks:
        # A dictionary is checked before it is expanded, since a small file can repeat a long text in many rows.
        values = (chunk.dictionary if pa.types.is_dictionary(chunk.type) else chunk).cast(pa.large_string())
        values.validate(full=True)
        if (length := pc.max(pc.binary_length(values)).as_py() or 0) > MAX_NAME_BYTES:
            raise InputError(
                f"{name!r} in {file.location} has a cell of {length:,} bytes; the limit is {MAX_NAME_BYTES:,}."
            )
        chunks.append(values.take(chunk.indices) if pa.types.is_dictionary(chunk.type) else values)
    return pc.utf8_trim_whitespace(pa.concat_arrays(chunks).fill_null(strings([""])[0]))


def read_id_column(file: File, table: pa.Table, name: str, first_row: int) -> Strings:
    if (blank := is_blank(values := read_text_column(file, name, table[name]))).any():
        raise InputError(f"row {first_row + np.argmax(blank) + 1} of {file.location} has no value in {name!r}.")
    return values


def read_splits(file: File, table: pa.Table) -> Strings:
    if not (name := find_column(table.column_names, SPLIT_COLUMN)):
        return make_blanks(len(table))
    distinct = pc.unique(cells := read_text_column(file, name, table[name]))
    words = (cell.lower().strip(string.punctuation + string.whitespace) for cell in distinct.to_pylist())
    splits = ["" if word in MISSING_SPLITS else SPLIT_OF_WORD.get(word, word) for word in words]
    return take(strings(splits), index_in(cells, distinct))


def iterate_parquet_blocks(file: File, parquet: Any, required_paths: Sequence[str]) -> Iterator[pa.Table]:
    """Yield the columns at `required_paths` and those that may hold labels, with text as dictionaries."""
    metadata, sizes = parquet.metadata, get_column_bytes(parquet.metadata)
    paths = list(required_paths)
    for field in parquet.schema_arrow:
        size = sum(sum(sizes[path]) for path in sizes if f"{path}.".startswith(f"{field.name}."))
        if (
            _may_hold_labels(field.type)
            and field.name not in paths
            and size <= MAX_ATTRIBUTE_ROW_BYTES * (metadata.num_rows + KIB)
        ):
            paths.append(field.name)
    leaves = [leaf for leaf in sizes if f"{leaf}.".startswith(tuple(f"{path}." for path in paths))]
    if (
        size := max((size for leaf in leaves for size in sizes[leaf]), default=0)
    ) > MAX_COLUMN_CHUNK_BYTES and size > 200 * file.entry.size:
        raise InputError(
            f"a column of {file.location} unpacks to {format_size(size)} in one row group; "
            f"the limit is {format_size(MAX_COLUMN_CHUNK_BYTES)}. Save it with smaller row groups."
        )
    block_rows, pending, pending_rows = get_block_rows(len(paths)), list[pa.RecordBatch](), 0
    with open_parquet_file(file, metadata=metadata, read_dictionary=leaves) as reader:
        for group in range(metadata.num_row_groups):  # A batch of nested dictionaries cannot span row groups.
            for batch in reader.iter_batches(block_rows, [group], paths, use_threads=False):
                if pending_rows + len(batch) > block_rows:
                    yield _join_batches(pending, parquet.schema_arrow)
                    pending, pending_rows = [], 0
                pending.append(batch)
                pending_rows += len(batch)
    if pending_rows:
        yield _join_batches(pending, parquet.schema_arrow)


def get_column_bytes(metadata: Any) -> dict[str, list[int]]:
    """Return each leaf column's uncompressed size in each row group."""
    groups = [metadata.row_group(group) for group in range(metadata.num_row_groups)]
    return {
        metadata.schema.column(index).path: [group.column(index).total_uncompressed_size for group in groups]
        for index in range(metadata.num_columns)
    }


def _join_batches(batches: list[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    """The metadata has the class names. Replacing it would lose the length of a table without columns."""
    table = pa.Table.from_batches(batches)
    return table.replace_schema_metadata(schema.metadata) if table.num_columns else table


def _may_hold_labels(data_type: Any) -> bool:
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        return is_text_type(data_type.value_type) or pa.types.is_integer(data_type.value_type)
    return is_text_type(data_type) or bool(pa.types.is_primitive(data_type))
