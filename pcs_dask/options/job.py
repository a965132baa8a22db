"""All the options of `run`."""

from dataclasses import dataclass

from pcs_dask.options.compute import Compute
from pcs_dask.options.conflicts import validate_option_combinations
from pcs_dask.options.exporting import Exporting
from pcs_dask.options.features import Features
from pcs_dask.options.labels import LabelOptions
from pcs_dask.options.models import ModelOptions, Tagging
from pcs_dask.options.reading import ReadOptions
from pcs_dask.options.reduction import Reduction
from pcs_dask.options.training import FitOptions, Training
from pcs_dask.options.writing import Writing


@dataclass(frozen=True, kw_only=True)
class Job(
    Compute,
    Writing,
    Exporting,
    Tagging,
    ModelOptions,
    Training,
    Reduction,
    Features,
    FitOptions,
    LabelOptions,
    ReadOptions,
):
    test: str | None = None
    """The split to evaluate on. Default: test, val or valid."""
    keep_features: bool | None = None
    """Store the Fisher vectors. Without them, images go straight to reduced vectors. Default: on."""
    like: str | None = None
    """Tag with the steps and the model of this run's directory, and fit nothing."""
    thumbnails: bool | None = None
    """Show images in the report. Default: on."""

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_option_combinations(self)
