"""Descriptors and Fisher vectors against VLFeat's C library, on real photos."""

import numpy as np
import pytest
from PIL import Image

import vlfeat
from pcs_dask import FisherEncoder
from pcs_dask.kernels.features import sift

pytestmark = [pytest.mark.real, pytest.mark.skipif(not vlfeat.PATH, reason="needs libvlfeat1")]


@pytest.fixture(scope="module")
def images(real_data):
    opened = map(Image.open, sorted((real_data / "VOC2007/JPEGImages").iterdir())[:40])
    return [image for image in opened if image.height <= 480]


def grey(image):
    return np.asarray(image.convert("L"), np.float32) / 255


def cosine(a, b):
    a, b = a.astype(float), b.astype(float)
    return np.vecdot(a, b) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


@pytest.mark.parametrize("size", [4, 6, 8, 10])
def test_descriptors(images, size):
    for image in map(grey, images[:4]):
        start = int(1.5 * (10 - size))
        expected, keypoints = vlfeat.dense_sift(image, size, 3, start)
        grid, result = sift.pool_gradients(sift.smooth(image, size / 6), size, 3, start), np.empty_like(expected)
        sift.describe(grid, np.arange(grid.frames), 1.5, 0.005, False, True, result)
        assert np.array_equal(np.unique(keypoints[:, 0]), grid.lefts + 1.5 * size)
        assert np.mean(result.any(axis=1) != expected.any(axis=1)) < 1e-3
        both = result.any(axis=1) & expected.any(axis=1)
        assert cosine(result[both], expected[both]).min() > 0.999


def test_fisher_vectors_over_the_pyramid(images):
    encoder = FisherEncoder("sift-paper", random_state=0).fit(images[3:])
    assert encoder.weights_.max() > 3 * encoder.weights_.min()
    for image, result in zip(images[:3], encoder.transform(images[:3]), strict=True):
        descriptors, keypoints = vlfeat.phow(grey(image), 3)
        projected = (descriptors - encoder.pca_mean_) @ encoder.pca_components_.T
        x, y = keypoints[:, 0] / image.width, keypoints[:, 1] / image.height
        masks = [y >= 0, *(np.floor(3 * y) == i for i in range(3))]
        masks += [(np.floor(2 * y) == i) & (np.floor(2 * x) == j) for i in range(2) for j in range(2)]
        regions = [vlfeat.fisher(projected[m], encoder.weights_, encoder.means_, encoder.variances_) for m in masks]
        plain = np.concatenate([region / np.linalg.norm(region) for region in regions])
        assert result.shape == (327_680,)
        assert cosine(result, np.sign(plain) * np.sqrt(np.abs(plain))) > 0.999
