"""mAP of `--projection pca` and of faiss's OPQ and RaBitQ at equal bytes, all fitted on train and scored on val.

python benchmarks/quantisers.py FEATURES.zarr VOC2007 BYTES [OPQ_ITERATIONS]

Neither peer can hold a rotation of the full width. OPQ gets the coordinates of the vectors in the span of the training
rows, which holds all that it could learn. RaBitQ gets a random projection to as many values as it has bits, and in a
second run the leading principal components at 4 bits: our method with another scalar quantiser.
"""

import sys
import tempfile
import time
from pathlib import Path

import faiss
import numpy as np

import pcs_dask as library
from codes import pcs_dask, score


def read_reduced(features: Path, store: Path, *options: object) -> np.ndarray:
    pcs_dask("reduce", features, store, *options)
    return library.open_store(store).vectors.compute()


def reconstruct_with_opq(vectors: np.ndarray, is_training: np.ndarray, row_bytes: int, iterations: int) -> np.ndarray:
    dims = row_bytes * min(4, -(-vectors.shape[1] // row_bytes))  # faiss advises 4 values a sub-quantiser.
    rotation, quantiser = faiss.OPQMatrix(vectors.shape[1], row_bytes, dims), faiss.IndexPQ(dims, row_bytes, 8)
    rotation.niter, rotation.pq = iterations, (trainer := faiss.ProductQuantizer(dims, row_bytes, 8))
    trainer.cp.min_points_per_centroid = quantiser.pq.cp.min_points_per_centroid = 1  # Only silences a warning.
    # `train` crashes on fewer rows than output values. Repeating every row leaves its objective as it is.
    rotation.train(np.tile(vectors[is_training], (-(-dims // is_training.sum()), 1)))
    quantiser.train((rotated := rotation.apply(vectors))[is_training])
    return quantiser.sa_decode(quantiser.sa_encode(rotated))


def count_rabitq_dims(row_bytes: int, bits: int) -> int:
    sizes = range(8 * row_bytes // bits, 0, -1)
    return next(dims for dims in sizes if faiss.IndexRaBitQ(dims, faiss.METRIC_L2, bits).sa_code_size() <= row_bytes)


def reconstruct_with_rabitq(vectors: np.ndarray, is_training: np.ndarray, bits: int) -> np.ndarray:
    index = faiss.IndexRaBitQ(vectors.shape[1], faiss.METRIC_INNER_PRODUCT, bits)
    index.train(vectors[is_training])
    if bits == 1:
        return index.sa_decode(index.sa_encode(vectors))
    index.add(vectors)
    index.qb = 0  # `sa_decode` reads only the first bit, so each value is estimated by an unquantised query.
    products, rows = index.search(np.eye(index.d, dtype=np.float32), len(vectors))
    return np.take_along_axis(products, rows.argsort(axis=1), axis=1).T


def main(features: Path, labels: str, row_bytes: int, iterations: int, directory: Path) -> None:
    store = library.open_store(features)
    is_training, splits = np.array(store.splits) == "train", ("--train", "train")
    (directory / "ids.txt").write_text("\n".join(store.ids))

    def report(name: str, vectors: np.ndarray) -> None:
        np.save(path := directory / f"{time.monotonic_ns()}.npy", vectors)
        result = score(path, labels, path.with_suffix(".model"), "--ids", directory / "ids.txt")
        print(f"{name}, {vectors.shape[1]} values: mAP {result:.4f}", flush=True)

    pcs_dask("reduce", features, ours := directory / "ours.zarr", "--projection", "pca", "--bytes", row_bytes, *splits)
    print(f"ours: mAP {score(ours, labels, directory / 'model'):.4f}", flush=True)
    span = read_reduced(
        features, directory / "span.zarr", "--projection", "pca", "--dims", min(is_training.sum() - 1, 2048)
    )
    projected = read_reduced(features, directory / "random.zarr", "--dims", count_rabitq_dims(row_bytes, 1))
    report("RaBitQ, 1 bit, after a random projection", reconstruct_with_rabitq(projected, is_training, 1))
    axes = np.linalg.svd(span[is_training], full_matrices=False)[2][: count_rabitq_dims(row_bytes, 4)]
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((len(axes), len(axes)), np.float32))[0]
    report("RaBitQ, 4 bits, after PCA", reconstruct_with_rabitq(span @ (axes.T @ rotation), is_training, 4))
    report(f"OPQ, {iterations} iterations", reconstruct_with_opq(span, is_training, row_bytes, iterations))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int([*sys.argv, 50][4]), Path(scratch))
