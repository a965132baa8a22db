"""An external matrix as a source: its partitions, their ids and versions, and where the written rows end."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from pcs_dask.arrays import Digests
from pcs_dask.columns import Strings, find_repeated, is_blank, strings, to_arrow
from pcs_dask.digests import digest, digest_each, mix
from pcs_dask.errors import ConflictError, InputError
from pcs_dask.fitted import FittedPipeline
from pcs_dask.rows import BATCH_BYTES, Rows
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import OpenRequest, Partition, Source
from pcs_dask.sources.text_files import read_lines
from pcs_dask.sources.vectors.contents import LoadedText, TextColumn, Vectors
from pcs_dask.sources.vectors.formats.numpy_files import convert_to_text, read_npy
from pcs_dask.sources.vectors.matrix import Matrix, MatrixReader, combine_block_versions, get_transpose_advice
from pcs_dask.sources.vectors.stacked import Stacked
from pcs_dask.storage.headers import PartEntry, SourceState
from pcs_dask.storage.location import Location

PARTITION_ROWS = 2**17


def open_array(request: OpenRequest, vectors: Vectors) -> Source:
    """Open one matrix, whose producer may not have written its last rows yet."""
    (matrix := vectors.matrix).validate()
    options, block_rows, versions = request.options, matrix.block[0], matrix.get_versions()
    present = (versions != 0).any(axis=1) if options.allow_missing_chunks else (versions != 0).all(axis=1)
    count = min(matrix.shape[0], block_rows * (int(np.flatnonzero(present)[-1]) + 1)) if present.any() else 0
    # A square array's rows and columns lie in the same files.
    whole = _RowRange(
        matrix.location, range(count), 0, combine_block_versions(versions), block_rows, bool(options.transpose)
    )
    if count and matrix.grows and whole.last_version != (request.previous and request.previous.last_version):
        count = _find_written_end(matrix.allow_missing_blocks(), count)
    if not options.allow_missing_chunks:
        _validate_no_holes(matrix, present[: -(-count // block_rows) or len(present)])
    if not count:
        raise InputError(
            f"every value of {request.location} is its fill value. If it is being written, run again later."
        )
    ids = _read_given_ids(request, count, matrix.shape) or vectors.ids
    whole = replace(whole, rows=range(count), ids=ids, splits=vectors.splits)
    state = SourceState(last_version=whole.last_version, numbered=ids is None, declares_splits=bool(vectors.splits))
    source = _make_source(request, matrix, list(whole.split("", matrix.chunk_shape[0])), state)
    return replace(source, waiting_count=matrix.shape[0] - count, is_append_only=bool(options.ids) or not vectors.ids)


def open_parts(request: OpenRequest, parts: Mapping[str, Vectors]) -> Source:
    """Open the files of one matrix, which are given in natural order."""
    stored_count, last_key = sum(part.matrix.shape[0] for part in parts.values()), list(parts)[-1]
    # Where rows are identified by their position, leaving out any but the last would shift the others.
    parts = {
        key: _drop_unwritten_rows(part) if key == last_key or (part.ids and not request.options.ids) else part
        for key, part in parts.items()
    }
    parts = {key: part for key, part in parts.items() if part.matrix.shape[0]} or parts  # Spark leaves empty parts.
    location, matrices = request.location, [part.matrix for part in parts.values()]
    (matrix := Stacked.from_parts(matrices, location)).validate()
    if 0 < len(unnamed := [part.matrix.location for part in parts.values() if part.ids is None]) < len(parts):
        raise InputError(f"{unnamed[0]} has no ids, but other parts of {location} do. Save them all alike.")
    given_ids = _read_given_ids(request, matrix.shape[0], (stored_count, matrix.shape[1]))
    is_positional = bool(unnamed or given_ids)
    entries = _order_parts(request, parts, given_ids) if is_positional else _describe_parts(list(parts), parts, None)
    matrix, partitions = Stacked.from_parts([parts[entry.key].matrix for entry in entries], location), list[Partition]()
    for entry, start in zip(entries, matrix.starts.tolist(), strict=False):
        part, versions = parts[entry.key], parts[entry.key].matrix.get_versions()
        if not request.options.allow_missing_chunks:
            _validate_no_holes(part.matrix, versions.all(axis=1))
        versions = mix(combine_block_versions(versions), digest_each([entry.key.encode(errors="surrogateescape")]))
        ids = given_ids.select(range(start, start + entry.rows)) if given_ids else part.ids
        layout = versions, part.matrix.block[0], bool(request.options.transpose)
        rows = _RowRange(part.matrix.location, range(entry.rows), start, *layout, ids, part.splits)
        partitions += rows.split(entry.key, part.matrix.chunk_shape[0])
    state = SourceState(
        numbered=bool(unnamed) and not given_ids,
        parts=entries if is_positional else [],
        in_natural_order=[entry.key for entry in entries] == list(parts),
        declares_splits=any(part.splits for part in parts.values()),
    )
    source = _make_source(request, matrix, partitions, state)
    return replace(source, is_append_only=is_positional, waiting_count=stored_count - matrix.shape[0])


def read_ids(file: Location, count: int, shape: tuple[int, int], array: Location) -> Strings:
    """Return the ids of the first `count` rows. The file may also name rows that are not written yet."""
    ids = convert_to_text(read_npy(file), file) if file.suffix == ".npy" else read_lines(file)
    if not count <= len(ids) <= shape[0]:
        advice = get_transpose_advice(len(ids), *shape) or " Give one id a line, no header."
        raise InputError(f"{file} has {len(ids):,} ids, but {array} has {count:,} rows.{advice}")
    return validate_ids(strings(ids), file)[:count]


def validate_ids(ids: Strings, origin: Location, first_row: int = 0) -> Strings:
    if (blank := is_blank(ids)).any():
        raise InputError(f"row {first_row + np.argmax(blank)} of {origin} has no id.")
    if (repeated := find_repeated(ids)) is not None:
        raise InputError(f"{origin} has the id {repeated!r} more than once.")
    return ids


@dataclass(frozen=True)
class _RowRange:
    """Consecutive rows of one file."""

    location: Location
    rows: range
    file_position: int
    """The position in the source of the file's first row."""
    block_versions: Digests
    """From the block that holds the first of `rows` on."""
    block_rows: int
    is_transposed: bool
    ids: TextColumn | None = None
    splits: TextColumn | None = None

    def split(self, key: str, row_group: int) -> Iterator[Partition]:
        """A row group's ids are decoded together, so a partition holds whole groups, unless they are huge."""
        step = row_group * max(PARTITION_ROWS // row_group, 1) if row_group <= 16 * PARTITION_ROWS else PARTITION_ROWS
        for start in self.rows[::step]:
            rows = self.rows[start : start + step]
            versions = self.block_versions[start // self.block_rows : rows[-1] // self.block_rows + 1]
            ids, splits = (column.select(rows) if column else None for column in (self.ids, self.splits))
            texts = [ids.version if ids else self.file_position, splits.version if splits else None]
            part = replace(self, rows=rows, block_versions=versions, ids=ids, splits=splits)
            yield Partition(
                f"{key}:{start}", digest(versions, len(rows), self.is_transposed, texts), len(rows), part.read
            )

    def read(self) -> Catalog:
        rows = np.arange(self.rows.start, self.rows.stop)
        positions = self.file_position + rows
        ids = validate_ids(self.ids.read(), self.location, self.rows.start) if self.ids else None
        ids = to_arrow(positions).cast(pa.large_string()) if ids is None else ids
        columns = {"splits": self.splits.read()} if self.splits else {}
        return Catalog.create(ids, self._get_versions(rows), positions, **columns)

    @property
    def last_version(self) -> int:
        return int(self._get_versions(np.array([self.rows[-1]]))[0])

    def _get_versions(self, rows: np.ndarray) -> Digests:
        versions = mix(self.block_versions[rows // self.block_rows - self.rows.start // self.block_rows], rows)
        return mix(versions, 1) if self.is_transposed else versions


def _make_source(request: OpenRequest, matrix: Matrix, partitions: list[Partition], state: SourceState) -> Source:
    reader, width = MatrixReader(matrix, bool(request.options.skip_nan)), matrix.shape[1]
    return Source(
        location=request.location,
        partitions=partitions,
        template=Rows.from_reader(reader, width, row_group=matrix.chunk_shape[0]),
        pipeline=FittedPipeline(width),
        state=state,
        split_counts=None if state.declares_splits else {"": sum(partition.row_count for partition in partitions)},
    )


def _read_given_ids(request: OpenRequest, count: int, shape: tuple[int, int]) -> LoadedText | None:
    file = request.options.ids
    return LoadedText(read_ids(Location.from_path(file), count, shape, request.location)) if file else None


def _order_parts(request: OpenRequest, parts: Mapping[str, Vectors], ids: LoadedText | None) -> list[PartEntry]:
    """A part that arrives late goes last, unless --ids shows otherwise, so that no id moves to another vector."""
    known = request.previous.parts if request.previous else []
    if not any(entry.key in parts for entry in known):  # Other files altogether are compared by their content.
        return _describe_parts(list(parts), parts, ids)
    by_arrival = list(dict.fromkeys([*(entry.key for entry in known if entry.key in parts), *parts]))
    if ids:
        orders = [_describe_parts(keys, parts, ids) for keys in (list(parts), by_arrival)]
        return next((order for order in orders if set(known) <= set(order)), orders[0])
    for entry in known:
        rows = parts[entry.key].matrix.shape[0] if entry.key in parts else 0
        if rows < entry.rows or (rows > entry.rows and entry is not known[-1]):
            change = f"has {'grown' if rows > entry.rows else 'shrunk'} from {entry.rows:,} rows to {rows:,}"
            raise ConflictError(
                f"the part {entry.key} of {request.location} {change}. The rows have no ids, so other vectors would "
                "get their numbers and labels."
            )
    return _describe_parts(by_arrival, parts, ids)


def _describe_parts(keys: list[str], parts: Mapping[str, Vectors], ids: LoadedText | None) -> list[PartEntry]:
    entries, start = [], 0
    for key in keys:
        rows = range(start, start := start + parts[key].matrix.shape[0])
        entries.append(PartEntry(key, len(rows), ids.select(rows).version if ids else ""))
    return entries


def _validate_no_holes(matrix: Matrix, present_blocks: np.ndarray) -> None:
    if len(holes := np.flatnonzero(~present_blocks)):
        start = int(holes[0]) * matrix.block[0]
        raise matrix.make_missing_error(range(start, min(start + matrix.block[0], matrix.shape[0])))


def _drop_unwritten_rows(part: Vectors) -> Vectors:
    row_count = part.matrix.shape[0]
    if (
        part.matrix.grows
        and part.matrix.dtype.kind in "biuf"
        and (count := _find_written_end(part.matrix, row_count)) < row_count
    ):
        return part._replace(matrix=replace(part.matrix, shape=(count, part.matrix.shape[1])))
    return part


def _find_written_end(matrix: Matrix, stop: int) -> int:
    """Return the end of the last row before `stop` that is not wholly fill value.

    It first reads one row of chunks, and then twice as many each time, up to a batch.
    """
    (height, chunk_width), batch_values = matrix.chunk_shape, BATCH_BYTES // 8
    while stop:
        start = end = (stop - 1) // height * height
        width = chunk_width * max(batch_values // (height * chunk_width), 1)
        for left in range(0, matrix.shape[1], width):
            masks = matrix.iterate_fill_masks(range(start, stop), range(left, min(left + width, matrix.shape[1])))
            is_empty = np.concatenate([mask.all(axis=1) for mask in masks])
            end = max(end, start + int(np.flatnonzero(~is_empty).max(initial=-1)) + 1)
            if end == stop:
                break
        if end > start:
            return end
        stop, height = start, 2 * height if 2 * height * matrix.shape[1] <= batch_values else height
    return 0
