"""Recognising a lake among listed files, and indexing those of its shards that are not in the cache."""

import re
from collections.abc import Callable, Iterator, Mapping
from posixpath import splitext

from pcs_dask.errors import InputError
from pcs_dask.sources.directory_names import escape_name
from pcs_dask.sources.images.archives import Inside
from pcs_dask.sources.images.reader import Fetcher
from pcs_dask.sources.images.tars import TAR_SUFFIXES
from pcs_dask.sources.lakes.index import Block, ShardFormat, ShardIndex
from pcs_dask.sources.lakes.lake import Lake, LakeBlock
from pcs_dask.sources.lakes.tar_shards import TarShardFetcher, index_tar_shard
from pcs_dask.sources.listing import Listing
from pcs_dask.sources.source import Mapper, map_serially
from pcs_dask.sources.streams import File
from pcs_dask.sources.vectors.files import OPENERS, OUTPUT_FILES, select_data_files
from pcs_dask.storage.location import Entry, Location

CSV_SUFFIXES = (".csv", ".tsv")
PARQUET_SUFFIXES = (".parquet", ".pq")
LABEL_LIST_COLUMN = re.compile(r"(?i)(label|tag|class|categor|concept)\w*")

type Indexer = Callable[[File, str | None], Iterator[Block]]


def find_lake(
    location: Location,
    listing: Listing,
    key: str | None,
    map_tasks: Mapper = map_serially,
    formats: tuple[ShardFormat, ...] = ("tar", "parquet", "manifest"),
) -> Lake | None:
    """Return None unless the files that `location` names are shards of one of `formats`."""
    shard_format, entries = _find_shards(location, listing, key)
    if not shard_format or shard_format not in formats:
        return None
    files = {name: File(listing.root / name, entry) for name, entry in entries.items()}
    indexer, fetcher = _load_format(shard_format, location, listing.root)
    indexes = {
        name: index
        for name, file in files.items()
        if (index := ShardIndex.find(file, key)) and index.header.shard_format == shard_format
    }
    missing = [name for name in files if name not in indexes]
    if len(missing) > 1 and shard_format != "manifest":
        results = map_tasks("index-shards", _list_blocks, [(indexer, files[name], key) for name in missing])
    else:  # A manifest may be too large to index in memory.
        results = (indexer(files[name], key) for name in missing)
    for name, blocks in zip(missing, results, strict=True):
        indexes[name] = ShardIndex.save(files[name], key, shard_format, blocks)
    lake_blocks = [
        LakeBlock(
            name,
            number,
            "" if entry.has_unique_names or file.location == location else _get_prefix(name),
            indexes[name],
            entry,
        )
        for name, file in files.items()
        for number, entry in enumerate(indexes[name].header.blocks)
    ]
    if not lake_blocks:
        raise InputError(f"{location} holds no images{' in its tar files' * (shard_format == 'tar')}.")
    return Lake(location, shard_format, lake_blocks, fetcher)


def _find_shards(
    location: Location, listing: Listing, key: str | None
) -> tuple[ShardFormat | None, Mapping[str, Entry]]:
    if isinstance(listing.root, Inside):
        return None, {}
    if location.suffix in CSV_SUFFIXES:  # In a directory, a CSV file is more likely to hold labels.
        return "manifest", listing.others.to_entries(CSV_SUFFIXES)
    entries = listing.others.to_entries((*TAR_SUFFIXES, *OPENERS, *OUTPUT_FILES))
    tars, others = select_data_files(entries, TAR_SUFFIXES), select_data_files(entries, tuple(OPENERS))
    if not all(name.lower().endswith(PARQUET_SUFFIXES) for name in others):
        return None, {}
    tar_prefixes = set(map(_get_prefix, tars))  # img2dataset writes a table of metadata beside each tar.
    if not (parts := {name: entry for name, entry in others.items() if _get_prefix(name) not in tar_prefixes}):
        return "tar" if tars else None, tars
    name, entry = next(iter(parts.items()))
    content = _classify_parquet(File(listing.root / name, entry), key)
    if content == "parquet":
        return "parquet", parts
    if tars and content != "vectors":
        return "tar", tars
    return "manifest" if content == "manifest" else None, parts


def _classify_parquet(file: File, key: str | None) -> str | None:
    """Return "vectors", a `ShardFormat` or None. Where a file holds embeddings beside its images, those are meant."""
    if index := ShardIndex.find(file, key):
        return index.header.shard_format
    from pcs_dask.sources.lakes.manifests import list_path_columns
    from pcs_dask.sources.lakes.parquet_images import list_image_columns
    from pcs_dask.sources.vectors.formats.parquet import (
        is_text_type,
        list_embedding_columns,
        list_vector_columns,
        open_parquet_file,
    )

    with open_parquet_file(file) as parquet:
        schema = parquet.schema_arrow
    images, vectors = list_image_columns(schema, key), list_vector_columns(schema)
    if key in vectors:
        return "vectors"
    if images and (key in images or not list_embedding_columns(schema)):
        return "parquet"
    paths = list_path_columns([field.name for field in schema if is_text_type(field.type)], key)
    if paths and (key in paths or all(map(LABEL_LIST_COLUMN.fullmatch, vectors))):
        return "manifest"
    return "vectors" if vectors else None


def _load_format(shard_format: ShardFormat, location: Location, root: Location) -> tuple[Indexer, Fetcher]:
    if shard_format == "tar":
        return index_tar_shard, TarShardFetcher(root)
    from pcs_dask.sources.lakes.manifests import UrlFetcher, index_csv_manifest, index_parquet_manifest
    from pcs_dask.sources.lakes.parquet_images import ParquetImageFetcher, index_parquet_part

    if shard_format == "parquet":
        return index_parquet_part, ParquetImageFetcher(root)
    return index_csv_manifest if location.suffix in CSV_SUFFIXES else index_parquet_manifest, UrlFetcher(location)


def _list_blocks(indexer: Indexer, file: File, key: str | None) -> list[Block]:
    return list(indexer(file, key))


def _get_prefix(shard_key: str) -> str:
    """A shard counts as a directory, since the same name may occur in several shards."""
    return f"{escape_name(splitext(shard_key)[0].removesuffix('.tar'))}/"
