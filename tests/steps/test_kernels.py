import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.ndimage import gaussian_filter

import naive
import samples
from pcs_dask import PCS, average_precision, estimate_sparsity
from pcs_dask.kernels import calibration, codes
from pcs_dask.kernels.features import colour, fisher, sift
from pcs_dask.kernels.features.mixture import Mixture, Moments


@pytest.mark.parametrize(("size", "step"), [(4, 3), (6, 4), (10, 3)])
def test_sift_matches_its_definition(size, step):
    image = np.random.default_rng(0).random((70, 81)).astype(np.float32)
    smooth = sift.smooth(image, size / 6)
    assert_allclose(smooth, gaussian_filter(image, size / 6, mode="nearest", radius=int(np.ceil(size / 2))), atol=1e-6)
    grid, out = sift.pool_gradients(smooth, size, step, start=size), np.empty((1, 128), np.float32)
    sift.describe(grid, np.array([2 * len(grid.lefts) + 3]), 1.5, 0.0, False, False, out)
    assert_allclose(
        out[0], naive.sift(smooth, size + 2 * step, size + 3 * step, size), atol=2e-3
    )  # The angle is a cubic fit.


def test_colour_is_each_quadrants_mean():
    rgb = np.random.default_rng(0).random((30, 40, 3)).astype(np.float32)
    grid, weights = sift.pool_gradients(rgb[..., 0].copy(), 4, 5, 2), np.float32([0.5, 1, 2])
    result = colour.compute_quadrant_colours(colour.compute_integral_image(rgb), grid, weights)[len(grid.lefts) + 2]
    red, green, blue = rgb[7:13, 18:24].mean(axis=(0, 1))
    assert_allclose(result[3:6], [(red + green + blue) / 6, red - green, red + green - 2 * blue], atol=1e-5)


@pytest.mark.parametrize("gaussians", [5, 70])
@pytest.mark.parametrize("tile", [1, 7, 200])
def test_fisher_vector_matches_its_definition(gaussians, tile):
    rng = np.random.default_rng(1)
    arrays = rng.dirichlet(np.ones(gaussians)), rng.normal(size=(gaussians, 6)), rng.uniform(0.3, 2, (gaussians, 6))
    mixture, descriptors = Mixture(*(a.astype(np.float32) for a in arrays)), samples.vectors(200, 6)
    moments = Moments(mixture, 1, 1e-9)
    for first in range(0, 200, tile):
        moments.add(descriptors[first : first + tile], np.zeros(tile, int))
    expected = naive.fisher(descriptors, *arrays)
    assert np.abs(expected).max() > 0.1
    assert_allclose(fisher.compute_gradients(moments.mass, moments.sums, mixture).ravel(), expected, atol=1e-4)


def test_pyramid_puts_a_point_in_one_region_of_each_grid():
    pyramid = fisher.Pyramid.from_layouts([(1, 1), (3, 1), (2, 2)])
    cells = pyramid.cells(np.array([0.1, 0.4, 0.6, 0.9]), np.array([0.2, 0.7]))
    regions = [np.flatnonzero(pyramid.membership[:, cell]).tolist() for cell in cells]
    assert regions == [[0, 1, 4], [0, 1, 5], [0, 2, 4], [0, 2, 5], [0, 2, 6], [0, 2, 7], [0, 3, 6], [0, 3, 7]]


