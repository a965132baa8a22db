"""Aligned images as vectors of their grey values."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
from PIL import Image

from pcs_dask.arrays import Floats
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedStep
from pcs_dask.kernels.features.lighting import apply_tan_triggs
from pcs_dask.options.base import Settings, parse_sides, validate_no_stray_options
from pcs_dask.rows import Rows
from pcs_dask.sources.images.decoding import DecodedImage
from pcs_dask.steps.base import FeatureStep

DEFAULT_PIXELS = 2048
TAN_TRIGGS = {"gamma": 0.2, "inner": 1.0, "outer": 2.0, "alpha": 0.1, "tau": 10.0}
"""The authors' values, for faces about FILTERED_SIDE pixels across."""
FILTERED_SIDE = 96


@dataclass(frozen=True)
class PixelParameters:
    height: int
    width: int
    lighting: dict[str, float] | None = None
    oversampling: int = 1
    """The lighting is normalised at this many times the size."""

    @classmethod
    def from_size(cls, size: tuple[int, int], normalise_lighting: bool) -> PixelParameters:
        return cls(*size, TAN_TRIGGS, max(round(FILTERED_SIDE / max(size)), 1)) if normalise_lighting else cls(*size)

    def __call__(self, images: Sequence[DecodedImage]) -> Floats:
        return np.stack([self._compute_values(image).ravel() for image in images])

    def _compute_values(self, image: DecodedImage) -> Floats:
        times = self.oversampling
        resized = image.convert("F").resize((self.width * times, self.height * times), Image.Resampling.BOX)
        grey = np.asarray(resized) / np.float32(255)
        values = apply_tan_triggs(grey, **self.lighting) if self.lighting else grey
        return values.reshape(self.height, times, self.width, times).mean(axis=(1, 3))


class PixelsStep(FeatureStep):
    kind = "pixels"
    preserves_pixels = True

    @classmethod
    def plan(cls, images: Rows, settings: Settings) -> FittedStep:
        validate_no_stray_options(settings, ("gaussians", "network"), "--features pixels")
        size = parse_sides(settings["size"]) if "size" in settings else _choose_size(images)
        parameters = PixelParameters.from_size(size, settings.get("lighting") == "tan-triggs")
        return FittedStep(cls.kind, parameters.height * parameters.width, asdict(parameters), {})

    def transform(self, values: Sequence[DecodedImage]) -> Floats:
        return PixelParameters(**self.fitted.parameters)(values)

    def get_settings(self) -> Settings:
        parameters = PixelParameters(**self.fitted.parameters)
        lighting = "tan-triggs" if parameters.lighting else "none"
        return {"size": f"{parameters.height}x{parameters.width}", "lighting": lighting}


def _choose_size(images: Rows) -> tuple[int, int]:
    """Return the first readable image's height and width, scaled down to at most DEFAULT_PIXELS."""
    for batch in images.iterate_batches():
        for image in batch.values:
            scale = min(math.sqrt(DEFAULT_PIXELS / (image.height * image.width)), 1)
            return max(int(image.height * scale), 1), max(int(image.width * scale), 1)
    raise InputError(f"none of the {len(images):,} training images is readable.")
