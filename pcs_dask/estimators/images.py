"""Images that a program holds, as rows: paths, PIL images, or arrays of pixels."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from pcs_dask.arrays import Array, Ints
from pcs_dask.errors import InputError
from pcs_dask.fitted import IMAGES
from pcs_dask.rows import IMAGE_WORK_BYTES, Batch, Rows
from pcs_dask.sources.images.decoding import DecodedImage
from pcs_dask.sources.images.objects import read_image
from pcs_dask.sources.images.reader import BATCH_IMAGES


def make_image_rows(images: Any) -> Rows:
    if isinstance(images, str | os.PathLike | Image.Image):
        raise InputError("expected a list of images; put a single one in a list.")
    images = images if hasattr(images, "shape") and not hasattr(images, "iloc") else list(images)
    if not (count := images.shape[0] if hasattr(images, "shape") else len(images)):
        raise InputError("there are no images.")
    return Rows(_Reader(images), np.arange(count), IMAGES, work_bytes=IMAGE_WORK_BYTES)


@dataclass(frozen=True)
class _Reader:
    images: Any

    def read(self, positions: Ints, *_details: Array) -> Iterator[Batch]:
        for first in range(0, len(positions), BATCH_IMAGES):
            images = [self._load_image(index) for index in positions[first : first + BATCH_IMAGES].tolist()]
            yield Batch(images, np.zeros(len(images), np.uint64))

    def _load_image(self, index: int) -> DecodedImage:
        return read_image(self.images[index], f"image {index}")
