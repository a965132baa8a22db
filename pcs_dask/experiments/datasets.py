"""The poster's data sets, told apart by their file names, with their splits and disguises."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from pcs_dask.arrays import Array, Ints, Mask
from pcs_dask.engine.selection import Selection
from pcs_dask.errors import InputError
from pcs_dask.kernels.features.sift import smooth
from pcs_dask.sources.images.decoding import DecodedImage

YALE = re.compile(r"(yaleB\d\d)_P00A([+-]\d{3})E([+-]\d\d)\.\w+$")
AR = re.compile(r"(?:^|/)([mw]-\d{3})-(\d\d?)\.\w+$", re.IGNORECASE)
AR_SESSION = 13
"""Each of the two sessions has 4 expressions, 3 lights, 3 with sunglasses and 3 with a scarf."""
BANDS = {"eyes": (0.2, 0.4), "mouth and chin": (0.6, 1.0)}
"""Top and bottom, as shares of the height."""


@dataclass(frozen=True)
class Disguise:
    train: Mask
    test: Mask
    band: str | None
    """What to draw on the test images; None if they show a real disguise."""


@dataclass(frozen=True)
class Dataset:
    """The arrays have an entry for each image that takes part."""

    name: Literal["Extended Yale B", "AR", "class directories"]
    positions: Ints
    classes: Ints
    plain: Mask
    """Whether the image is without a disguise."""
    disguises: dict[str, Disguise]

    @classmethod
    def from_images(cls, images: Selection, valid_mask: Mask | None = None) -> Dataset:
        ids = images.catalog.ids.to_pylist()
        rows = np.flatnonzero(images.catalog.valid_mask if valid_mask is None else valid_mask).tolist()
        if matches := {row: match for row in rows if (match := YALE.search(ids[row]))}:
            return _describe_yale(matches)
        if matches := {row: match for row in rows if (match := AR.search(ids[row]))}:
            return _describe_ar(matches)
        directories = {row: parts[-2] for row in rows if len(parts := ids[row].split("/")) > 1}
        directories = {row: name for row, name in directories.items() if name != "BACKGROUND_Google"}
        if len(set(directories.values())) < 2:
            raise InputError(
                f"{images.source} is neither Extended Yale B, nor AR, nor a directory for each of several classes."
            )
        return cls(
            "class directories",
            np.array(list(directories)),
            _encode_names(list(directories.values())),
            np.ones(len(directories), bool),
            {},
        )

    @property
    def has_faces(self) -> bool:
        return self.name != "class directories"

    @property
    def min_class_size(self) -> int:
        return int(np.bincount(self.classes[self.plain]).min())

    def mark_anchors(self) -> Mask:
        """Mark each class's first image. Features are fitted on these, so every split has them for training."""
        return np.isin(np.arange(len(self.classes)), np.unique(self.classes, return_index=True)[1])

    def split(self, per_class: int, seed: int) -> tuple[Ints, Ints]:
        """Draw `per_class` training images of each class. The rest are for testing."""
        keys = np.random.default_rng(seed).random(len(self.classes)) - (not self.has_faces) * self.mark_anchors()
        order = np.lexsort((keys, self.classes))
        order = order[self.plain[order]]
        ranks = np.arange(len(order)) - np.searchsorted(self.classes[order], self.classes[order])
        return order[ranks < per_class], order[ranks >= per_class]


def draw_disguise(image: DecodedImage, band: str, rng: np.random.Generator) -> DecodedImage:
    """Draw a dark band over the eyes, or a band of blotches over the mouth and chin."""
    pixels = np.array(image.convert("L"))
    covered = pixels[slice(*(round(share * len(pixels)) for share in BANDS[band]))]
    if band == "eyes":
        covered[:] = rng.uniform(0, 20)
    else:
        texture = smooth(rng.standard_normal(covered.shape, np.float32), len(pixels) / 64)
        covered[:] = np.clip(128 + 64 * texture / texture.std(), 0, 255)
    return Image.fromarray(pixels)


def _describe_yale(matches: dict[int, re.Match[str]]) -> Dataset:
    azimuths, elevations = np.radians([[int(match[2]), int(match[3])] for match in matches.values()]).T
    angles = np.degrees(np.arccos(np.cos(azimuths) * np.cos(elevations))).round(6)
    disguises = {band: Disguise(angles <= 25, (angles > 25) & (angles <= 50), band) for band in BANDS}
    people = _encode_names([match[1] for match in matches.values()])
    return Dataset("Extended Yale B", np.array(list(matches)), people, np.ones(len(matches), bool), disguises)


def _describe_ar(matches: dict[int, re.Match[str]]) -> Dataset:
    """As in Wright et al.: train on the expressions, and test on each disguise under the frontal light."""
    shots = np.array([(int(match[2]) - 1) % AR_SESSION for match in matches.values()])
    disguises = {name: Disguise(shots < 4, shots == shot, None) for name, shot in (("sunglasses", 7), ("scarves", 10))}
    return Dataset(
        "AR", np.array(list(matches)), _encode_names([m[1].lower() for m in matches.values()]), shots < 7, disguises
    )


def _encode_names(names: Sequence[str]) -> Array:
    return np.unique(names, return_inverse=True)[1]
