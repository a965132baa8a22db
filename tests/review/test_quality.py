import numpy as np

from pcs_dask.review.quality import Sample, pool_samples


def draw_sample(rng, counts, shares, sizes):
    strata = np.repeat(np.arange(3), counts)
    return Sample(strata, rng.random(len(strata)) < shares[strata], sizes)


def test_intervals_cover_the_true_precision_and_recall():
    """The large concept has few answers, so an unweighted mean would be far off."""
    rng, counts = np.random.default_rng(0), [(12, 6, 6), (40, 20, 20)]
    shares, sizes = np.array([[0.9, 0.3, 0.02], [0.4, 0.1, 0.01]]), np.array([[900, 300, 2000], [100, 200, 2900]])
    positives = (shares * sizes).sum(axis=0)
    qualities = [
        pool_samples([draw_sample(rng, *row) for row in zip(counts, shares, sizes, strict=True)]) for _ in range(200)
    ]
    for name, expected in {"precision": positives[0] / 1000, "recall": positives[0] / positives.sum()}.items():
        estimates = [getattr(quality, name) for quality in qualities]
        assert np.mean([estimate.low <= expected <= estimate.high for estimate in estimates]) >= 0.92
        assert abs(np.mean([estimate.value for estimate in estimates]) - expected) < 0.03
        assert np.mean([estimate.high - estimate.low for estimate in estimates]) < 0.55


def test_recall_is_unknown_until_every_stratum_has_an_answer():
    quality = pool_samples([Sample(np.array([0, 0, 1]), np.array([1, 0, 1]), np.array([10, 10, 100]))])
    assert (quality.precision.value, quality.recall) == (0.5, None)
