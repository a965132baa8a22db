"""Files of vectors as a source: one file, the parts of one matrix, or a file for each vector."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import batched, chain
from posixpath import splitext

import numpy as np

from pcs_dask.arrays import Array, Ints
from pcs_dask.columns import is_blank, strings
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedPipeline
from pcs_dask.options.reading import ReadOptions
from pcs_dask.rows import BATCH_BYTES, Batch, Rows, make_validated_batch
from pcs_dask.sources.directory_names import escape_name, find_part_splits, get_directory_splits, is_hidden
from pcs_dask.sources.listed_files import FileBatch, ListedCollection, ListedFiles
from pcs_dask.sources.listing import Listing
from pcs_dask.sources.overlays import SplitOverlay
from pcs_dask.sources.source import OpenRequest, Source, map_serially
from pcs_dask.sources.streams import File, translate_read_errors
from pcs_dask.sources.vectors.arrays import open_array, open_parts, read_ids, validate_ids
from pcs_dask.sources.vectors.contents import ConstantText, Vectors
from pcs_dask.sources.vectors.matrix import Matrix
from pcs_dask.sources.vectors.stacked import validate_same_width
from pcs_dask.storage.headers import SourceState
from pcs_dask.storage.location import Entry, Location
from pcs_dask.text import KIB, format_truncated_list

OPENERS = {
    ".npy": ("numpy_files", "open_npy"),
    ".npz": ("numpy_files", "open_npz"),
    ".mat": ("matlab", "open_mat"),
    **dict.fromkeys((".h5", ".hdf5", ".hdf", ".nc"), ("hdf5", "open_hdf5")),
    **dict.fromkeys((".parquet", ".pq"), ("parquet", "open_parquet")),
}
"""The module and function for each suffix, so that a format's library is imported only for that format."""

OUTPUT_MARKERS = ("/_run/", "/_store/", "/_tags/")
OUTPUT_FILES = ("/lock", "/manifest.json", "/job.json")
"""Files that reveal one of OUTPUT_MARKERS."""
PARTS_IN_TASK = 32
FILE_WORK_BYTES = 256 * KIB
"""Opening a file takes about as long as streaming this much."""


def select_data_files(files: Mapping[str, Entry], suffixes: tuple[str, ...]) -> dict[str, Entry]:
    """Pick files by suffix, in natural order. Our own outputs and directories such as _temporary do not count."""
    outputs = tuple({key[: key.index(mark) + 1] for key in files for mark in OUTPUT_MARKERS if mark in key})
    keys = (key for key in files if key.lower().endswith(suffixes) and not is_hidden(key))
    kept = (key for key in keys if not key.startswith(outputs) and not re.search("(^|/)_[^/]*/", key))
    return {key: files[key] for key in sorted(kept, key=_get_natural_sort_key)}


def open_vector_files(request: OpenRequest, listing: Listing, entries: Mapping[str, Entry]) -> Source:
    """`entries` are the files of `listing` that hold vectors."""
    location, options = request.location, request.options
    files = {key: File(listing.root / key, entry) for key, entry in entries.items()}
    id_tables = _find_id_tables(location, files, options.key)
    files = {key: files[key] for key in id_tables or files}
    if len(formats := {OPENERS[file.suffix]: key for key, file in files.items()}) > 1:
        raise InputError(
            f"{location} holds vectors in several formats ({format_truncated_list(formats.values(), len(formats))}). "
            "Name one file, or pick files with a glob in quotes."
        )
    first, largest = next(iter(files.values())), max(files.values(), key=lambda file: file.entry.size)
    opened = {file: _open_file(file, options.key) for file in dict.fromkeys((first, largest))}
    is_single_file = first.location == location
    if not id_tables and all(
        _is_one_vector(vectors, is_single_file, bool(options.transpose)) for vectors in opened.values()
    ):
        return _open_single_vectors(request, listing, entries, opened[first].matrix)
    if is_single_file:
        return open_array(request, _orient_vectors(opened[first], options))
    remaining = [file for file in files.values() if file not in opened]
    groups = ((list(group), options.key) for group in batched(remaining, PARTS_IN_TASK, strict=False))
    # A compressed part's unpacked copy lives as long as the object that opened it, so only Parquet goes to workers.
    map_tasks = request.map_tasks if OPENERS[first.suffix][0] == "parquet" else map_serially
    opened.update(zip(remaining, chain.from_iterable(map_tasks("open-parts", _open_files, groups)), strict=True))
    parts = {}
    for (key, file), split in zip(files.items(), find_part_splits(list(files)), strict=True):
        part = opened[file]
        if id_tables:
            from pcs_dask.sources.vectors.id_tables import attach_id_table

            part = attach_id_table(part, id_tables[key], bool(options.transpose))
        part = _orient_vectors(part, options)
        parts[key] = part._replace(splits=part.splits or (ConstantText(split, part.matrix.shape[0]) if split else None))
    return open_parts(request, parts)


