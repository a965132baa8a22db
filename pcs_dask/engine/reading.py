"""Reading a source within a worker's memory."""

from dataclasses import replace

import numpy as np

from pcs_dask.arrays import Ints
from pcs_dask.engine.memory_plan import get_spare_bytes
from pcs_dask.engine.session import Session
from pcs_dask.rows import BATCH_BYTES
from pcs_dask.sources.source import Source
from pcs_dask.sources.vectors.matrix import Matrix, MatrixReader
from pcs_dask.sources.vectors.staged import StagedMatrix, copy_block, plan_blocks
from pcs_dask.text import MIB, format_size

MAX_ROW_GROUP_BYTES = 128 * MIB
IMAGE_WORKING_BYTES = 96 * MIB
DECODING_COPIES = 3
"""A chunk's bytes, its decoded values, and those as float32."""


def estimate_reading_bytes(source: Source, session: Session) -> int:
    """Return what a task holds just to read the source."""
    reader, batches = source.template.reader, 4 * max(BATCH_BYTES, 4 * source.template.width)
    if not isinstance(reader, MatrixReader):
        return batches + IMAGE_WORKING_BYTES * source.holds_images
    batches += reader.matrix.held_bytes
    if reader.matrix.row_group_bytes <= _get_row_group_limit(session):
        return batches + (DECODING_COPIES + source.template.remote) * reader.matrix.row_group_bytes
    return batches + DECODING_COPIES * max(reader.matrix.chunk_shape_bytes, _get_row_group_limit(session))


def get_row_group(source: Source, session: Session, often: bool = False) -> int:
    """Return how many rows tasks will decode together, once `make_readable` has run."""
    return 1 if _get_matrix_to_copy(source, often, session) else source.template.row_group


def make_readable[S: Source](source: S, positions: Ints | None, session: Session, often: bool = False) -> S:
    """Return the source with the rows at `positions`, or all, cheap to read; if `often`, also in any order.

    Where one row means decoding more than a worker can hold, as in an array chunked by columns, the workers first
    copy those rows into row-major files. Reading them in place would decode the array once for each row group.
    """
    if not (matrix := _get_matrix_to_copy(source, often, session)) or (positions is not None and not len(positions)):
        return source
    directory, copied = session.staged.setdefault(matrix.location, (session.scratch / str(len(session.staged)), set()))
    staged, height = StagedMatrix.from_matrix(matrix, directory, _get_row_group_limit(session)), matrix.chunk_shape[0]
    needed = range(-(-source.row_count // height)) if positions is None else np.unique(positions // height).tolist()
    if blocks := plan_blocks(staged, sorted(set(needed) - copied)):
        size = 4 * sum(len(block.rows) * len(block.columns) for block in blocks)
        session.reporter.note(
            f"{source} is not chunked by rows; copying {format_size(size)} of it to {session.scratch}"
        )
        executor = session.executor(size, source.location)
        with executor.track_progress("copy into rows", blocks) as tracked:
            executor.hold("stage-copy", copy_block, tracked, staged)
        copied.update(needed)
    reader = source.template.reader
    assert isinstance(reader, MatrixReader)
    template = replace(source.template, reader=replace(reader, matrix=staged.with_row_groups(copied)), row_group=1)
    return replace(source, template=template)


def _get_matrix_to_copy(source: Source, often: bool, session: Session) -> Matrix | None:
    """A long stream is cheap to read once from its start, and expensive to read repeatedly from its middle."""
    if not isinstance(reader := source.template.reader, MatrixReader):
        return None
    has_scratch = not session.is_remote or bool(session.options.scratch)
    matrix = replace(reader.matrix, streams=False) if often and has_scratch else reader.matrix
    return reader.matrix if matrix.row_group_bytes > _get_row_group_limit(session) else None


def _get_row_group_limit(session: Session) -> int:
    return min(MAX_ROW_GROUP_BYTES, get_spare_bytes(session.memory_bytes) // (2 * DECODING_COPIES))
