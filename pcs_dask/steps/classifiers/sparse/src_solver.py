"""Sparse representation-based classification (Wright et al. 2009)."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pcs_dask.arrays import Floats, Ints
from pcs_dask.steps.classifiers.sparse.l1 import Dictionary

EPSILON = 0.05
TOLERANCE = 0.005
"""How far above the least l1 norm a code may be."""


@dataclass(frozen=True)
class Src:
    """Its methods take signals of unit length."""

    dictionary: Dictionary
    classes: Ints
    """Each atom's, in ascending order."""
    epsilon: float = EPSILON
    occlusion: bool = False

    def compute_codes(self, signals: Floats) -> tuple[Floats, Floats]:
        """Return x, and the coordinates of what it explains: the signal's part in the span, without its occlusion."""
        if not self.occlusion:
            coordinates = self.dictionary.compute_coordinates(signals)
            # If that part is shorter than epsilon, the solution x = 0 would not identify a class.
            lengths = np.linalg.norm(coordinates, axis=1, keepdims=True)
            scales = np.where((lengths > 0) & (lengths < 1.01 * self.epsilon), lengths, np.float32(1))
            return scales * self.dictionary.compute_sparse_codes(
                coordinates / scales, self.epsilon, TOLERANCE
            ), coordinates
        codes, errors = self.dictionary.compute_occluded_codes(signals, self.epsilon, TOLERANCE)
        return codes, self.dictionary.compute_coordinates(signals - errors)

    def compute_costs(self, signals: Floats) -> Floats:
        return self.compute_residuals(*self.compute_codes(signals))

    def compute_residuals(self, codes: Floats, coordinates: Floats) -> Floats:
        """Return the squared residual that each class's own atoms leave, shape (signals, classes)."""
        twice = 2 * self.dictionary.analyse(coordinates).astype(float)
        terms = np.hstack([codes[:, own] @ gram for own, gram in self._class_grams]) - twice
        return np.vecdot(coordinates, coordinates)[:, None] + np.add.reduceat(codes * terms, self._starts, axis=1)

    def compute_concentration(self, codes: Floats) -> Floats:
        """Return the sparsity concentration index: 1 if one class has all of |x|_1, and 0 if all have equal shares."""
        norms, count = np.add.reduceat(np.abs(codes), self._starts, axis=1), len(self._starts)
        return np.maximum(count * norms.max(axis=1) / np.maximum(norms.sum(axis=1), 1e-30) - 1, 0) / (count - 1)

    def with_atoms(self, dictionary: Dictionary, classes: Ints) -> Src:
        return replace(self, dictionary=dictionary, classes=classes, occlusion=False)

    @cached_property
    def _starts(self) -> Ints:
        return np.flatnonzero(np.diff(self.classes, prepend=-1))

    @cached_property
    def _class_grams(self) -> list[tuple[slice, Floats]]:
        atoms, owns = self.dictionary.atoms, map(slice, self._starts, [*self._starts[1:], None])
        return [(own, atoms[own].astype(float) @ atoms[own].T) for own in owns]
