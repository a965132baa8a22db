"""The sparsest combinations of some atoms that come within epsilon of each signal. SRC and recovery both use it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.kernels.solvers.l1_path import follow_paths
from pcs_dask.kernels.solvers.l1_splitting import Frame, solve_by_splitting

MIN_EIGENVALUE = 1e-11
"""Relative to the largest. Below it lies the rounding of float32 atoms."""
MIN_EPSILON = 1e-6
PATH_STEPS = 176
"""A path's time grows with the square of its steps, and solutions that need more are quicker by splitting."""
PATH_ATOMS = 8192
SPLITTING_STEPS = 2000
SPLITTING_VALUES = 2**18
PANEL_VALUES = 2**22


@dataclass(frozen=True)
class Dictionary:
    """Atoms in the coordinates of their own principal axes: the atoms as given are `atoms @ axes`."""

    atoms: Floats
    axes: Floats
    shrinkage = 0.8

    @classmethod
    def from_rows(cls, rows: Floats) -> Dictionary:
        if len(rows) > rows.shape[1]:
            values, vectors = _compute_spectrum(rows.T)
            return cls(_multiply_in_float64(vectors.T, rows.T).T.copy(), vectors.T.astype(np.float32, order="C"))
        values, vectors = _compute_spectrum(rows)
        lengths = np.sqrt(values)
        return cls((vectors * lengths).astype(np.float32, order="C"), _multiply_in_float64((vectors / lengths).T, rows))

    @cached_property
    def eigenvalues(self) -> Floats:
        return np.einsum("ij,ij->j", self.atoms, self.atoms)

    @cached_property
    def gram(self) -> Floats:
        return _compute_gram(self.atoms).astype(np.float32)

    def compute_coordinates(self, signals: Floats) -> Floats:
        """Return the part of each signal that lies in the atoms' span."""
        return signals @ self.axes.T

    def compute_correlations(self, signals: Floats) -> Floats:
        """Summed in float64, so that a signal's do not depend on its batch. A search would magnify the difference."""
        return _multiply_in_float64(_multiply_in_float64(signals, self.axes.T), self.atoms.T)

    def synthesise(self, codes: Floats) -> Floats:
        return codes @ self.atoms

    def analyse(self, signals: Floats) -> Floats:
        return signals @ self.atoms.T

    def compute_sparse_codes(
        self, coordinates: Floats, epsilon: float, tolerance: float, path_steps: int = PATH_STEPS
    ) -> Floats:
        """Minimise |x|_1 subject to |coordinates - x atoms| <= epsilon, for signals of about unit length."""
        codes = np.zeros((len(coordinates), len(self.atoms)), np.float32)
        if len(self.atoms) <= PATH_ATOMS:
            energies = np.vecdot(coordinates, coordinates).astype(float)
            codes = follow_paths(self.gram, self.analyse(coordinates), energies, float(epsilon), path_steps)
        is_unfinished = np.linalg.norm(coordinates - self.synthesise(codes), axis=1) > 1.001 * epsilon + 1e-4
        codes[is_unfinished] = _solve_in_batches(
            self, coordinates[is_unfinished], epsilon, codes[is_unfinished], tolerance
        )
        return codes

    def compute_occluded_codes(self, signals: Floats, epsilon: float, tolerance: float) -> tuple[Floats, Floats]:
        """Minimise |x|_1 + |e|_1 subject to |signal - x A - e| <= epsilon, and return x and e."""
        frame, count = _WithIdentity(self), len(self.atoms)
        start = np.zeros((len(signals), count + signals.shape[1]), np.float32)
        codes = _solve_in_batches(frame, frame.compute_coordinates(signals), epsilon, start, tolerance)
        return codes[:, :count], codes[:, count:]


@dataclass(frozen=True)
class _WithIdentity:
    """The atoms, then one for each value of a signal. Its coordinates: the atoms' own, then what those leave over."""

    dictionary: Dictionary
    shrinkage = 2.5

    @cached_property
    def eigenvalues(self) -> Floats:
        return np.pad(self.dictionary.eigenvalues, (0, self.dictionary.axes.shape[1])) + np.float32(1)

    def compute_coordinates(self, signals: Floats) -> Floats:
        inside = self.dictionary.compute_coordinates(signals)
        return np.hstack([inside, signals - inside @ self.dictionary.axes])

    def synthesise(self, codes: Floats) -> Floats:
        count, rank = self.dictionary.atoms.shape
        signals = self.compute_coordinates(codes[:, count:])
        signals[:, :rank] += self.dictionary.synthesise(codes[:, :count])
        return signals

    def analyse(self, signals: Floats) -> Floats:
        inside, outside = np.hsplit(signals, [len(self.dictionary.axes)])
        return np.hstack([self.dictionary.analyse(inside), inside @ self.dictionary.axes + outside])


def _solve_in_batches(frame: Frame, signals: Floats, epsilon: float, start: Floats, tolerance: float) -> Floats:
    step, epsilon = max(SPLITTING_VALUES // start.shape[1], 32), max(epsilon, MIN_EPSILON)
    for first in range(0, len(start), step):
        part = slice(first, first + step)
        start[part] = solve_by_splitting(frame, signals[part], epsilon, start[part], tolerance, SPLITTING_STEPS)
    return start


def _list_panels(rows: Floats) -> list[slice]:
    step = max(PANEL_VALUES // len(rows), 1)
    return [slice(first, first + step) for first in range(0, rows.shape[1], step)]


def _compute_gram(rows: Floats) -> Floats:
    """In float64, a panel at a time: the small eigenvalues are lost in float32."""
    gram = np.zeros((len(rows), len(rows)))
    for columns in _list_panels(rows):
        panel = rows[:, columns].astype(float)
        gram += panel @ panel.T
    return gram


def _compute_spectrum(rows: Floats) -> tuple[Floats, Floats]:
    values, vectors = np.linalg.eigh(_compute_gram(rows))
    kept = values > MIN_EIGENVALUE * values[-1]
    return values[kept], vectors[:, kept]


def _multiply_in_float64(matrix: Floats, rows: Floats) -> Floats:
    out, matrix = np.empty((len(matrix), rows.shape[1]), np.float32), matrix.astype(float, copy=False)
    for columns in _list_panels(rows):
        out[:, columns] = matrix @ rows[:, columns].astype(float)
    return out