@settings(max_examples=40)
@given(st.lists(st.integers(1, 40), min_size=3, max_size=3).map(sorted))
def test_pcs_matches_the_paper_for_any_sizes(sizes):
    blocks, m, n = sizes
    rows = samples.vectors(5, n)
    pcs = PCS(m, blocks, random_state=0).fit(rows)
    assert pcs.permutation_.tolist() == sorted(range(n), key=lambda j: rows[:, j].astype(float).mean())
    assert_allclose(pcs.components_ @ pcs.components_.T, np.eye(-(-m // blocks)), atol=1e-5)
    expected = [naive.pcs(row, pcs.permutation_, pcs.components_, blocks, m) for row in rows]
    assert_allclose(pcs.transform(rows), expected, atol=1e-5)


def test_plain_cs_with_a_large_matrix():
    rows = samples.vectors(9, 900)
    pcs = PCS(200, 1, random_state=0).fit(rows)
    assert_allclose(pcs.transform(rows), rows[:, pcs.permutation_] @ pcs.components_.T, atol=1e-4)


def test_sparsity_curve_matches_the_paper():
    rows = samples.vectors(30, 50)
    result, curve = estimate_sparsity(rows), naive.sparsity_curve(rows)
    assert_allclose(result.curve, curve, rtol=1e-12)
    assert_allclose(result.mean, rows.astype(float).mean(axis=0), rtol=1e-12)
    assert result.k_paper == naive.paper_k(curve)


@pytest.mark.parametrize("k", [10, 300, 1500])
@pytest.mark.parametrize("noise", [0, 1e-3, 0.03])
@pytest.mark.parametrize("largest", [1.5, 20])
def test_planted_sparsity_is_found(k, noise, largest):
    rng = np.random.default_rng(k)
    rows = noise * rng.standard_normal((40, 20_000))
    for row in rows:
        row[rng.choice(20_000, k, replace=False)] = rng.choice([-1, 1], k) * rng.uniform(1, largest, k)
    result = estimate_sparsity(rows)
    assert result.k == k
    assert k * np.log10(20_000 / k) <= result.dims < 20_000 or noise == 0.03


def test_a_smooth_tail_breaks_only_the_papers_estimate():
    result = estimate_sparsity(np.random.default_rng(0).laplace(size=(50, 60_000)) ** 3)
    assert result.k_paper == 1
    assert result.k > 50
    assert result.dims == 8192


@pytest.mark.parametrize(("width", "reason"), [(384, "narrow"), (768, "narrow"), (20_000, "not compressible")])
def test_dense_vectors_are_left_unreduced(width, reason):
    result = estimate_sparsity(np.random.default_rng(0).standard_normal((20, width)))
    assert result.dims == width
    assert reason in result.reason


def test_average_precision_follows_the_devkit():
    scores = [5, 4, 3, 2, 1]
    assert average_precision([1, 0, 0, 1, 1], scores) == pytest.approx(0.7333, abs=1e-4)
    assert average_precision([1, 0, 0, 1, 1], scores, eleven_points=True) == pytest.approx(0.7455, abs=1e-4)
    assert average_precision([0, 1, -1, -1, 1, 1], [9, *scores]) == pytest.approx(0.7333, abs=1e-4)
    assert average_precision([1, 1, 0, 0], [1, 1, 1, 1]) == average_precision([0, 0, 1, 1], [1, 1, 1, 1]) == 0.5
    assert np.isnan(average_precision([0, 0], [1, 2]))


@pytest.mark.parametrize(("bits", "error"), [(1, 0.3634), (2, 0.1188), (4, 0.01154), (8, 9e-5)])
@pytest.mark.parametrize("dims", [4096, 4099])
def test_codes_reach_the_best_uniform_quantisers_error(bits, error, dims):
    rng = np.random.default_rng(0)
    centre, scales = rng.normal(size=dims).astype(np.float32), rng.uniform(0.1, 9, (50, 1))
    rows = (centre + scales * rng.standard_normal((50, dims))).astype(np.float32)
    packed = codes.encode(rows, centre, bits, codes.STEP_IN_DEVIATIONS[bits])
    assert packed.shape == (50, 4 + -(-dims * bits // 8))
    assert np.mean(((codes.decode(packed, centre, bits) - rows) / scales) ** 2) == pytest.approx(error, rel=0.1)
    assert_allclose(codes.decode(codes.encode(centre[None], centre, bits, 1.0), centre, bits)[0], centre)


def test_calibration_recovers_a_known_sigmoid_and_the_best_cut():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=20_000)
    positive = rng.random(20_000) < 1 / (1 + np.exp(2 - 3 * scores))
    assert_allclose(calibration.fit_sigmoid(positive, scores), [3, -2], atol=0.15)
    assert calibration.find_best_f1_threshold(np.array([1, 0, 1, 1, 0, 0], bool), np.arange(6.0)[::-1]) == 1.5


@pytest.mark.servers
def test_a_freshly_compiled_kernel_rounds_as_a_cached_one(tmp_path):
    script = (
        "import numpy as np; from pcs_dask.kernels.features import sift; out = np.empty((99, 128), 'f4');"
        "grid = sift.pool_gradients(np.random.default_rng(0).random((60, 60), 'f4'), 4, 4, 0);"
        "sift.describe(grid, np.arange(99), 1.5, 0.0, True, True, out); print(out.tobytes().hex())"
    )
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    fresh, cached = (subprocess.check_output([sys.executable, "-c", script], env=env) for _ in range(2))
    assert fresh == cached
