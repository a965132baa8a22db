"""The packed text-aligned embeddings of an image and of its windows.

A row is 1 + windows records, the whole image first and then the windows, row by row. Each record is a row of
`kernels/codes.py`: a float32 step, then `dims` codes. The whole image has `image_bits` and the centre
`embedding_centres[0]`; a window has `window_bits` and `embedding_centres[1]`. A record decodes to

    centre + (code - (2^bits - 1) / 2) * step,

which approximates the unit embedding. `list_sections` gives the offsets, for kernels that score the codes directly.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pcs_dask.arrays import Array, Floats
from pcs_dask.fitted import FittedStep
from pcs_dask.kernels import codes


@dataclass(frozen=True)
class Section:
    """Consecutive records of one format: that of the whole image, or those of the windows."""

    records: slice
    columns: slice
    """Its bytes in a packed row."""
    bits: int
    centre: Floats

    @property
    def record_bytes(self) -> int:
        return codes.row_bytes(len(self.centre), self.bits)


def find_embedding_step(steps: Sequence[FittedStep]) -> FittedStep | None:
    """Return the step that gives embeddings, or None if the features are not text-aligned."""
    return next((step for step in steps if step.parameters.get("embedding_bytes")), None)


def list_sections(step: FittedStep) -> tuple[Section, Section]:
    parameters, (image_centre, window_centre) = step.parameters, step.arrays["embedding_centres"]
    image_bytes = codes.row_bytes(len(image_centre), parameters["image_bits"])
    windows, window_columns = (
        slice(1, 1 + len(parameters["windows"])),
        slice(image_bytes, parameters["embedding_bytes"]),
    )
    return (
        Section(slice(0, 1), slice(0, image_bytes), parameters["image_bits"], image_centre),
        Section(windows, window_columns, parameters["window_bits"], window_centre),
    )


def decode_embeddings(step: FittedStep, packed: Array) -> Floats:
    """Return unit float32 vectors of shape (rows, 1 + windows, dims), the whole image first."""
    out = np.empty((len(packed), 1 + len(step.parameters["windows"]), step.parameters["dims"]), np.float32)
    for section in list_sections(step):
        records, target = np.ascontiguousarray(packed[:, section.columns]), out[:, section.records]
        target[:] = codes.decode(records.reshape(-1, section.record_bytes), section.centre, section.bits).reshape(
            target.shape
        )
    out /= np.sqrt(np.vecdot(out, out))[..., None]
    return out
