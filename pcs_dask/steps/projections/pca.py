"""PCS to a width that PCA can afford, PCA, and a random rotation."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from pcs_dask.arrays import Array, Digests, Floats
from pcs_dask.engine.executor import Executor
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedStep
from pcs_dask.kernels import pca
from pcs_dask.options.base import Settings, validate_no_stray_options
from pcs_dask.rows import TASK_WORK_BYTES, Rows, drop_embeddings
from pcs_dask.steps.base import Cost, ProjectionStep
from pcs_dask.steps.projections.codes import CodesStep, count_dims, get_byte_budget
from pcs_dask.steps.projections.pcs import PcsStep, choose_blocks, fit_projection
from pcs_dask.steps.projections.principal_axes import fit_from_covariance, fit_from_gram_matrix, get_matrix_dtype
from pcs_dask.steps.statistics import compute_statistics
from pcs_dask.text import MIB

MAX_INPUT_WIDTH = 65_536
"""Wider vectors go through PCS first."""
MAX_DIMS, DEFAULT_DIMS = 2048, 1024
MAX_MATRIX_SIDE = 4096
"""Of the matrix that is decomposed. It bounds the sample, unless the vectors are narrower than this."""
MAX_NARROW_SAMPLE_ROWS = 32_768
MIN_COMPONENTS = 256
"""A sample that gives fewer components than this, and under half of those requested, is too small for PCA."""
ORDERING_ROWS = 256
"""PCS orders the coordinates by the mean of this many rows."""
TASK_OUTPUT_BYTES = 16 * MIB


class PcaStep(ProjectionStep):
    kind = "pca"
    enough_fit_rows = MAX_MATRIX_SIDE

    @classmethod
    def plan(cls, input_width: int, settings: Settings, memory_bytes: int) -> tuple[FittedStep, ...]:
        if settings.get("dims") == "none":
            return PcsStep.plan(input_width, settings, memory_bytes)
        (dims, bits), width = choose_size(input_width, settings), min(input_width, MAX_INPUT_WIDTH)
        if width == input_width:
            validate_no_stray_options(settings, ["blocks"], f"--projection pca on up to {MAX_INPUT_WIDTH:,} values")
        pcs_settings = {"dims": width, "blocks": settings.get("blocks")}
        steps = PcsStep.plan(input_width, pcs_settings, memory_bytes) if width < input_width else ()
        matrix: Array = np.broadcast_to(np.zeros((), get_matrix_dtype(dims, width)), (dims, width))
        return *steps, *_append_codes(FittedStep(cls.kind, dims, {}, {"matrix": matrix}), bits)

    @classmethod
    def fit(
        cls, rows: Rows, sample_unsplit_rows: Callable[[int], Rows], settings: Settings, executor: Executor
    ) -> tuple[tuple[FittedStep, ...], Settings]:
        if settings.get("dims") == "none":
            return PcsStep.fit(rows, sample_unsplit_rows, settings, executor)
        rng, max_row_count = np.random.default_rng([settings["seed"], 1]), get_max_sample_rows(rows.width)
        unsplit = sample_unsplit_rows(max(max_row_count - len(rows), max_row_count // 2))
        training = _sample_rows(rows, max_row_count - len(unsplit), rng)
        row_count = len(training) + len(unsplit)
        if row_count < (min_row_count := min(choose_size(rows.width, settings)[0] // 2, MIN_COMPONENTS) + 2):
            executor.reporter.warn(
                f"PCA to this size needs {min_row_count:,} rows, not {row_count:,}; using PCS instead"
            )
            size = {} if "bytes" in settings else {"dims": choose_size(rows.width, settings)[0]}
            return PcsStep.fit(rows, sample_unsplit_rows, settings | size, executor)
        steps: tuple[FittedStep, ...] = ()
        if rows.width > MAX_INPUT_WIDTH:
            mean = compute_statistics(_sample_rows(training, ORDERING_ROWS, rng), executor, "reduce-mean").mean
            blocks = choose_blocks(rows.width, MAX_INPUT_WIDTH, settings.get("blocks"), executor.memory_bytes)
            steps = (fit_projection(mean, MAX_INPUT_WIDTH, blocks, settings["seed"]),)
            training, unsplit = (r.then(PcsStep(steps[0]).transform, MAX_INPUT_WIDTH) for r in (training, unsplit))
        dims, bits = choose_size(rows.width, settings, row_count - 1)
        return (*steps, *_append_codes(_fit_pca(training, unsplit, dims, rng, executor), bits)), {}

    def transform(self, values: Floats) -> Floats:
        arrays = self.fitted.arrays
        return pca.multiply_transposed((values - arrays["mean"]) * arrays["scales"], arrays["matrix"])

    def estimate_cost(self) -> Cost:
        return replace(super().estimate_cost(), row_work_bytes=self.fitted.arrays["matrix"].size // 8)

    def get_settings(self) -> Settings:
        return {"projection": self.kind}


def get_max_sample_rows(width: int) -> int:
    return MAX_NARROW_SAMPLE_ROWS if width <= MAX_MATRIX_SIDE else MAX_MATRIX_SIDE


def choose_size(width: int, settings: Settings, max_rank: int = MAX_DIMS) -> tuple[int, int]:
    """Return the dimensions and the bits. Only an explicit --dims goes beyond the rank of the sample."""
    max_dims, dims = min(width, MAX_DIMS), settings.get("dims", "auto")
    if (budget := get_byte_budget(settings)) is not None:
        max_dims = min(max_dims, max_rank)
        bits = settings.get("bits") or next((b for b in (32, 8) if count_dims(budget, b, strict=False) >= max_dims), 4)
        return min(count_dims(budget, bits), max_dims), bits
    if dims != "auto" and dims > max_dims:
        raise InputError(
            f"--projection pca reduces vectors of {width:,} values to at most {max_dims:,}, not {dims:,}. "
            "Lower --dims" + (", or use --projection pcs." if dims <= width else ".")
        )
    return min(DEFAULT_DIMS, width, max_rank) if dims == "auto" else dims, settings.get("bits", 32)


def _append_codes(step: FittedStep, bits: int) -> tuple[FittedStep, ...]:
    return (step, CodesStep.from_centre(np.zeros(step.width, np.float32), bits)) if bits < 32 else (step,)


def _sample_rows(rows: Rows, max_count: int, rng: np.random.Generator) -> Rows:
    return rows if len(rows) <= max_count else rows[np.sort(rng.choice(len(rows), max_count, replace=False))]


def _fit_pca(training: Rows, unsplit: Rows, dims: int, rng: np.random.Generator, executor: Executor) -> FittedStep:
    width, row_count, content_hashes = training.width, len(training) + len(unsplit), []

    def read_chunks() -> Iterator[Floats]:
        valid_count = 0
        for rows in filter(len, (training, unsplit)):
            parts = rows.split_into_parts(min(TASK_WORK_BYTES, TASK_OUTPUT_BYTES // (4 * width) * rows.row_work))
            with executor.track_progress("PCA sample", parts) as tracked:
                for values, hashes in executor.map("reduce-sample", _read_valid_rows, tracked):
                    content_hashes.append(hashes if rows is training else hashes[:0])
                    valid_count += len(values)
                    yield from [values] if len(values) else []
        if not valid_count:
            raise InputError(f"none of the {row_count:,} rows is usable.")

    if width <= min(row_count, MAX_MATRIX_SIDE):
        axes = fit_from_covariance(read_chunks(), width, dims, rng)
    else:
        axes = fit_from_gram_matrix(read_chunks(), (row_count, width), dims, rng, executor.workers)
    parameters = {"sample_rows": axes.row_count, "norm_scaling": list(axes.norm_scaling)}
    return FittedStep(PcaStep.kind, dims, parameters, axes.arrays, np.concatenate(content_hashes))


def _read_valid_rows(rows: Rows) -> tuple[Floats, Digests]:
    values, content_hashes = [np.empty((0, rows.width), np.float32)], []
    for batch in rows.iterate_batches():
        values += [drop_embeddings(batch.values)] if len(batch.values) else []
        content_hashes.append(batch.content_hashes[batch.valid_mask])
    return np.concatenate(values), np.concatenate(content_hashes)
