"""Seeded data of any size.

python benchmarks/synthetic.py OUT ROWS WIDTH [CONCEPTS] [zstd] writes OUT/vectors.zarr and OUT/labels.npy.
"""

import sys
from pathlib import Path

import numpy as np
import zarr


def labelled_rows(rows: int, width: int, concepts: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Rows of unit length whose variance decays by column, with concepts of 2% to 20% that overlap their noise."""
    fixed, rng = np.random.default_rng([width, concepts]), np.random.default_rng(seed)
    scales = fixed.permutation(np.arange(1, width + 1, dtype=np.float32) ** -0.35)
    directions = (
        fixed.standard_normal((concepts, width), np.float32)
        * scales
        * np.float32(3 * max(width, 2000) ** 0.25 / 6.7 / np.sqrt(width))
    )
    labels = rng.random((rows, concepts)) < np.geomspace(0.02, 0.2, concepts)
    values = rng.standard_normal((rows, width), np.float32)
    values *= scales
    values += labels.astype(np.float32) @ directions
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    return values, labels.astype(np.int8)


def write(directory: Path, rows: int, width: int, concepts: int = 20, zstd: bool = False) -> None:
    """Chunks of about 16 MB: with a checksum, or with zarr's default compression, which saves little on float32."""
    step = max(2**22 // width, 1)
    options = {
        "shape": (rows, width),
        "chunks": (step, width),
        "compressors": "auto" if zstd else zarr.codecs.Crc32cCodec(),
    }
    array = zarr.create_array(directory / "vectors.zarr", dtype="float32", overwrite=True, **options)
    labels = np.empty((rows, concepts), np.int8)
    for first in range(0, rows, 8 * step):
        part = slice(first, min(first + 8 * step, rows))
        array[part], labels[part] = labelled_rows(part.stop - first, width, concepts, first)
    np.save(directory / "labels.npy", labels)


if __name__ == "__main__":
    write(Path(sys.argv[1]), *(int(word) for word in sys.argv[2:] if word != "zstd"), zstd="zstd" in sys.argv)
