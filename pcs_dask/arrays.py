"""Names for the array types that every layer passes around."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Digests = NDArray[np.uint64]


def align_array(array: Array) -> Array:
    """An array that came over the network may start at any byte. NumPy then leaves BLAS, and rounds otherwise."""
    return np.require(array, requirements="A")
