"""Tokens to feature vectors, as dense tensor operations that run wherever the network does.

The formulas are those of `kernels/features/fisher.py`, for one region and few Gaussians.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pcs_dask.kernels.features.mixture import Mixture
from pcs_dask.steps.features.networks.forward import Runtime, Tensor
from pcs_dask.steps.features.networks.parameters import NetworkParameters


class TokenPooler:
    """Gives the last layer's tokens their summaries: DINOv2's class token, or SigLIP's embedding of each window."""

    def __init__(self, runtime: Runtime, parameters: NetworkParameters) -> None:
        self._runtime, side = runtime, runtime.architecture.grid_side
        masks = np.zeros((1 + len(parameters.windows), side, side), np.float32)
        masks[0] = 1
        for mask, (top, left, size) in zip(masks[1:], parameters.windows, strict=True):
            mask[top : top + size, left : left + size] = 1
        self._masks = runtime.from_numpy(masks.reshape(len(masks), -1))

    def split_tokens(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the patch tokens, and unit summaries of shape (batch, 1 + windows, width), the whole image first."""
        prefix_count = self._runtime.architecture.prefix_count
        summaries = tokens[:, :1] if prefix_count else self._runtime.pool_windows(tokens, self._masks)
        return tokens[:, prefix_count:], normalise_vectors(self._runtime.namespace, summaries)


class TokenEncoder:
    def __init__(self, runtime: Runtime, parameters: NetworkParameters, mixture: Mixture) -> None:
        self._runtime, self._parameters = runtime, parameters
        matrix, constants = (
            values[..., : len(mixture.weights)] / parameters.temperature for values in mixture.log_density
        )
        self._matrix, self._constants, self._means, self._variances, self._weights = (
            runtime.from_numpy(np.ascontiguousarray(values, np.float32))
            for values in (matrix, constants, mixture.means, mixture.variances, mixture.weights[:, None])
        )

    def encode(self, patches: Tensor, summary: Tensor) -> Tensor:
        """Return the normalised Fisher vector of each image's patch tokens, followed by its weighted summary."""
        xp, parameters = self._runtime.namespace, self._parameters
        gradients = self._compute_gradients(patches)
        gradients = xp.copysign(abs(gradients) ** parameters.power, gradients)
        squared_norms = (gradients * gradients).sum(axis=(1, 3), keepdims=True).clip(min=1e-30)
        gradients = gradients * squared_norms ** ((parameters.gaussian_power - 1) / 2)
        vectors = normalise_vectors(xp, gradients.reshape(len(patches), -1))
        return xp.concatenate([vectors, parameters.summary_weight * summary], axis=1)

    def _compute_gradients(self, patches: Tensor) -> Tensor:
        """Return shape (batch, 2, gaussians, width), up to a factor that the normalisation removes."""
        xp, width = self._runtime.namespace, patches.shape[2]
        powers = xp.concatenate([patches, patches * patches], axis=2)
        posteriors = self._runtime.apply_softmax(powers @ self._matrix + self._constants)
        cutoff = self._parameters.min_posterior * xp.amax(posteriors, axis=2, keepdims=True)
        posteriors = (posteriors * (posteriors > cutoff)).swapaxes(1, 2)
        mass, sums = posteriors.sum(axis=2, keepdims=True), posteriors @ powers
        centred = sums[..., :width] - mass * self._means
        spread = (sums[..., width:] - self._means * (sums[..., :width] + centred)) / self._variances - mass
        return xp.stack(
            [centred / xp.sqrt(self._variances * self._weights), spread / xp.sqrt(2 * self._weights)], axis=1
        )


def normalise_vectors(xp: Any, vectors: Tensor) -> Tensor:
    """Scale to unit length along the last axis. Zeros stay zeros."""
    return vectors / xp.sqrt((vectors * vectors).sum(axis=-1, keepdims=True).clip(min=1e-30))
