"""SRC as the last step of a model."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from pcs_dask.arrays import Floats, Ints
from pcs_dask.options.base import Settings
from pcs_dask.steps.classifiers.exemplars import ExemplarStep, compute_margins
from pcs_dask.steps.classifiers.sparse.l1 import PATH_ATOMS
from pcs_dask.steps.classifiers.sparse.src_solver import EPSILON, Src

OUTSIDER_SCORE = -100.0
"""Every class's score for a rejected row. No other score is this low."""


class SrcStep(ExemplarStep):
    kind = "src"
    default_settings: ClassVar[Settings] = {"centre": False, "occlusion": False, "epsilon": EPSILON, "reject": 0.0}

    @classmethod
    def count_gram_copies(cls, atom_count: int) -> int:
        return 3 * (atom_count <= PATH_ATOMS)

    @classmethod
    def get_own_parameters(cls, settings: Settings) -> dict[str, Any]:
        return {"epsilon": settings["epsilon"], "min_concentration": settings["reject"]}

    @cached_property
    def solver(self) -> Src:
        parameters = self.fitted.parameters
        return Src(self.dictionary, self.fitted.arrays["classes"], parameters["epsilon"], parameters["occlusion"])

    def compute_codes(self, rows: Floats) -> Floats:
        """Return the coefficients, in the order of the training rows."""
        return np.vstack([self.solver.compute_codes(signals)[0] for signals in self.split_signals(rows)])[
            :, self._atom_indices
        ]

    def compute_concentration(self, rows: Floats) -> Floats:
        return self.solver.compute_concentration(self.compute_codes(rows)[:, self.fitted.arrays["order"]])[:, None]

    def score_signals(self, signals: Floats) -> Floats:
        if not (min_concentration := self.fitted.parameters.get("min_concentration")):
            return super().score_signals(signals)
        codes, coordinates = self.solver.compute_codes(signals)
        accepted = self.solver.compute_concentration(codes) >= min_concentration
        return np.where(
            accepted[:, None], compute_margins(self.solver.compute_residuals(codes, coordinates)), OUTSIDER_SCORE
        )

    @cached_property
    def _atom_indices(self) -> Ints:
        return np.argsort(self.fitted.arrays["order"])
