"""A network's features against a linear probe on its pooled embedding alone, from train to val.

python benchmarks/network_accuracy.py FEATURES.zarr VOC2007, where the store comes from `pcs-dask extract`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from codes import score
from pcs_dask import open_store

POOLED_SHARE = 2 * 16 + 1
"""With 16 Gaussians, the pooled embedding is the last of this many equal parts of a vector."""


def main(features: Path, labels: str, directory: Path) -> None:
    print(f"Fisher vector and pooled embedding: mAP {score(features, labels, directory / 'model'):.4f}", flush=True)
    store = open_store(features)
    np.save(directory / "pooled.npy", store.vectors[:, -store.vectors.shape[1] // POOLED_SHARE :].compute())
    (directory / "ids.txt").write_text("\n".join(store.ids))
    probe = score(directory / "pooled.npy", labels, directory / "probe", "--ids", directory / "ids.txt")
    print(f"pooled embedding: mAP {probe:.4f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2], Path(scratch))
