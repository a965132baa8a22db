"""64-bit XXH3 digests: the checksums, stamps and lineages of everything that is stored."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from pcs_dask.arrays import Array, Digests


def digest(*parts: Any) -> str:
    """Return one hexadecimal digest of arrays, bytes and JSON values."""
    state = xxh3_64()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype.str}{part.shape}".encode())
            state.update(np.ascontiguousarray(part).data)
        else:
            state.update(part if isinstance(part, bytes) else json.dumps(part, sort_keys=True).encode())
    return state.hexdigest()


def digest_each(items: Iterable[bytes] | Array) -> Digests:
    """Return a digest for each byte string, or for each row of a C-ordered array."""
    return np.fromiter(map(xxh3_64_intdigest, items), np.uint64)


def mix(first: Array, second: Array | int) -> Digests:
    """Combine two columns of 64-bit values, with SplitMix64's finaliser."""
    value = first.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(second).astype(np.uint64)
    value = (value ^ (value >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> 27)) * np.uint64(0x94D049BB133111EB)
    mixed: Digests = value ^ (value >> 31)
    return mixed
