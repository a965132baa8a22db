"""Fitted steps as plain data: what stores and models hold, and what their lineage is a hash of."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pcs_dask.arrays import Array, Digests
from pcs_dask.digests import digest
from pcs_dask.errors import InputError

IMAGES = 0
"""The input width of a pipeline that starts from images."""


@dataclass(frozen=True)
class FittedStep:
    kind: str
    width: int
    """Values in an output row."""
    parameters: dict[str, Any]
    """Every parameter, never a preset's name."""
    arrays: dict[str, Array]
    fitted_on: Digests = field(default_factory=lambda: np.empty(0, np.uint64))
    """The content hash of each row that the fit saw. Format version 1 mixed a hash of the id into it."""
    decoding: int = 1
    """For a step that takes images, the version of the rules by which they are decoded."""

    @property
    def packed_bytes(self) -> int:
        """The size of an output row, if the step packs it; otherwise 0."""
        return int(self.parameters.get("row_bytes", 0))

    def without_fitted_on(self) -> FittedStep:
        """Return what a worker needs to apply the step."""
        return replace(self, fitted_on=self.fitted_on[:0])

    @cached_property
    def digest(self) -> str:
        names = sorted(self.arrays)
        parameters = self.parameters if self.decoding == 1 else self.parameters | {"decoding": self.decoding}
        return digest(self.kind, self.width, parameters, names, *(self.arrays[name] for name in names))


@dataclass(frozen=True)
class FittedPipeline:
    """The steps that lead from images or raw vectors to some rows."""

    input_width: int
    steps: tuple[FittedStep, ...] = ()

    @property
    def width(self) -> int:
        return self.steps[-1].width if self.steps else self.input_width

    @property
    def is_packed(self) -> bool:
        return bool(self.steps and self.steps[-1].packed_bytes)

    @property
    def row_bytes(self) -> int:
        """The size of an output row without its embeddings; 0 for images."""
        return self.steps[-1].packed_bytes if self.is_packed else 4 * self.width

    @property
    def embedding_bytes(self) -> int:
        return sum(step.parameters.get("embedding_bytes", 0) for step in self.steps)

    @property
    def lineage(self) -> str:
        return digest(self.input_width, [step.digest for step in self.steps])

    def then(self, *steps: FittedStep) -> FittedPipeline:
        return FittedPipeline(self.input_width, self.steps + steps)

    def head(self, count: int) -> FittedPipeline:
        return FittedPipeline(self.input_width, self.steps[:count])

    def get_steps_after(self, start: FittedPipeline, name: str, start_name: str) -> tuple[FittedStep, ...]:
        """Return the steps still to apply to rows that came out of `start`; refuse rows of another lineage."""
        if self.head(len(start.steps)).lineage == start.lineage:
            return self.steps[len(start.steps) :]
        if start.steps:
            raise InputError(
                f"{start_name} has lineage {start.lineage}, which is not part of {name}: another encoder or "
                "projection made it. Pass the images or raw vectors, or make it again with --like."
            )
        if start.width == IMAGES:
            raise InputError(f"{name} was made from vectors of {self.input_width:,} values, and cannot take images.")
        encoders = int(self.input_width == IMAGES)
        if start.width != self.head(encoders).width:
            raise InputError(
                f"{start_name} has {start.width:,} values a row, but {name} takes raw vectors of "
                f"{self.head(encoders).width:,}."
            )
        return self.steps[encoders:]


class NormScaling(NamedTuple):
    """A row of norm r is divided by r^exponent reference^(1 - exponent). The default gives unit length."""

    exponent: float = 1.0
    reference: float = 1.0


UNIT_LENGTH = NormScaling()