def _find_id_tables(location: Location, files: Mapping[str, File], series: str | None) -> dict[str, File]:
    parts = {key: file for key, file in files.items() if file.suffix == ".npy"}
    tables = {key: file for key, file in files.items() if OPENERS[file.suffix][0] == "parquet"}
    if not (parts and tables and len(parts) + len(tables) == len(files)):
        return {}
    from pcs_dask.sources.vectors.id_tables import pair_id_tables

    return pair_id_tables(location, parts, tables, series)


def _open_files(files: list[File], key: str | None) -> list[Vectors]:
    return [_open_file(file, key) for file in files]


def _open_file(file: File, key: str | None) -> Vectors:
    module, function = OPENERS[file.suffix]
    opener = getattr(import_module(f"pcs_dask.sources.vectors.formats.{module}"), function)
    with translate_read_errors(file.location):
        vectors: Vectors = opener(file, key)
    return vectors


def _get_natural_sort_key(key: str) -> tuple[list[str | int], str]:
    """Sort part-2 before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", key.lower()))], key


def _is_one_vector(vectors: Vectors, is_single_file: bool, transpose: bool) -> bool:
    """Among other files, a row or a column is one vector. Alone, a column may be many vectors of one value."""
    shape = vectors.matrix.shape
    return vectors.ids is None and (shape[transpose] if is_single_file else min(shape)) == 1


def _orient_vectors(vectors: Vectors, options: ReadOptions) -> Vectors:
    """Ids and splits are kept only where they go with what are now the rows."""
    matrix = vectors.matrix.transpose() if options.transpose else vectors.matrix
    ids = vectors.column_ids if options.transpose and vectors.has_axis_ids else vectors.ids
    ids, splits = (texts if len(texts or ()) == matrix.shape[0] else None for texts in (ids, vectors.splits))
    return Vectors(matrix, ids, splits)


def _open_single_vectors(request: OpenRequest, listing: Listing, entries: Mapping[str, Entry], first: Matrix) -> Source:
    (first if first.shape[0] == 1 else first.transpose()).validate()
    location, options, count, width = request.location, request.options, len(entries), max(first.shape)
    stems = [escape_name(splitext(key)[0]) for key in entries]
    files = FileBatch.from_entries(entries, version_suffix=str(options.key))
    ids = read_ids(Location.from_path(options.ids), count, (count, width), location) if options.ids else strings(stems)
    files = replace(files, ids=validate_ids(ids, location))
    rows = ListedFiles.from_batches([files])
    splits = SplitOverlay(files.ids, strings(get_directory_splits(stems)))
    declares_splits = not is_blank(splits.splits).all()
    reader = _FileReader(listing.root, options.key, first.location, width, bool(options.skip_nan))
    return Source(
        location=location,
        partitions=rows.get_partitions(),
        template=Rows.from_reader(reader, width, work_bytes=FILE_WORK_BYTES),
        pipeline=FittedPipeline(width),
        state=SourceState(declares_splits=declares_splits),
        overlays=(splits,) if declares_splits else (),
        collection=ListedCollection(location, listing.root, rows, listing.others, holds_images=False),
    )


@dataclass(frozen=True)
class _FileReader:
    root: Location
    key: str | None
    first: Location
    width: int
    skip_nan: bool

    def read(self, positions: Ints, *details: Array) -> Iterator[Batch]:
        for start in range(0, len(positions), step := max(BATCH_BYTES // (4 * self.width), 1)):
            keys, sizes = details[0][start : start + step].tolist(), details[1][start : start + step, 0].tolist()
            values = np.empty((len(keys), self.width), np.float32)
            for row, key, size in zip(values, keys, sizes, strict=True):
                with np.errstate(over="ignore"):
                    row[:] = self._read_vector(File(self.root / key, Entry(size, "")))
            yield make_validated_batch(values, np.array(keys), str(self.root), self.skip_nan)

    def _read_vector(self, file: File) -> Array:
        matrix = _open_file(file, self.key).matrix
        if min(matrix.shape) != 1:
            raise InputError(f"{file.location} has shape {matrix.shape}, but {self.first} holds one vector.")
        matrix.validate()
        validate_same_width(file.location, max(matrix.shape), self.first, self.width)
        return np.concatenate(list(matrix.iterate_pieces(*map(range, matrix.shape)))).ravel()
