"""Parts of a matrix whose ids lie in Parquet tables beside them, as clip-retrieval writes them."""

import re
from collections.abc import Callable, Mapping
from posixpath import splitext

from pcs_dask.errors import InputError
from pcs_dask.sources.directory_names import SPLIT_OF_WORD, get_stem
from pcs_dask.sources.streams import File
from pcs_dask.sources.vectors.contents import Vectors
from pcs_dask.sources.vectors.formats.parquet import list_embedding_columns, open_parquet_file, open_text_columns
from pcs_dask.storage.location import Location
from pcs_dask.text import format_truncated_list


def pair_id_tables(
    location: Location, parts: Mapping[str, File], tables: Mapping[str, File], series: str | None
) -> dict[str, File]:
    """Return the table for each part of `series`, or nothing if the tables hold vectors themselves."""
    with open_parquet_file(next(iter(tables.values()))) as table:
        if list_embedding_columns(table.schema_arrow):
            return {}
    keys = [key for key in parts if _get_series(key) == series] or list(parts)
    pairings: tuple[Callable[[str], object], ...] = (lambda key: splitext(key)[0], get_stem, _get_numbers)
    for get_name in pairings:
        table_of = {get_name(key): file for key, file in tables.items()}
        names = list(map(get_name, keys))
        if len(table_of) == len(tables) and len(set(names)) == len(names):
            if not (unpaired := [key for key, name in zip(keys, names, strict=True) if name not in table_of]):
                return {key: table_of[name] for key, name in zip(keys, names, strict=True)}
            if len(unpaired) < len(keys) and get_name is _get_numbers:
                raise InputError(f"{parts[unpaired[0]].location} has no Parquet table of ids. Run again once it has.")
    if len(all_series := sorted(set(map(_get_series, keys)))) > 1:
        listed = format_truncated_list(all_series, len(all_series), 10)
        raise InputError(f"{location} holds several series of .npy parts. Choose with --key among: {listed}.")
    raise InputError(
        f"cannot tell which Parquet table in {location} holds the ids of {keys[0]}. Give each pair the same name or "
        "number, or pick the .npy files with a glob in quotes and pass --ids."
    )


def attach_id_table(vectors: Vectors, file: File, transpose: bool) -> Vectors:
    with open_parquet_file(file) as table:
        ids, splits = open_text_columns(file, table)
    if ids is None:
        raise InputError(f"{file.location} has no column of ids for {vectors.matrix.location}. Call one 'id'.")
    if len(ids) != (row_count := vectors.matrix.shape[transpose]):
        raise InputError(f"{file.location} has {len(ids):,} ids, but {vectors.matrix.location} has {row_count:,} rows.")
    return Vectors(vectors.matrix, ids, splits)


def _get_series(key: str) -> str:
    return re.sub(r"[\W_]*\d+$", "", get_stem(key)) or key.rpartition("/")[0]


def _get_numbers(key: str) -> tuple[object, ...]:
    words = re.findall(r"[a-z]+|[0-9]+", key.lower())
    return *(SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD), *map(
        int, re.findall("[0-9]+", get_stem(key))[-1:]
    )
