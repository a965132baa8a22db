"""What is fitted, and on which rows."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Lt

from pcs_dask.options.base import Fraction, Options


@dataclass(frozen=True, kw_only=True)
class FitOptions(Options):
    train: str | None = None
    """The split to fit on. Default: the training split, or every row where there are no splits."""
    seed: Annotated[int, Ge(0)] | None = None
    """Seed of the sampling and the projection. Default: 0."""


@dataclass(frozen=True, kw_only=True)
class Training(Options):
    classifier: str | None = None
    """Default: svm. src and sspic are for few examples, each of one class."""
    C: Annotated[float, Gt(0), Lt(float("inf"))] | Literal["auto"] | None = None
    """The SVMs' cost. Default: auto, by cross-validation."""
    loss: Literal["squared_hinge", "hinge"] | None = None
    """Default: squared_hinge. The paper uses hinge."""
    class_weight: Literal["none", "balanced"] | None = None
    """With "balanced", a concept's positives weigh as much as its negatives. Default: none."""
    centre: bool | None = None
    """Centre and L2-normalise the vectors. Default: on for svm; off for src and sspic, which always normalise."""
    epsilon: Fraction | None = None
    """For src, the residual that a vector of unit length may keep. Default: 0.05."""
    occlusion: bool | None = None
    """For src and sspic, expect part of each image to be covered. It needs unreduced pixels."""
    reject: Fraction | None = None
    """For src, give no tag to a row whose sparsity concentration index is below this, between 0 and 1."""
