"""512-bit fingerprints whose Hamming distance estimates an angle, and the search for close pairs (Charikar 2002).

A bit is the sign of a random projection, so two vectors at an angle t differ in a fraction t / pi of their bits.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from numba import types

from pcs_dask.arrays import Digests, Floats, Ints
from pcs_dask.digests import mix
from pcs_dask.kernels.jit import define_intrinsic, kernel

WORD_COUNT = 8
BIT_COUNT = 64 * WORD_COUNT
ORDERING_COUNT = 32
"""Ordering i sorts the fingerprints by the 64 bits that start at bit 16 i."""
WINDOW_ROWS = 16
"""A row is compared with this many successors in each ordering."""

THUMBNAIL_SIDE, FREQUENCY_COUNT = 64, 24
MIN_CONTRAST = 0.25
"""A thumbnail whose standard deviation is below this, in grey levels, is blank."""


def describe_thumbnails(thumbnails: Floats) -> Floats:
    """Return sqrt(|f| c_f), with its sign, for the low frequencies f of each windowed thumbnail; zeros if it is blank.

    The factor |f| flattens a photo's spectrum. The root and the window keep a frame or one edge from dominating.
    """
    angles = np.pi * (np.arange(THUMBNAIL_SIDE) + 0.5) / THUMBNAIL_SIDE
    basis = np.cos(np.outer(np.arange(FREQUENCY_COUNT), angles)) * np.sin(angles)
    basis[0] /= np.sqrt(2)
    centred = thumbnails - thumbnails.mean(axis=(1, 2), keepdims=True)
    spectra = basis @ centred @ basis.T * np.hypot(*np.indices((FREQUENCY_COUNT, FREQUENCY_COUNT)))
    spectra[centred.std(axis=(1, 2)) < MIN_CONTRAST] = 0
    return np.asarray(np.sign(spectra) * np.sqrt(np.abs(spectra)), np.float32).reshape(len(thumbnails), -1)


@lru_cache(maxsize=2)
def draw_hyperplanes(width: int) -> Floats:
    """Return shape (width, BIT_COUNT). The seed is fixed, so that fingerprints are comparable between processes."""
    return np.random.default_rng(0).standard_normal((width, BIT_COUNT), np.float32)


def compute_fingerprints(vectors: Floats, hyperplanes: Floats, content_hashes: Digests) -> Digests:
    """Return shape (rows, WORD_COUNT). A zero vector has no direction, so its bits come from its content hash."""
    fingerprints = np.packbits(vectors @ hyperplanes > 0, axis=1).view(np.uint64)
    is_zero = ~vectors.any(axis=1)
    fingerprints[is_zero] = mix(content_hashes[is_zero, None], np.arange(WORD_COUNT))
    return fingerprints


def get_max_distance(min_cosine: float) -> int:
    return round(BIT_COUNT * np.arccos(min_cosine) / np.pi)


def get_sort_keys(fingerprints: Digests, ordering: int) -> Digests:
    word, shift = divmod(ordering * BIT_COUNT // ORDERING_COUNT, 64)
    high, low = fingerprints[:, word], fingerprints[:, (word + 1) % WORD_COUNT]
    return high << np.uint64(shift) | low >> np.uint64(64 - shift) if shift else high.copy()


def find_components(fingerprints: Digests, orderings: Iterable[int], max_distance: int) -> Ints:
    """Return, for each row, the first row that a chain of close pairs links it to."""
    parents = np.arange(len(fingerprints))
    for ordering in orderings:
        keys = get_sort_keys(fingerprints, ordering)
        # The row index replaces the key's low bits: sorting values is several times faster than argsort.
        index_mask = np.uint64(2 ** len(keys).bit_length() - 1)
        order = (np.sort(keys & ~index_mask | np.arange(len(keys), dtype=np.uint64)) & index_mask).view(np.int64)
        _link_neighbours(fingerprints.take(order, axis=0), order, max_distance, parents)
    _flatten(parents)
    return parents


def connect_pairs(first: Ints, second: Ints, count: int) -> Ints:
    """Return, for each of `count` nodes, the first node of its connected component."""
    parents = np.arange(count)
    _link_pairs(first, second, parents)
    _flatten(parents)
    return parents


@kernel
def _link_neighbours(sorted_fingerprints: Digests, order: Ints, max_distance: int, parents: Ints) -> None:
    for i in range(len(order)):
        for j in range(i + 1, min(i + 1 + WINDOW_ROWS, len(order))):
            distance = 0
            for word in range(WORD_COUNT):
                distance += _count_bits(sorted_fingerprints[i, word] ^ sorted_fingerprints[j, word])
            if distance <= max_distance:
                _link(parents, order[i], order[j])


@kernel
def _link_pairs(first: Ints, second: Ints, parents: Ints) -> None:
    for i in range(len(first)):
        _link(parents, first[i], second[i])


@kernel
def _link(parents: Ints, first: int, second: int) -> None:
    first, second = _find_root(parents, first), _find_root(parents, second)
    parents[max(first, second)] = min(first, second)


@kernel
def _find_root(parents: Ints, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def _flatten(parents: Ints) -> None:
    for node in range(len(parents)):  # A parent precedes its children, so it already names its root.
        parents[node] = parents[parents[node]]


@define_intrinsic
def _count_bits(_typing: Any, _word: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.intp(types.uint64), generate
