"""From Parquet files to a table of text, without reading their images or vectors."""

import json
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pcs_dask.errors import InputError
from pcs_dask.labels.tables.model import Table, format_cell, is_label_name, validate_cell_count
from pcs_dask.sources.streams import translate_read_errors
from pcs_dask.storage.location import Location
from pcs_dask.text import GIB, format_size

MAX_BYTES = 4 * GIB
PANDAS_INDEX = "__index_level_0__"


def read_parquet(location: Location, parts: Sequence[Location]) -> Table:
    """Concatenate `parts`, which are what `location` names."""
    columns: dict[str, list[str]] = {}
    cell_count = byte_count = 0
    for part in parts:
        with translate_read_errors(part), part.open() as stream:
            file = pq.ParquetFile(stream)
            paths = {field.name: path for field in file.schema_arrow if (path := _select_path(field))}
            chunks = _list_chunks(file.metadata, tuple(paths.values()))
            cell_count += sum(chunk.num_values for chunk in chunks)
            byte_count += sum(chunk.total_uncompressed_size for chunk in chunks)
            _validate_size(location, cell_count, byte_count)
            if columns and set(columns) != set(paths):
                raise InputError(f"{part} has other columns than {parts[0]}. Save the parts alike.")
            # As dictionaries, since a small file can repeat a long text in many rows.
            leaves = list({chunk.path_in_schema for chunk in chunks})
            file = pq.ParquetFile(stream, metadata=file.metadata, read_dictionary=leaves)
            table = file.read(list(paths.values())).replace_schema_metadata(file.schema_arrow.metadata)
            for name, cells in format_columns(table).items():
                columns.setdefault(name, []).extend(cells)
    if index := columns.pop(PANDAS_INDEX, None):
        columns = {"": index} | columns  # As in the CSV file that pandas writes.
    return Table(location, {name.strip(): cells for name, cells in columns.items()}, is_typed=True)


def format_columns(table: pa.Table) -> dict[str, list[str]]:
    """Return each column as text, with class names in place of their numbers."""
    class_names = get_class_names(table.schema)
    return {name: _format_column(table[name], class_names.get(name, [])) for name in table.column_names}


def _select_path(field: pa.Field) -> str | None:
    """Return the path of what to read from a column, or None for images and vectors."""
    kind = field.type
    if pa.types.is_struct(kind):
        return f"{field.name}.path" if kind.get_field_index("path") >= 0 else None
    if pa.types.is_nested(kind):
        return field.name if is_label_name(field.name) or "string" in str(kind) else None
    return None if "binary" in str(kind) else field.name


def _list_chunks(metadata: pq.FileMetaData, paths: tuple[str, ...]) -> list[pq.ColumnChunkMetaData]:
    prefixes = tuple(f"{path}." for path in paths)
    indices = [i for i in range(metadata.num_columns) if f"{metadata.schema.column(i).path}.".startswith(prefixes)]
    return [metadata.row_group(group).column(index) for group in range(metadata.num_row_groups) for index in indices]


def _validate_size(location: Location, cell_count: int, byte_count: int) -> None:
    validate_cell_count(location, cell_count)
    if byte_count > MAX_BYTES:
        raise InputError(
            f"the columns of {location} unpack to {format_size(byte_count)}; the limit is {format_size(MAX_BYTES)}. "
            "Keep only the ids and labels."
        )


def get_class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the names that Hugging Face stores for each column of class numbers."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        items = {
            name: item[0] if isinstance(item, list) else item.get("feature", item) for name, item in features.items()
        }
        return {name: list(item["names"]) for name, item in items.items() if "names" in item}
    return {}


def _format_column(column: pa.ChunkedArray, class_names: list[str]) -> list[str]:
    def format_value(value: object) -> str:
        return format_cell(name_classes(value) if class_names else value)

    def name_classes(value: object) -> object:
        if isinstance(value, list):
            return list(map(name_classes, value))
        return class_names[value] if isinstance(value, int) and 0 <= value < len(class_names) else None

    cells: list[str] = []
    for chunk in column.chunks:
        chunk = chunk.flatten()[0] if pa.types.is_struct(chunk.type) else chunk
        if pa.types.is_nested(chunk.type) or pa.types.is_null(chunk.type):
            cells += map(format_value, chunk.to_pylist())
        else:
            encoded = pc.dictionary_encode(chunk)
            texts = np.array([*map(format_value, encoded.dictionary.to_pylist()), format_cell(None)], object)
            cells += texts[encoded.indices.cast(pa.int64()).fill_null(-1).to_numpy()].tolist()
    return cells
