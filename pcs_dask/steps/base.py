"""What every step implements. docs/development.md shows how to add one.

A step's class methods plan and fit it, and return its data as a `FittedStep`. An instance applies that data.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pcs_dask.arrays import Array, Floats, Ints
from pcs_dask.engine.executor import Executor
from pcs_dask.fitted import UNIT_LENGTH, FittedPipeline, FittedStep, NormScaling
from pcs_dask.labels.matrix import LabelMatrix
from pcs_dask.options.base import Settings
from pcs_dask.rows import Batch, Rows

MIN_UNLABELLED_ROWS, MAX_UNLABELLED_ROWS = 20, 2000
"""The bounds on `TrainingData.unlabelled`, unless it is empty."""


@dataclass(frozen=True)
class Cost:
    memory_bytes: int = 0
    """What a worker holds."""
    row_work_bytes: int = 0
    """The time that one row takes, as the bytes that could be streamed in that time."""
    uses_gpu: bool = False


class _EmptyReader:
    def read(self, positions: Ints, *details: Array) -> Iterator[Batch]:  # noqa: ARG002
        return iter(())


NO_ROWS = Rows(_EmptyReader(), np.empty(0, np.int64), 0)


@dataclass(frozen=True)
class NamedConcepts:
    """The concepts of `--concepts`, and what embeds their names."""

    descriptions: dict[str, str]
    """By name. A description may be empty."""
    features: FittedStep
    """The step that gives the rows their text-aligned embeddings."""
    previous: FittedStep | None = None
    """An earlier classifier, whose text vectors are reused."""


@dataclass(frozen=True)
class TrainingData:
    rows: Rows
    """The labelled rows. All are valid."""
    labels: LabelMatrix
    concepts: list[str]
    mean: Floats
    """The mean of `rows`."""
    single_label: bool = False
    """Whether the labels give each row one class."""
    unlabelled: Rows = NO_ROWS
    """A deterministic sample of the collection's unlabelled rows, none from a test split. Empty with --exclusive."""
    unlabelled_count: int = 0
    """The number of rows that `unlabelled` was sampled from."""
    norm_scaling: NormScaling = UNIT_LENGTH
    """`get_norm_scaling` of the steps that made the rows."""
    named: NamedConcepts | None = None
    """Its names are among `concepts`. With it, `rows` may be empty."""


def get_norm_scaling(steps: Sequence[FittedStep]) -> NormScaling:
    """Return how far a linear classifier may normalise the steps' output. docs/methods.md explains it under PCA."""
    return NormScaling(*next((s.parameters["norm_scaling"] for s in steps if "norm_scaling" in s.parameters), ()))


class Step(ABC):
    kind: ClassVar[str]
    """The name under which it is stored and registered."""
    uses_embeddings: ClassVar[bool] = False
    """Whether `transform` takes `EmbeddedRows`. Otherwise the embeddings bypass it."""
    preserves_pixels: ClassVar[bool] = False
    """Whether each output value belongs to one small area of the image."""

    def __init__(self, fitted: FittedStep, device: str = "auto") -> None:
        self.fitted, self.device = fitted, device

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fitted, self.device)  # What an instance caches is rebuilt on the worker.

    @abstractmethod
    def transform(self, values: Any) -> Any:
        """Return one output row for each input row or image."""

    def decode(self, rows: Array) -> Floats:
        """Return output rows as float32. Only a step with the parameter `row_bytes` packs them."""
        return rows

    def estimate_cost(self) -> Cost:
        """The default counts the fitted arrays twice: as sent and as used."""
        return Cost(2 * sum(array.nbytes for array in self.fitted.arrays.values()))

    def get_settings(self) -> Settings:
        """Return the options that the parameters stand for."""
        return {}

    def absorb(self, following: Sequence[Step]) -> int:  # noqa: ARG002
        """Offer to apply the next steps within `transform`, as on a GPU. Return how many of them it will apply."""
        return 0


class FeatureStep(Step):
    """Images to vectors; `--features` selects it."""

    supports_gpu: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def plan(cls, images: Rows, settings: Settings) -> FittedStep:
        """Validate `settings`, and return the step with its width and parameters, but no arrays."""

    @classmethod
    def fit(cls, images: Rows, settings: Settings, executor: Executor, device: str) -> FittedStep:  # noqa: ARG003
        return cls.plan(images, settings)


class ProjectionStep(Step):
    """Vectors to smaller vectors; `--projection` selects it. It may be followed by other steps, such as codes."""

    enough_fit_rows: ClassVar[int] = 0
    """The training rows up to which more of them improve the fit, where that is more than a few hundred."""

    @classmethod
    @abstractmethod
    def plan(cls, input_width: int, settings: Settings, memory_bytes: int) -> tuple[FittedStep, ...]:
        """Validate `settings`, and return steps of the largest size that `fit` may give, without fitted values."""

    @classmethod
    @abstractmethod
    def fit(
        cls, rows: Rows, sample_unsplit_rows: Callable[[int], Rows], settings: Settings, executor: Executor
    ) -> tuple[tuple[FittedStep, ...], Settings]:
        """Return the steps, and what else the fit determined. `rows` are of the training split."""


class ClassifierStep(Step):
    """Vectors to a score for each concept; `--classifier` selects it.

    The fitted step has the parameters `concepts` and `single_label`, and the arrays `sigmoids`, `thresholds` and
    `fallback`; docs/formats.md describes them.
    """

    default_settings: ClassVar[Settings] = {}
    """Every option that it takes."""

    @classmethod
    def validate_labels(cls, labels: LabelMatrix) -> None:
        """Raise InputError for labels that it cannot learn."""

    @classmethod
    def estimate_training_bytes(
        cls,
        label_shape: tuple[int, int],  # noqa: ARG003
        inputs: FittedPipeline,  # noqa: ARG003
        settings: Settings,  # noqa: ARG003
        memory_bytes: int,  # noqa: ARG003
    ) -> tuple[int, int]:
        """Return what a worker holds during `fit`, and the size of the fitted arrays."""
        return 0, 0

    @classmethod
    @abstractmethod
    def fit(cls, data: TrainingData, settings: Settings, executor: Executor) -> FittedStep: ...

    def summarise(self) -> dict[str, Any]:
        """Return what `train` prints about the fit."""
        return {}
