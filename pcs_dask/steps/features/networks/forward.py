"""The transformer's forward pass, written once over the operations that a runtime supplies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from pcs_dask.arrays import Array
from pcs_dask.steps.features.networks.towers import PIXEL_CENTRE, Architecture

Tensor = Any
"""A NumPy array or a PyTorch tensor. Tokens have shape (batch, tokens, width)."""

BatchFunction = Callable[[Array], tuple[Array, ...]]

EXCLUDED_LOGIT = -1e4


class Runtime(ABC):
    """One tower's weights on one kind of hardware. `name` selects a layer of `towers.py`."""

    namespace: Any
    """The module `numpy` or `torch`."""

    def __init__(self, architecture: Architecture, arrays: dict[str, Tensor]) -> None:
        self.architecture, self.arrays = architecture, arrays

    @abstractmethod
    def from_numpy(self, array: Array) -> Tensor: ...

    @abstractmethod
    def create_batch_function(self, function: Callable[[Tensor], tuple[Tensor, ...]]) -> BatchFunction:
        """Wrap a function of pixels, so that any thread may call it with NumPy arrays, in batches of any size."""

    @abstractmethod
    def multiply(self, tokens: Tensor, name: str) -> Tensor:
        """Apply a linear layer."""

    @abstractmethod
    def normalise(self, tokens: Tensor, name: str) -> Tensor:
        """Apply a layer normalisation."""

    @abstractmethod
    def activate(self, tokens: Tensor) -> Tensor:
        """Apply the MLP's activation. It may overwrite `tokens`."""

    @abstractmethod
    def attend(self, qkv: Tensor) -> Tensor:
        """Return softmax(Q K^T) V for each head."""

    @abstractmethod
    def apply_softmax(self, logits: Tensor) -> Tensor:
        """Along the last axis. It may overwrite `logits`."""

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """Return the last layer's tokens, prefix first, for uint8 pixels of shape (batch, side, side, 3)."""
        return self.run_layers(self.embed_pixels(pixels))

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """In float32: this layer is under 1% of the work, but in 16 bits it would cause most of the error."""
        xp, grid, size = self.namespace, self.architecture.grid_side, self.architecture.patch_size
        patches = pixels[:, : grid * size, : grid * size].reshape(-1, grid, size, grid, size * 3).swapaxes(2, 3)
        patches = xp.asarray(patches.reshape(len(pixels), grid * grid, -1), dtype=xp.float32) / PIXEL_CENTRE - 1
        prefix = [xp.zeros_like(patches[:, :1])] * self.architecture.prefix_count
        return xp.concatenate([*prefix, patches], axis=1) @ self.arrays["patch_projection"] + self.arrays["positions"]

    def encode_words(self, embeddings: Tensor) -> Tensor:
        """Return one vector for each padded sequence of word embeddings."""
        return self.multiply(self.run_layers(embeddings + self.arrays["positions"])[:, -1], "head")

    def run_layers(self, tokens: Tensor) -> Tensor:
        for i in range(self.architecture.layer_count):
            qkv = self.multiply(self.normalise(tokens, f"{i}.attention_norm"), f"{i}.qkv")
            tokens = tokens + self.multiply(self.attend(qkv), f"{i}.mix")
            tokens = self._add_mlp(tokens, str(i))
        return self.normalise(tokens, "final_norm")

    def pool_windows(self, tokens: Tensor, windows: Tensor) -> Tensor:
        """Return SigLIP's attention pooling of each window, shape (batch, windows, width).

        `windows` has shape (windows, tokens), with 1 where the token lies in the window and 0 elsewhere.
        """
        logits = self.multiply(tokens, "pool.logits").swapaxes(1, 2)[:, :, None] + (1 - windows) * EXCLUDED_LOGIT
        values = self.multiply(tokens, "pool.values").reshape(*tokens.shape[:2], self.architecture.head_count, -1)
        pooled = self.apply_softmax(logits) @ self.namespace.asarray(values.swapaxes(1, 2), dtype=logits.dtype)
        pooled = self.multiply(pooled.swapaxes(1, 2).reshape(len(tokens), len(windows), -1), "pool.mix")
        return self._add_mlp(self.namespace.asarray(pooled, dtype=tokens.dtype), "pool")

    def _add_mlp(self, tokens: Tensor, name: str) -> Tensor:
        hidden = self.multiply(self.normalise(tokens, f"{name}.mlp_norm"), f"{name}.expand")
        if self.architecture.is_gated:
            half = hidden.shape[-1] // 2
            hidden = self.activate(hidden[..., :half]) * hidden[..., half:]
        else:
            hidden = self.activate(hidden)
        return tokens + self.multiply(hidden, f"{name}.contract")
