"""The runtimes for processors: int16 kernels on x86-64, and BLAS in float32 elsewhere and for version 1 steps."""

from __future__ import annotations

import numpy as np

from pcs_dask.arrays import Array, Floats
from pcs_dask.kernels.features import int16_product, transformer
from pcs_dask.steps.features.networks.forward import BatchFunction, Runtime
from pcs_dask.steps.features.networks.towers import NamedArrays


class Float32Runtime(Runtime):
    namespace = np
    format_name = "float32"

    @classmethod
    def pack_arrays(cls, arrays: NamedArrays) -> NamedArrays:
        return arrays

    def from_numpy(self, array: Array) -> Array:
        return array

    def create_batch_function(self, function: BatchFunction) -> BatchFunction:
        """One image at a time: its activations stay in cache, and its result does not depend on its batch."""
        return lambda pixels: tuple(map(np.concatenate, zip(*map(function, pixels[:, None]), strict=True)))

    def multiply(self, tokens: Floats, name: str) -> Floats:
        product = _flatten(tokens) @ self.arrays[f"{name}.weight"].T
        product += self.arrays[f"{name}.bias"]
        return product.reshape(*tokens.shape[:-1], -1)

    def normalise(self, tokens: Floats, name: str) -> Floats:
        gain, offset = self.arrays[f"{name}.gain"], self.arrays[f"{name}.offset"]
        out = np.empty(tokens.shape, np.float32)
        transformer.normalise_rows(_flatten(tokens), gain, offset, self.architecture.epsilon, _flatten(out))
        return out

    def activate(self, tokens: Floats) -> Floats:
        coefficients = tuple(map(np.float32, transformer.SIGMOID_COEFFICIENTS[self.architecture.activation]))
        transformer.activate_rows(rows := _flatten(tokens), coefficients)
        return rows.reshape(tokens.shape)

    def attend(self, qkv: Floats) -> Floats:
        queries, keys, values = qkv.reshape(*qkv.shape[:2], 3, self.architecture.head_count, -1).transpose(
            2, 0, 3, 1, 4
        )
        mixed = self.apply_softmax(queries @ keys.swapaxes(2, 3)) @ values
        return mixed.swapaxes(1, 2).reshape(*qkv.shape[:2], -1)

    def apply_softmax(self, logits: Floats) -> Floats:
        transformer.apply_softmax(rows := _flatten(logits))
        return rows.reshape(logits.shape)


class Int16Runtime(Float32Runtime):
    """The layers' matrix products are in int16; the rest is in float32."""

    format_name = "int16"

    @classmethod
    def pack_arrays(cls, arrays: NamedArrays) -> NamedArrays:
        for name, array in arrays:
            if not name.endswith(".weight"):
                yield name, array
                continue
            bias_name, bias = next(arrays)
            yield bias_name, bias
            for field, values in int16_product.pack_matrix(array, bias)._asdict().items():
                yield f"{name}.{field}", values

    def multiply(self, tokens: Floats, name: str) -> Floats:
        fields = int16_product.PackedMatrix._fields
        matrix = int16_product.PackedMatrix(*(self.arrays[f"{name}.weight.{field}"] for field in fields))
        product = int16_product.multiply(_flatten(tokens), matrix)[:, : len(self.arrays[f"{name}.bias"])]
        return product.reshape(*tokens.shape[:-1], -1)

    def attend(self, qkv: Floats) -> Floats:
        mixed = np.empty((*qkv.shape[:2], self.architecture.width), np.float32)
        for tokens, out in zip(qkv, mixed, strict=True):
            transformer.attend_int16(_flatten(tokens), self.architecture.head_count, out)
        return mixed


def _flatten(tokens: Floats) -> Floats:
    return np.ascontiguousarray(tokens).reshape(-1, tokens.shape[-1])
