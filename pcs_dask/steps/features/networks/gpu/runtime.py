"""The runtime for GPUs."""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pcs_dask.arrays import Array
from pcs_dask.errors import RunError
from pcs_dask.steps.features.networks.forward import Runtime
from pcs_dask.steps.features.networks.gpu.batching import Batcher, Tensors
from pcs_dask.steps.features.networks.towers import Architecture, NamedArrays

DEVICE = "cuda"


class TorchRuntime(Runtime):
    """Matrix products are in float16, which is as fast as bfloat16 and has three more bits; the rest is in float32."""

    namespace = torch

    def __init__(self, architecture: Architecture, arrays: NamedArrays, product_bits: int) -> None:
        self._device, self._lock = torch.device(DEVICE), threading.Lock()
        self._dtype = torch.float16 if product_bits == 16 else torch.float32
        try:
            tensors = {
                name: self.from_numpy(array).to(self._dtype if name.endswith((".weight", ".bias")) else torch.float32)
                for name, array in arrays
            }
        except torch.OutOfMemoryError:
            raise RunError(
                "the GPU has no memory for the network's weights. Free some, or pass --device cpu."
            ) from None
        super().__init__(architecture, tensors)

    def from_numpy(self, array: Array) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self._device)

    def create_batch_function(self, function: Callable[[Tensor], Tensors]) -> Batcher:
        return Batcher(function, self._device, self._lock)

    def multiply(self, tokens: Tensor, name: str) -> Tensor:
        return functional.linear(tokens.to(self._dtype), self.arrays[f"{name}.weight"], self.arrays[f"{name}.bias"])

    def normalise(self, tokens: Tensor, name: str) -> Tensor:
        gain, offset = self.arrays[f"{name}.gain"], self.arrays[f"{name}.offset"]
        return functional.layer_norm(tokens, gain.shape, gain, offset, self.architecture.epsilon)

    def activate(self, tokens: Tensor) -> Tensor:
        if (activation := self.architecture.activation) == "silu":
            return functional.silu(tokens)
        return functional.gelu(tokens, approximate="none" if activation == "gelu" else "tanh")

    def attend(self, qkv: Tensor) -> Tensor:
        queries, keys, values = qkv.unflatten(2, (3, self.architecture.head_count, -1)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(queries, keys, values, scale=1).transpose(1, 2).flatten(2)

    def apply_softmax(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)
