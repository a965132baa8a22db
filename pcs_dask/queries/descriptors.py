"""What `duplicates` compares: a descriptor of each image or vector, and the cosine from which two are copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from pcs_dask.arrays import Floats
from pcs_dask.engine.reduction import VALID_ROWS
from pcs_dask.engine.selection import sample_rows
from pcs_dask.engine.session import Session
from pcs_dask.kernels.fingerprints import FREQUENCY_COUNT, THUMBNAIL_SIDE, describe_thumbnails
from pcs_dask.kernels.scaling import centre_and_normalise
from pcs_dask.rows import Rows, Transform
from pcs_dask.sources.source import Source
from pcs_dask.steps.pipeline import decode_rows
from pcs_dask.steps.projections.pcs import PcsStep, fit_projection, get_default_block_count

MIN_IMAGE_COSINE = 0.96
MAX_VECTOR_WIDTH = 2048
"""Wider vectors go through PCS to this width."""
SAMPLE_ROWS, MIN_SAMPLE_ROWS = 1024, 32
NEIGHBOUR_RANK = 10
"""The spacing of the vectors is the angle to this neighbour, so that copies in the sample do not shrink it."""
SPACING_FRACTION = 0.4
MIN_VECTOR_COSINE = 0.87
"""Below this, sorting the fingerprints misses many pairs."""
SMALL_SAMPLE_COSINE = 0.99


@dataclass(frozen=True)
class Descriptor:
    transforms: tuple[Transform, ...]
    width: int
    min_cosine: float

    def apply(self, rows: Rows, source: Source) -> Rows:
        rows = decode_rows(rows, source.pipeline)
        for transform in self.transforms:
            rows = rows.then(transform, self.width)
        return rows


def fit_descriptor(source: Source, session: Session) -> Descriptor:
    if source.holds_images:
        return Descriptor((_describe_images,), FREQUENCY_COUNT**2, MIN_IMAGE_COSINE)
    width, transforms = source.pipeline.width, []
    if width > MAX_VECTOR_WIDTH:
        order_keys, width = np.random.default_rng(0).random(width), MAX_VECTOR_WIDTH
        transforms.append(PcsStep(fit_projection(order_keys, width, get_default_block_count(width), 0)).transform)
    rows = Descriptor(tuple(transforms), width, 1).apply(
        sample_rows(source, session, VALID_ROWS, SAMPLE_ROWS).rows, source
    )
    sample = np.concatenate(
        [np.empty((0, width), np.float32), *(b.values for b in rows.iterate_batches() if len(b.values))]
    )
    if len(sample) < MIN_SAMPLE_ROWS:  # Their mean and spacing would mostly reflect the copies.
        return Descriptor(tuple(transforms), width, SMALL_SAMPLE_COSINE)
    normalise = partial(centre_and_normalise, centre=sample.mean(axis=0))
    return Descriptor((*transforms, normalise), width, _estimate_min_cosine(normalise(sample)))


def _describe_images(images: Sequence[Image.Image]) -> Floats:
    thumbnails = [image.convert("L").resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR) for image in images]
    return describe_thumbnails(np.array(thumbnails, np.float32))


def _estimate_min_cosine(unit_rows: Floats) -> float:
    neighbour_cosines = np.sort(unit_rows @ unit_rows.T, axis=1)[:, -1 - NEIGHBOUR_RANK]
    spacing = np.arccos(np.median(neighbour_cosines).clip(-1, 1))
    return max(float(np.cos(SPACING_FRACTION * spacing)), MIN_VECTOR_COSINE)
