"""Text scores from packed embeddings. The constants were chosen on VOC 2007's training images."""

from functools import cached_property
from typing import Any

import numpy as np

from pcs_dask.arrays import Array, Floats
from pcs_dask.fitted import FittedStep
from pcs_dask.kernels.code_product import CodeProduct
from pcs_dask.steps.features.networks.embeddings import Section, list_sections

SCORING_PARAMETERS = {"logit_scale": 40.0, "image_weight": 0.3, "threshold": 1.85}
"""Stored with each model. The threshold is in log-odds, which is also the unit of the SVMs' margin."""
SIGMOID_SLOPE = 3.7
TILE_ROWS = 48
"""Enough to hide Python's overhead, and few enough that their unpacked windows stay in the cache."""
MULTIPLICATIONS_PER_BYTE = 32
"""What a core does in the time that it streams a byte."""


class TextScorer:
    """With l the scaled cosines of one embedding, concept k's log-odds are l_k - log sum_j weight_jk exp(l_j).

    Its score is a weighted mean of the whole image's log-odds and the best window's, minus the threshold.
    """

    def __init__(self, parameters: dict[str, Any], arrays: dict[str, Array]) -> None:
        self._parameters, self._arrays = parameters, arrays
        self.concept_count: int = arrays["rival_weights"].shape[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return TextScorer, (self._parameters, self._arrays)

    def compute_scores(self, embeddings: Array) -> Floats:
        """Return shape (rows, concepts). A score of 0 or more is a tag."""
        scores, weight = np.empty((len(embeddings), self.concept_count), np.float32), self._parameters["image_weight"]
        for start in range(0, len(embeddings), TILE_ROWS):
            tile = embeddings[start : start + TILE_ROWS]
            image, windows = (np.log(self._compute_odds(tile, *section) + 1e-30) for section in self._sections)
            scores[start : start + TILE_ROWS] = weight * image + (1 - weight) * windows - self._parameters["threshold"]
        return scores

    def estimate_working_bytes(self) -> int:
        return 4 * TILE_ROWS * self._record_count * 3 * sum(self._arrays["text_vectors"].shape)

    def estimate_row_work_bytes(self) -> int:
        sizes = self._arrays["text_vectors"].size + self._arrays["rival_weights"].size
        return self._record_count * sizes // MULTIPLICATIONS_PER_BYTE

    def _compute_odds(self, embeddings: Array, section: Section, product: CodeProduct) -> Floats:
        """Return the highest odds among the section's records, shape (rows, concepts)."""
        records = np.ascontiguousarray(embeddings[:, section.columns]).reshape(-1, section.record_bytes)
        powers = np.exp(product.multiply(records))
        odds = powers[:, : self.concept_count] / (powers @ self._arrays["rival_weights"] + np.float32(1e-20))
        return np.asarray(odds.reshape(len(embeddings), -1, self.concept_count).max(axis=1))

    @property
    def _record_count(self) -> int:
        return 1 + len(self._parameters["embedding_format"]["windows"])

    @cached_property
    def _sections(self) -> list[tuple[Section, CodeProduct]]:
        weights = self._arrays["text_vectors"] * np.float32(self._parameters["logit_scale"])
        sections = list_sections(FittedStep("", 0, self._parameters["embedding_format"], self._arrays))
        return [(section, CodeProduct(weights, section.centre, section.bits)) for section in sections]
