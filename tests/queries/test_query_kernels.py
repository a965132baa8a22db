import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse.csgraph import connected_components

from pcs_dask.kernels import codes, fingerprints, search


@pytest.mark.parametrize(("bits", "dims", "offset"), [(4, 248, 0), (4, 251, 30), (2, 113, 1), (8, 30_000, 1)])
def test_bounds_are_tight_and_never_below_the_decoded_cosine(bits, dims, offset):
    rng = np.random.default_rng(dims)
    centre = (offset * rng.standard_normal(dims)).astype(np.float32)
    rows = (centre + rng.uniform(0.01, 5, (40, 1)) * rng.standard_normal((40, dims))).astype(np.float32)
    packed = codes.encode(rows, centre, bits, codes.STEP_IN_DEVIATIONS[bits])
    decoded = codes.decode(packed, centre, bits).astype(float)
    for query in (decoded[0], -decoded[1], np.ones(dims)):
        query = query / np.linalg.norm(query)
        expected = decoded @ query / np.linalg.norm(decoded, axis=1)
        slack = search.bound_cosines(packed, search.pack_query(query, centre, bits)) - expected
        assert 0 <= slack.min() <= slack.max() < 5e-3


def test_components_match_a_comparison_of_all_pairs():
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((600, 64))[rng.integers(0, 600, 900)] + 0.08 * rng.standard_normal((900, 64))
    words = fingerprints.compute_fingerprints(vectors, fingerprints.draw_hyperplanes(64), np.zeros(900, np.uint64))
    max_distance = fingerprints.get_max_distance(0.96)
    count, labels = connected_components(np.bitwise_count(words[:, None] ^ words).sum(axis=2) <= max_distance)
    assert 400 < count < 600
    roots = fingerprints.find_components(words, range(fingerprints.ORDERING_COUNT), max_distance)
    assert_array_equal(roots, np.unique(labels, return_index=True)[1][labels])
