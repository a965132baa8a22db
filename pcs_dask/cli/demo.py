"""A small multi-label image set, made from the digits and the two photos that scikit-learn ships."""

import io

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

from pcs_dask.storage.location import Location

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SIDE, DIGIT_SIDE = 96, 40


def write_demo_set(directory: Location, count: int = 900) -> None:
    """Write `images/`, each with one to three digits on a patch of a photo, and `labels.csv`."""
    rng, digits, photos = np.random.default_rng(0), load_digits(), load_sample_images().images
    lines = ["id,tags,split"]
    for number in range(count):
        testing = number % 3 == 0
        photo = photos[rng.integers(len(photos))]
        top, left = rng.integers(np.subtract(photo.shape[:2], SIDE))
        image = Image.fromarray(photo[top : top + SIDE, left : left + SIDE] // 3)
        # No handwritten sample is in both splits.
        samples = rng.choice(np.flatnonzero((np.arange(len(digits.target)) % 3 == 0) == testing), rng.integers(1, 4))
        for sample, corner in zip(samples, rng.permutation(4), strict=False):
            ink = Image.fromarray(np.uint8(digits.images[sample] * 15.9)).resize(
                (DIGIT_SIDE,) * 2, Image.Resampling.BICUBIC
            )
            x, y = np.multiply(divmod(corner, 2), SIDE // 2) + rng.integers(SIDE // 2 - DIGIT_SIDE + 1, size=2)
            image.paste("white", (x, y), ink)
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        _write(directory / f"images/{number:04d}.jpg", file.getvalue())
        tags = ";".join(sorted({NAMES[digit] for digit in digits.target[samples]}))
        lines.append(f"{number:04d}.jpg,{tags},{'test' if testing else 'train'}")
    _write(directory / "labels.csv", "\n".join([*lines, ""]).encode())


def _write(file: Location, data: bytes) -> None:
    if file.read_if_present() != data:
        file.write(data, durable=False)
