"""Encoding on one core, against VLFeat with the same settings. Needs libvlfeat1 and PCS_DASK_DATA.

The peer does its dense SIFT and one `vl_fisher_encode` over all descriptors. Both do the PCA; ours adds the eight
regions and the normalisation. Decoding the JPEG is outside both.
"""

import os
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from pcs_dask import FisherEncoder
from timing import race

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import vlfeat

IMAGES = 10


def main() -> None:
    paths = sorted(Path(os.environ["PCS_DASK_DATA"], "VOC2007/JPEGImages").iterdir())
    images = [p.convert("L") for p in map(Image.open, paths[-3 * IMAGES :]) if p.height <= 480][:IMAGES]
    encoder = FisherEncoder("sift-paper", random_state=0).fit(paths[:300]).set_params(n_jobs=1)

    def peer() -> None:
        for image in images:
            descriptors, _ = vlfeat.phow(np.asarray(image, np.float32) / 255, step=3)
            projected = (descriptors - encoder.pca_mean_) @ encoder.pca_components_.T
            vlfeat.fisher(projected, encoder.weights_, encoder.means_, encoder.variances_)

    with threadpool_limits(1):
        race(f"encode {IMAGES} images, sift-paper", lambda: encoder.transform(images), peer)


if __name__ == "__main__":
    main()
