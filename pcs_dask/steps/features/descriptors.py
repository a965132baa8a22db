"""Local descriptors of an image, in tiles: dense SIFT at several scales, with or without colour."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pcs_dask.arrays import Floats, Ints
from pcs_dask.kernels.features import colour, sift
from pcs_dask.kernels.features.fisher import Pyramid
from pcs_dask.kernels.features.mixture import TILE
from pcs_dask.sources.images.decoding import DecodedImage, get_unit_values, shrink_image


class Tile(NamedTuple):
    """At most TILE descriptors. The next tile may reuse their memory."""

    descriptors: Floats
    cells: Ints
    repeats: int = 1


@dataclass(frozen=True)
class DenseSift:
    step: int
    root: bool
    keep_flat: bool
    """Whether a frame without contrast counts as a descriptor of zeros, or not at all."""
    max_height: int
    max_width: int
    colour_weights: Sequence[float] = ()
    """Weights of brightness, red-green and yellow-blue beside SIFT. Empty for no colour."""
    bin_sizes: Sequence[int] = (4, 6, 8, 10)
    blur_per_bin: float = 1 / 6
    window: float = 1.5
    min_contrast: float = 0.005

    @property
    def dims(self) -> int:
        return sift.SIFT_DIMS + (colour.COLOUR_DIMS if self.colour_weights else 0)

    def generate_tiles(self, image: DecodedImage, pyramid: Pyramid, share: float = 1) -> Iterator[Tile]:
        """With `share` below 1, yield about that share of the descriptors."""
        image = shrink_image(image, self.max_height, self.max_width)
        grey = get_unit_values(image, "L")
        integral = colour.compute_integral_image(get_unit_values(image, "RGB")) if self.colour_weights else None
        buffer = np.empty((TILE, self.dims), np.float32)
        flat_counts = np.zeros(pyramid.membership.shape[1], int)
        for size in self.bin_sizes:
            start = int(1.5 * (max(self.bin_sizes) - size))  # Gives every scale the same frame centres.
            grid = sift.pool_gradients(sift.smooth(grey, size * self.blur_per_bin), size, self.step, start)
            cells = pyramid.cells((grid.tops + 1.5 * size) / image.height, (grid.lefts + 1.5 * size) / image.width)
            if integral is not None:
                colours = colour.compute_quadrant_colours(integral, grid, np.array(self.colour_weights, np.float32))
            frames = np.arange(0, grid.frames, 1 / share).astype(np.intp)
            for first in range(0, len(frames), TILE):
                tile_frames = frames[first : first + TILE]
                # With colour, flat frames differ from each other; without, each cell's are counted once.
                keep = self.keep_flat and integral is not None
                kept = sift.describe(grid, tile_frames, self.window, self.min_contrast, self.root, keep, buffer)
                if integral is not None:
                    buffer[: len(kept), sift.SIFT_DIMS :] = colours[kept]
                if self.keep_flat and len(kept) < len(tile_frames):
                    flat_counts += np.bincount(cells[tile_frames], minlength=len(flat_counts))
                    flat_counts -= np.bincount(cells[kept], minlength=len(flat_counts))
                yield Tile(buffer[: len(kept)], cells[kept])
        for cell in np.flatnonzero(flat_counts):
            yield Tile(np.zeros((1, self.dims), np.float32), np.array([cell]), flat_counts[cell])
