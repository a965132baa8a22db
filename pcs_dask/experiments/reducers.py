"""Every way to make vectors small that `compare` tries. The baselines are their libraries' own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from pcs_dask.arrays import Floats
from pcs_dask.engine.executor import Executor
from pcs_dask.fitted import UNIT_LENGTH, FittedPipeline, NormScaling
from pcs_dask.kernels import codes, pcs
from pcs_dask.rows import Rows, Transform
from pcs_dask.steps.base import get_norm_scaling
from pcs_dask.steps.pipeline import Pipeline
from pcs_dask.steps.projections import pca
from pcs_dask.steps.projections import pcs as projection
from pcs_dask.steps.projections.codes import CodesStep
from pcs_dask.steps.statistics import compute_statistics

PQ_BITS = 8
UNREDUCED = "unreduced"


@dataclass(frozen=True)
class Trial:
    method: str
    width: int
    """How many of each vector's first values it takes."""
    dims: int
    """Values in a reduced vector; for pq, sub-quantisers."""
    bits: int = 32
    blocks: int | None = None
    zeros: float = 0.0
    """The share of the smallest values that is set to zero first."""
    seed: int = 0

    @property
    def row_bytes(self) -> int:
        has_step = self.method in ("codes", "pca-codes")
        return codes.row_bytes(self.dims, self.bits) if has_step else -(-self.dims * self.bits // 8)

    @property
    def options(self) -> str | None:
        """The options of `reduce` that give this trial on vectors of its width; None if there are none."""
        if self.zeros or self.blocks not in (None, projection.get_default_block_count(self.dims)):
            return None
        size = f"--dims {self.dims} --bits {self.bits}"
        by_method = {UNREDUCED: "--dims none", "pcs": size, "codes": size, "pca-codes": f"--projection pca {size}"}
        return by_method.get(self.method)


@dataclass(frozen=True)
class FittedReducer:
    encode: Transform
    """From vectors to the stored rows."""
    width: int
    decode: Transform = np.asarray
    """From the stored rows to the `width` values that the SVMs take."""
    norm_scaling: NormScaling = UNIT_LENGTH


@dataclass(frozen=True)
class Reducer:
    label: str
    fit: Callable[[Trial, Rows, Executor], FittedReducer]
    estimate_fit_bytes: Callable[[Trial, int], int] = lambda trial, _rows: 64 * trial.width
    """The peak memory of `fit`, given the number of training rows."""
    libraries: tuple[str, ...] = ()

    def import_libraries(self) -> None:
        """Keep imports out of the timings."""
        for name in self.libraries:
            import_module(name)


def _fit_pcs(trial: Trial, train: Rows, executor: Executor) -> FittedReducer:
    assert trial.blocks
    # One block has no use for an order, so plain CS is not charged for the mean.
    needs_mean = trial.blocks > 1 or trial.bits < 32
    mean = compute_statistics(train, executor, "mean").mean if needs_mean else np.zeros(trial.width)
    step = projection.fit_projection(mean, trial.dims, trial.blocks, trial.seed)
    projector = projection.PcsStep(step)
    if trial.bits == 32:
        return FittedReducer(projector.transform, trial.dims)
    quantiser = CodesStep(projector.fit_codes(mean, trial.bits))
    return FittedReducer(lambda rows: quantiser.transform(projector.transform(rows)), trial.dims, quantiser.decode)


def _fit_pca_codes(trial: Trial, train: Rows, executor: Executor) -> FittedReducer:
    settings = {"dims": trial.dims, "bits": trial.bits, "seed": trial.seed}
    steps, _ = pca.PcaStep.fit(train, lambda _: train[:0], settings, executor)
    return FittedReducer(
        Pipeline.after(FittedPipeline(trial.width), steps),
        trial.dims,
        CodesStep(steps[-1]).decode,
        get_norm_scaling(steps),
    )


def _estimate_pca_codes_bytes(trial: Trial, row_count: int) -> int:
    width = min(trial.width, pca.MAX_INPUT_WIDTH)
    return 2 * trial.dims * width + 24 * min(width, row_count, pca.MAX_MATRIX_SIDE) ** 2


def _estimate_pcs_bytes(trial: Trial, _rows: int) -> int:
    rows, columns = pcs.get_matrix_shape(trial.width, trial.dims, trial.blocks or 1)
    return projection.SVD_BYTES_PER_VALUE * rows * columns


def _fit_random_selection(trial: Trial, _train: Rows, _executor: Executor) -> FittedReducer:
    columns = np.sort(np.random.default_rng(trial.seed).choice(trial.width, trial.dims, replace=False))
    return FittedReducer(partial(np.take, indices=columns, axis=1), trial.dims)


def _fit_sparse_projection(trial: Trial, _train: Rows, _executor: Executor) -> FittedReducer:
    from sklearn.random_projection import SparseRandomProjection

    model = SparseRandomProjection(trial.dims, random_state=trial.seed)
    return FittedReducer(model.fit(np.zeros((1, trial.width), np.float32)).transform, trial.dims)


def _fit_count_sketch(trial: Trial, _train: Rows, _executor: Executor) -> FittedReducer:
    identity = scipy.sparse.eye_array(trial.width, format="csc")
    sketch = scipy.linalg.clarkson_woodruff_transform(identity, trial.dims, rng=trial.seed).T.astype(np.float32)
    return FittedReducer(lambda rows: rows @ sketch, trial.dims)


def _fit_product_quantiser(trial: Trial, train: Rows, _executor: Executor) -> FittedReducer:
    """faiss requires sub-vectors of equal length, so the rows are padded with zeros."""
    import faiss

    def pad_rows(rows: Floats) -> Floats:
        return np.pad(rows, ((0, 0), (0, padding))) if padding else rows

    faiss.omp_set_num_threads(1)
    padding = -trial.width % trial.dims
    quantiser: Any = faiss.ProductQuantizer(trial.width + padding, trial.dims, trial.bits)
    quantiser.cp.min_points_per_centroid, quantiser.cp.seed = 1, trial.seed  # The first only silences a warning.
    quantiser.train(train.then(pad_rows, quantiser.d).load())
    return FittedReducer(lambda rows: quantiser.compute_codes(pad_rows(rows)), quantiser.d, quantiser.decode)


def _fit_pca(trial: Trial, train: Rows, _executor: Executor) -> FittedReducer:
    return FittedReducer(
        (_fit_tall_pca if len(train) > trial.width else _fit_gram_pca)(train.load(), trial), trial.dims
    )


def _fit_gram_pca(rows: Floats, trial: Trial) -> Transform:
    from sklearn.decomposition import KernelPCA

    model = KernelPCA(trial.dims, kernel="precomputed", random_state=trial.seed).fit(rows @ rows.T)
    return lambda batch: model.transform(batch @ rows.T)


def _fit_tall_pca(rows: Floats, trial: Trial) -> Transform:
    import dask.array as da
    import dask.config
    from dask_ml.decomposition import PCA

    with dask.config.set(scheduler="synchronous"):  # The trial has one core.
        model = PCA(trial.dims, svd_solver="full").fit(da.from_array(rows, (8 * trial.width, -1), name=False))
    return lambda batch: (batch - model.mean_) @ model.components_.T


def _estimate_pca_bytes(trial: Trial, rows: int) -> int:
    return 24 * rows * trial.width if rows > trial.width else 4 * rows * trial.width + 24 * rows**2


REDUCERS = {
    "pcs": Reducer("PCS", _fit_pcs, _estimate_pcs_bytes),
    "codes": Reducer("PCS codes", _fit_pcs, _estimate_pcs_bytes),
    "pca-codes": Reducer("PCA codes", _fit_pca_codes, _estimate_pca_codes_bytes),
    "cs": Reducer("CS", _fit_pcs, _estimate_pcs_bytes),
    "rfs": Reducer("random feature selection", _fit_random_selection),
    "sparse-rp": Reducer(
        "sparse random projection",
        _fit_sparse_projection,
        lambda trial, _rows: int(32 * trial.dims * trial.width**0.5),
        ("sklearn.random_projection",),
    ),
    "countsketch": Reducer("CountSketch", _fit_count_sketch),
    "pq": Reducer(
        "PQ", _fit_product_quantiser, lambda trial, rows: 4 * trial.width * (rows + 2**trial.bits), ("faiss",)
    ),
    "pca": Reducer("PCA", _fit_pca, _estimate_pca_bytes, ("sklearn.decomposition", "dask_ml.decomposition")),
}
