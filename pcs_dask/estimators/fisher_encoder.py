"""Images to Fisher vectors as a scikit-learn transformer."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from pcs_dask.arrays import Floats
from pcs_dask.errors import InputError
from pcs_dask.estimators.data import gather, is_dask, start_local_threads
from pcs_dask.estimators.images import make_image_rows
from pcs_dask.estimators.validation import draw_seed, validate_count
from pcs_dask.sources.images.decoding import DECODING_VERSION
from pcs_dask.steps.base import FeatureStep
from pcs_dask.steps.pipeline import Pipeline
from pcs_dask.steps.registry import get_selected_step_class

FEATURES = ("sift", "sift-grey", "sift-paper", "siglip2", "dinov2")


class FisherEncoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Describe images densely and encode the descriptors as one Fisher vector an image.

    X is a list of paths, PIL images or pixel arrays, or one array of shape (images, height, width[, 3]).

    Parameters
    ----------
    features : a name that `--features` takes.
    n_gaussians : int or None
        None takes the preset's.
    random_state : int, RandomState or None
    n_jobs : int or None
        Threads. None uses every core.
    network : str or None
        For "siglip2" and "dinov2", a name on Hugging Face or a directory.
    device : "auto", "cpu" or "cuda"
        Where a network runs.

    Attributes
    ----------
    weights_, means_, variances_ : the mixture.
    pca_mean_, pca_components_ : the descriptors' PCA, one axis a row; None where the preset has none.
    """

    def __init__(
        self,
        features: str = "sift",
        n_gaussians: int | None = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        network: str | None = None,
        device: str = "auto",
    ) -> None:
        self.features = features
        self.n_gaussians = n_gaussians
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.network = network
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:  # noqa: ARG002
        if self.features not in FEATURES:
            raise InputError(f"features must be one of {', '.join(FEATURES)}; not {self.features!r}.")
        validate_count("n_gaussians", self.n_gaussians)
        given = {"features": self.features, "gaussians": self.n_gaussians, "network": self.network}
        settings = {name: value for name, value in given.items() if value} | {"seed": draw_seed(self.random_state)}
        step_class = get_selected_step_class("--features", self.features, FeatureStep)
        with start_local_threads(self.n_jobs) as executor:
            step = step_class.fit(make_image_rows(X), settings, executor, self._validate_device())
        self.step_ = replace(step, decoding=DECODING_VERSION)
        arrays = self.step_.arrays
        self.weights_, self.means_, self.variances_ = arrays["weights"], arrays["means"], arrays["variances"]
        self.pca_mean_ = arrays.get("pca_mean")
        self.pca_components_ = arrays["pca_axes"].T if "pca_axes" in arrays else None
        self._n_features_out = self.step_.width
        return self

    def transform(self, X: Any) -> Any:
        check_is_fitted(self)
        width, pipeline = self.step_.width, Pipeline((self.step_,), None, self._validate_device())
        if not is_dask(X):
            return gather(make_image_rows(X).then(pipeline, width), self.n_jobs)
        whole = X.rechunk({0: min(X.chunksize[0], 32)} | dict.fromkeys(range(1, X.ndim), -1))
        axes = {"drop_axis": list(range(1, X.ndim)), "new_axis": 1, "chunks": (whole.chunks[0], (width,))}
        return whole.map_blocks(_encode_block, pipeline, meta=np.empty((0, 0), np.float32), **axes)

    def _validate_device(self) -> str:
        if self.device not in ("auto", "cpu", "cuda"):
            raise InputError(f"device must be auto, cpu or cuda; not {self.device!r}.")
        return self.device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.transformer_tags.preserves_dtype = []
        return tags


def _encode_block(images: Any, pipeline: Pipeline) -> Floats:
    return make_image_rows(images).then(pipeline, pipeline.steps[0].width).load()
