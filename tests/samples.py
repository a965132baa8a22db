"""Small seeded data sets."""

from pathlib import Path

import numpy as np
import zarr
from PIL import Image

PATTERNS = ("checks", "dots", "stripes")


def vectors(rows=60, width=96, seed=0):
    """Lopsided: every column has its own mean and scale."""
    columns = np.random.default_rng(width)
    noise = np.random.default_rng(seed).standard_normal((rows, width))
    return (noise * columns.uniform(0.2, 2, width) + columns.normal(0, 1, width)).astype(np.float32)


def concepts(rows=120, width=64, count=3, seed=0, noise=0.3):
    """Return vectors and a 0/1 matrix that a linear classifier can mostly learn."""
    rng = np.random.default_rng(seed)
    labels = (rng.random((rows, count)) < np.linspace(0.2, 0.5, count)).astype(int)
    directions = np.random.default_rng(width).standard_normal((count, width)) / np.sqrt(width)
    return (labels @ directions + noise * rng.standard_normal((rows, width)) + 0.2).astype(np.float32), labels


def write_zarr(path, data, chunks=None, **options):
    array = zarr.create_array(
        path, shape=data.shape, dtype=data.dtype, chunks=chunks or (16, data.shape[1]), overwrite=True, **options
    )
    array[:] = data
    return array


def write_labels(path, labels, ids=None, names=None, splits=None):
    names = names or [f"c{column}" for column in range(labels.shape[1])]
    lines = [",".join(["id", *names, *["split"] * bool(splits)])]
    for row, values in enumerate(labels):
        lines.append(",".join(map(str, [ids[row] if ids else row, *values, *([splits[row]] if splits else [])])))
    Path(path).write_text("\n".join(lines) + "\n")
    return path


def image(pattern, seed, side=56):
    rng = np.random.default_rng([PATTERNS.index(pattern), seed])
    y, x = np.indices((side, side + 8)) * rng.uniform(0.5, 0.7) + rng.uniform(0, 6, (2, 1, 1))
    values = {
        "checks": np.sign(np.sin(x / 2) * np.sin(y / 2)),
        "dots": np.sin(x + y) * np.sin(x - y),
        "stripes": np.sin(x),
    }[pattern]
    pixels = 128 + 70 * values[..., None] * rng.uniform(0.6, 1, 3) + rng.normal(0, 10, (*values.shape, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def add_image(directory, pattern, seed, name=None):
    path = Path(directory) / (name or f"{pattern}/{seed:03d}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    image(pattern, seed).save(path)
    return path


def class_directories(directory, each=10):
    for pattern in PATTERNS:
        for seed in range(each):
            add_image(directory, pattern, seed)
    return directory


def flip_bit(path, at=0.5):
    data = bytearray(Path(path).read_bytes())
    data[int(len(data) * at)] ^= 4
    Path(path).write_bytes(data)


def snapshot(directory):
    """The files that hold results, with their identity, so that a rewrite shows."""
    bookkeeping = {"lock", "success.json", "job.json", "attempt.json"}
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.name not in bookkeeping)
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def subspaces(each=6, classes=5, width=60, seed=0, noise=0.02):
    """Return rows and their classes, interleaved. Each class lies near three directions, and all share a fourth."""
    fixed, rng = np.random.default_rng([classes, width]), np.random.default_rng(seed)
    bases, common = fixed.standard_normal((classes, 3, width)), fixed.standard_normal(width)
    labels = np.tile(np.arange(classes), each)
    rows = np.einsum("ij,ijk->ik", rng.normal(1, 0.6, (len(labels), 3)), bases[labels]) + common
    rows += noise * 3 * rng.standard_normal(rows.shape)
    return (rows * rng.uniform(0.5, 5, (len(rows), 1))).astype(np.float32), labels


def face(person, light, shape=(24, 21)):
    """A fixed pattern for each person, lit from an angle in degrees."""
    albedo = np.random.default_rng(person).uniform(0.3, 1, shape)
    shading = 0.6 + 0.4 * np.sin(np.radians(light)) * np.linspace(-1, 1, shape[1])
    return Image.fromarray(np.uint8(255 * albedo * shading))


def yale_directory(directory, people=3, lights=(-45, -35, -20, -10, 0, 10, 20, 35, 45)):
    for person in range(1, people + 1):
        (Path(directory) / f"yaleB{person:02d}").mkdir(parents=True)
        for light in lights:
            face(person, light).save(f"{directory}/yaleB{person:02d}/yaleB{person:02d}_P00A{light:+04d}E+00.pgm")
    return directory
