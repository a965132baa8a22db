"""SRC against SPAMS, and SSPIC against SRC, on Extended Yale B at 32 a person. Needs spams-bin and PCS_DASK_DATA.

Both sides start from the vectors, use every core and end with each test image's class.
"""

import os
from pathlib import Path

import numpy as np
import spams
from sklearn.preprocessing import normalize

from pcs_dask import SRC, SSPIC
from pcs_dask.engine.selection import select_rows
from pcs_dask.engine.session import Session
from pcs_dask.experiments.datasets import Dataset
from pcs_dask.experiments.poster import FACE_SIZE
from pcs_dask.options.reading import ReadOptions
from pcs_dask.sources.opening import open_source
from pcs_dask.sources.source import OpenRequest
from pcs_dask.steps.features.pixels import PixelParameters
from pcs_dask.storage.location import Location
from timing import race

EPSILON = 0.05


def main() -> None:
    request = OpenRequest(Location.from_path(Path(os.environ["PCS_DASK_DATA"], "yale-b")), ReadOptions())
    dataset = Dataset.from_images(images := select_rows(open_source(request), Session()))
    rows = normalize(images.rows[dataset.positions].then(PixelParameters(*FACE_SIZE), 504).load())
    train, test = dataset.split(32, seed=0)
    atoms, signals, classes = rows[train], rows[test], dataset.classes[train]

    def peer() -> tuple[np.ndarray, np.ndarray]:
        # In float32 SPAMS is no faster here, and misses the constraint on some images.
        columns = [np.asfortranarray(matrix.T, float) for matrix in (signals, atoms)]
        codes = spams.lasso(columns[0], D=columns[1], mode=1, lambda1=EPSILON**2).toarray().T.astype(np.float32)
        residuals = [signals - codes[:, classes == c] @ atoms[classes == c] for c in np.unique(classes)]
        return np.linalg.norm(residuals, axis=2).argmin(axis=0), codes

    mine, (theirs, their_codes) = race("SRC on Yale B", lambda: SRC(EPSILON).fit(atoms, classes).predict(signals), peer)
    src, sspic = SRC(EPSILON).fit(atoms, classes), SSPIC().fit(atoms, classes)
    codes = src.sparse_code(signals)
    residual = np.linalg.norm(signals - codes @ atoms, axis=1).max() / EPSILON - 1
    norm = (np.abs(codes).sum(axis=1) / np.abs(their_codes).sum(axis=1)).max() - 1
    print(f"  residual at most {residual:.2%} and l1 norm {norm:.2%} above; {np.mean(mine == theirs):.2%} agree")
    race("predicting with SRC, against SSPIC", lambda: src.predict(signals), lambda: sspic.predict(signals))


if __name__ == "__main__":
    main()
