"""Applying fitted steps to rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from pcs_dask.arrays import align_array
from pcs_dask.fitted import FittedPipeline, FittedStep
from pcs_dask.rows import EmbeddedRows, Rows, Transform
from pcs_dask.sources.images.decoding import restore_version_1
from pcs_dask.steps.base import Cost, FeatureStep, Step
from pcs_dask.steps.registry import get_stored_step_class


@dataclass(frozen=True)
class Pipeline:
    """Consecutive steps as one function. Codes are decoded on their way into a step, and at the end on request."""

    steps: tuple[FittedStep, ...]
    packed_by: FittedStep | None
    """The step that made the input, if that is codes."""
    device: str = "auto"
    decodes_output: bool = False

    @classmethod
    def after(cls, inputs: FittedPipeline, steps: Sequence[FittedStep], device: str = "auto") -> Pipeline:
        packed_by = inputs.steps[-1].without_fitted_on() if inputs.is_packed else None
        return cls(tuple(step.without_fitted_on() for step in steps), packed_by, device)

    @classmethod
    def between(
        cls, start: FittedPipeline, end: FittedPipeline, start_name: object, end_name: object, device: str = "auto"
    ) -> Pipeline:
        """Return what takes rows that `start` made to the end of `end`; refuse rows of another lineage."""
        return cls.after(start, end.get_steps_after(start, str(end_name), str(start_name)), device)

    def __call__(self, values: Any) -> Any:
        for transform in self._transforms:
            values = transform(values)
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self.steps, self.packed_by, self.device, self.decodes_output)

    @property
    def uses_embeddings(self) -> bool:
        return any(get_stored_step_class(step.kind).uses_embeddings for step in self.steps)

    def estimate_cost(self) -> Cost:
        costs = [load_step(step, self.device).estimate_cost() for step in self.steps]
        return Cost(
            sum(cost.memory_bytes for cost in costs),
            sum(cost.row_work_bytes for cost in costs),
            any(cost.uses_gpu for cost in costs),
        )

    def add_work_to(self, rows: Rows) -> Rows:
        """Return `rows` with the work that these steps add, by which they are split into tasks."""
        return replace(rows, work_bytes=rows.row_work + self.estimate_cost().row_work_bytes)

    @cached_property
    def _transforms(self) -> list[Transform]:
        steps = [load_step(step, self.device) for step in self.steps]
        previous = self.packed_by and load_step(self.packed_by)
        transforms: list[Transform] = []
        while steps:
            step, *steps = steps
            if previous and previous.fitted.packed_bytes:
                transforms.append(partial(_bypass_embeddings, previous.decode))
            if isinstance(step, FeatureStep) and step.fitted.decoding == 1:
                transforms.append(restore_version_1)
            transforms.append(step.transform if step.uses_embeddings else partial(_bypass_embeddings, step.transform))
            absorbed = step.absorb(steps)
            previous, steps = [step, *steps][absorbed], steps[absorbed:]
        if self.decodes_output and previous and previous.fitted.packed_bytes:
            transforms.append(partial(_bypass_embeddings, previous.decode))
        return transforms


def load_step(fitted: FittedStep, device: str = "auto") -> Step:
    arrays = {name: align_array(array) for name, array in fitted.arrays.items()}
    return get_stored_step_class(fitted.kind)(replace(fitted, arrays=arrays), device)


def decode_rows(rows: Rows, made_by: FittedPipeline) -> Rows:
    """Return stored rows as float32, decoding them if they are codes."""
    if not made_by.is_packed:
        return rows
    return rows.then(partial(_bypass_embeddings, load_step(made_by.steps[-1].without_fitted_on()).decode), rows.width)


def _bypass_embeddings(transform: Transform, values: Any) -> Any:
    if isinstance(values, EmbeddedRows):
        return EmbeddedRows(transform(values.values), values.embeddings)
    return transform(values)
