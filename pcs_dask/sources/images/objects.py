"""One image as a program holds it."""

import os
from typing import Any

import numpy as np
from PIL import Image

from pcs_dask.errors import InputError
from pcs_dask.sources.images.decoding import DecodedImage, UnreadableError, convert_array, convert_image, decode_image
from pcs_dask.sources.text_files import read_bytes
from pcs_dask.storage.location import Location


def read_image(image: Any, name: str) -> DecodedImage:
    """`image` is a path or URL, a Pillow image, or an array of pixels. An error calls it `name`."""
    try:
        if isinstance(image, str | os.PathLike):
            return decode_image(read_bytes(Location.from_path(image)))
        return convert_image(image) if isinstance(image, Image.Image) else convert_array(np.asarray(image))
    except UnreadableError as error:
        raise InputError(f"{name} is unreadable: {error}.") from None
