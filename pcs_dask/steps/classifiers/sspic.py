"""SSPIC as the last step of a model."""

from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, ClassVar

from pcs_dask.arrays import Ints
from pcs_dask.engine.executor import Executor
from pcs_dask.options.base import Settings
from pcs_dask.steps.base import Cost
from pcs_dask.steps.classifiers.exemplars import ExemplarStep
from pcs_dask.steps.classifiers.sparse.l1 import Dictionary
from pcs_dask.steps.classifiers.sparse.sspic_learning import learn_prior
from pcs_dask.steps.classifiers.sparse.sspic_solver import Prior, Sspic


class SspicStep(ExemplarStep):
    kind = "sspic"
    default_settings: ClassVar[Settings] = {"centre": False, "occlusion": False}

    @classmethod
    def count_gram_copies(cls, atom_count: int) -> int:  # noqa: ARG003
        return 4

    @classmethod
    def learn_parameters(
        cls, parameters: dict[str, Any], dictionary: Dictionary, classes: Ints, executor: Executor
    ) -> dict[str, Any]:
        if "prior" in parameters:
            return parameters
        return parameters | {"prior": asdict(learn_prior(dictionary.gram, classes, dictionary.axes.shape[1], executor))}

    @cached_property
    def solver(self) -> Sspic:
        prior, occlusion = Prior(**self.fitted.parameters["prior"]), self.fitted.parameters["occlusion"]
        return Sspic(self.dictionary, self.fitted.arrays["classes"], prior, occlusion)

    def estimate_cost(self) -> Cost:
        cost = super().estimate_cost()
        return replace(cost, memory_bytes=cost.memory_bytes + 12 * len(self.fitted.arrays["classes"]) ** 2)
