"""Fitting 256 Gaussians to 256,000 real descriptors of 80 values, against VLFeat and scikit-learn, on every core.

Needs libvlfeat1 and PCS_DASK_DATA. Each peer starts in its usual way and runs EM until it has our likelihood, or has
done MOST_STEPS. Each is timed once.
"""

import ctypes
import os
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

from pcs_dask.estimators.data import start_local_threads
from pcs_dask.kernels.features.fisher import Pyramid
from pcs_dask.kernels.features.mixture import Mixture
from pcs_dask.steps.features.presets import PRESETS
from pcs_dask.steps.features.vocabulary import SHARDS, fit_mixture

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import vlfeat

GAUSSIANS, MOST_STEPS, STEPS_AT_ONCE = 256, 60, 4


def descriptors() -> np.ndarray:
    paths, rng = sorted(Path(os.environ["PCS_DASK_DATA"], "VOC2007/JPEGImages").iterdir()), np.random.default_rng(0)
    describer, pyramid = PRESETS["sift"].describer, Pyramid.from_layouts([(1, 1)])
    tiles = (tile for path in paths[-300:] for tile in describer.generate_tiles(Image.open(path), pyramid, 0.1))
    points = np.vstack([tile.descriptors.copy() for tile in tiles])
    return np.ascontiguousarray(PCA(80).fit_transform(rng.permutation(points)[:256_000]), np.float32)


def likelihood(points: np.ndarray, mixture: Mixture) -> float:
    validator = GaussianMixture(GAUSSIANS, covariance_type="diag")
    validator.weights_, validator.means_, validator.precisions_cholesky_ = (
        mixture.weights,
        mixture.means,
        mixture.variances**-0.5,
    )
    return float(validator.score(points))


def ours(points: np.ndarray) -> tuple[float, Mixture]:
    start = time.perf_counter()
    with start_local_threads(None) as executor:
        shards = np.array_split(points, SHARDS)
        mixture = fit_mixture(shards, GAUSSIANS, points.var(axis=0), np.random.default_rng(0), executor)
    return time.perf_counter() - start, mixture


def scikit_learn(points: np.ndarray) -> Iterator[tuple[float, float]]:
    """Yield the seconds so far and the likelihood. Each call of `fit` ends in a spare E step, which is not counted."""
    model = GaussianMixture(GAUSSIANS, covariance_type="diag", max_iter=STEPS_AT_ONCE, warm_start=True, random_state=0)
    seconds = 0.0
    while True:
        start = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            model.fit(points)
        middle, score = time.perf_counter(), model.score(points)
        yield (seconds := seconds + (middle - start) - (time.perf_counter() - middle)), score


def vl_gmm(points: np.ndarray) -> Iterator[tuple[float, float]]:
    library, size = vlfeat.lib, ctypes.c_size_t
    library.vl_set_num_threads(size(os.cpu_count()))
    library.vl_gmm_new.restype, library.vl_gmm_em.restype = ctypes.c_void_p, ctypes.c_double
    gmm = ctypes.c_void_p(library.vl_gmm_new(1, size(points.shape[1]), size(GAUSSIANS)))
    data, start = (ctypes.c_void_p(points.ctypes.data), size(len(points))), time.perf_counter()

    def em(steps: int) -> tuple[float, float]:
        library.vl_gmm_set_max_num_iterations(gmm, size(steps))
        before, total = time.perf_counter(), library.vl_gmm_em(gmm, *data)
        return time.perf_counter() - before, total / len(points)

    library.vl_gmm_init_with_rand_data(gmm, *data)
    seconds, (spare, _) = time.perf_counter() - start, em(0)
    while True:
        taken, score = em(STEPS_AT_ONCE)
        yield (seconds := seconds + taken - spare), score


def main() -> None:
    points = descriptors()
    runs = [ours(points) for _ in range(4)][1:]
    mine, goal = median(seconds for seconds, _ in runs), likelihood(points, runs[0][1])
    for name, peer in (("scikit-learn", scikit_learn), ("VLFeat", vl_gmm)):
        for steps, (seconds, score) in enumerate(peer(points), 1):  # noqa: B007
            if score >= goal or steps * STEPS_AT_ONCE >= MOST_STEPS:
                break
        print(f"mixture, against {name}: ours {mine:.3g} s, peer {seconds:.3g} s, {seconds / mine:.1f}x")
        print(f"  log-likelihood {goal:.2f}; the peer's {score:.2f} after {steps * STEPS_AT_ONCE} steps", flush=True)


if __name__ == "__main__":
    main()
