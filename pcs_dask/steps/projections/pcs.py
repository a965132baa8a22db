"""Product Compressive Sampling."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.engine.executor import Executor
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedStep
from pcs_dask.kernels import pcs
from pcs_dask.options.base import Settings
from pcs_dask.rows import Rows
from pcs_dask.steps.base import ProjectionStep
from pcs_dask.steps.projections.codes import CodesStep, count_dims, get_byte_budget
from pcs_dask.steps.statistics import compute_statistics, get_max_default_dims, summarise_sparsity
from pcs_dask.text import format_size

ROWS_IN_MATRIX = 40
SVD_BYTES_PER_VALUE = 40


class PcsStep(ProjectionStep):
    kind = "pcs"

    @classmethod
    def plan(cls, input_width: int, settings: Settings, memory_bytes: int) -> tuple[FittedStep, ...]:
        dims, bits = _choose_size(input_width, settings)
        dims = dims or max(get_max_default_dims(input_width), settings.get("blocks") or 1)
        if _is_identity(input_width, dims, bits, settings):
            return ()
        blocks = choose_blocks(input_width, dims, settings.get("blocks"), memory_bytes)
        matrix = np.broadcast_to(np.float32(0), pcs.get_matrix_shape(input_width, dims, blocks))
        step = FittedStep(cls.kind, dims, {"blocks": blocks}, {"matrix": matrix})
        return (step, CodesStep.from_centre(np.zeros(dims, np.float32), bits)) if bits < 32 else (step,)

    @classmethod
    def fit(
        cls,
        rows: Rows,
        sample_unsplit_rows: Callable[[int], Rows],  # noqa: ARG003
        settings: Settings,
        executor: Executor,
    ) -> tuple[tuple[FittedStep, ...], Settings]:
        dims, bits = _choose_size(rows.width, settings)
        if dims and _is_identity(rows.width, dims, bits, settings):
            return (), {}
        statistics, estimates = compute_statistics(rows, executor, "reduce-mean" if dims else "sparsity", not dims), {}
        if not dims:
            sparsity = summarise_sparsity(statistics)
            dims, estimates = sparsity.dims, {"k": sparsity.k, "k_paper": sparsity.k_paper}
            size = "left unreduced" if dims == rows.width else f"reducing {rows.width:,} values to {dims:,}"
            executor.reporter.note(
                f"k = {sparsity.k:,} (the paper's estimate is {sparsity.k_paper:,}); {size}: {sparsity.reason}"
            )
        if _is_identity(rows.width, dims, bits, settings):
            return (), estimates
        blocks = choose_blocks(rows.width, dims, settings.get("blocks"), executor.memory_bytes)
        step = fit_projection(statistics.mean, dims, blocks, settings["seed"])
        step = replace(step, fitted_on=statistics.content_hashes[statistics.valid_mask])
        return ((step, cls(step).fit_codes(statistics.mean, bits)) if bits < 32 else (step,)), estimates

    def transform(self, values: Floats) -> Floats:
        step = self.fitted
        return pcs.project(values, step.arrays["order"], step.arrays["matrix"], step.parameters["blocks"], step.width)

    def get_settings(self) -> Settings:
        return {"blocks": self.fitted.parameters["blocks"]}

    def fit_codes(self, input_mean: Floats, bits: int) -> FittedStep:
        return CodesStep.from_centre(self.transform(input_mean[None].astype(np.float32))[0], bits)


def get_default_block_count(dims: int) -> int:
    return max(dims // ROWS_IN_MATRIX, 1)


def choose_blocks(width: int, dims: int, blocks: int | None, memory_bytes: int) -> int:
    """Return the number of blocks, once the sizes have been checked."""
    if dims > width:
        raise InputError(f"cannot reduce vectors of {width:,} values to {dims:,}. Ask for at most {width:,}.")
    if blocks is not None and blocks > dims:
        raise InputError(f"{blocks:,} blocks cannot share {dims:,} output values. Ask for at most {dims:,} blocks.")

    def estimate_fit_bytes(count: int) -> int:
        rows, columns = pcs.get_matrix_shape(width, dims, count)
        return SVD_BYTES_PER_VALUE * rows * columns

    blocks = blocks or get_default_block_count(dims)
    if estimate_fit_bytes(blocks) > memory_bytes:
        smallest = (
            bisect_left(range(1, dims + 1), True, key=lambda count: estimate_fit_bytes(count) <= memory_bytes) + 1
        )
        remedy = f"The smallest --blocks that fits is {smallest:,}" if smallest <= dims else "Raise --memory"
        raise InputError(
            "with --blocks {:,} the matrix is {:,} x {:,}, and orthonormalising it takes {}, more than {}. {}.".format(
                blocks,
                *pcs.get_matrix_shape(width, dims, blocks),
                *map(format_size, (estimate_fit_bytes(blocks), memory_bytes)),
                remedy,
            )
        )
    return blocks


def fit_projection(mean: Floats, dims: int, blocks: int, seed: int) -> FittedStep:
    matrix = pcs.draw_orthonormal_matrix(pcs.get_matrix_shape(len(mean), dims, blocks), np.random.default_rng(seed))
    order = np.argsort(mean, kind="stable").astype(np.uint32)
    return FittedStep(PcsStep.kind, dims, {"blocks": blocks}, {"order": order, "matrix": matrix})


def _is_identity(width: int, dims: int, bits: int, settings: Settings) -> bool:
    """Codes need near-Gaussian values, so for them PCS also runs at full width, as a rotation."""
    return dims == width and bits == 32 and not isinstance(settings.get("dims"), int)


def _choose_size(width: int, settings: Settings) -> tuple[int | None, int]:
    """Return the dimensions, or None if the sparsity is to choose them, and the bits."""
    if (budget := get_byte_budget(settings)) is None:
        dims = settings.get("dims", "auto")
        return {"auto": None, "none": width}.get(dims, dims), settings.get("bits", 32)
    capacity = {bits: count_dims(budget, bits, strict=False) for bits in (2, 4, 8, 32)}
    # More dimensions at fewer bits score far better, up to the width of the input.
    bits = settings.get("bits") or next(
        (bits for bits in (2, 4, 8) if capacity[bits] <= width), 32 if capacity[32] >= width else 8
    )
    return min(count_dims(budget, bits), width), bits
