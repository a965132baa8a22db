"""The steps that a GPU applies to its feature vectors, so that only codes leave the device."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pcs_dask.fitted import FittedStep
from pcs_dask.steps.features.networks.forward import Runtime


class _Pcs:
    """`kernels.pcs.project` on the device."""

    def __init__(self, runtime: Runtime, step: FittedStep) -> None:
        self._blocks, (height, self._length) = step.parameters["blocks"], step.arrays["matrix"].shape
        is_kept = np.ones((self._blocks, height), bool)
        is_kept[step.width % self._blocks or self._blocks :, -1] = False
        self._order, self._matrix, self._kept = map(
            runtime.from_numpy, (step.arrays["order"].astype(np.int64), step.arrays["matrix"], np.flatnonzero(is_kept))
        )

    def __call__(self, rows: Tensor) -> Tensor:
        padded = functional.pad(rows[:, self._order], (0, self._length * self._blocks - len(self._order)))
        return (padded.unflatten(1, (self._length, self._blocks)).transpose(1, 2) @ self._matrix.T).flatten(1)[
            :, self._kept
        ]


class _Pca:
    def __init__(self, runtime: Runtime, step: FittedStep) -> None:
        self._mean, self._scales, self._matrix = (
            runtime.from_numpy(step.arrays[name]) for name in ("mean", "scales", "matrix")
        )

    def __call__(self, rows: Tensor) -> Tensor:
        return ((rows - self._mean) * self._scales) @ self._matrix.T


class _Quantiser:
    """`kernels.codes.encode` on the device."""

    def __init__(self, runtime: Runtime, step: FittedStep) -> None:
        self._bits, self._step_in_deviations = step.parameters["bits"], step.parameters["step"]
        self._centre = runtime.from_numpy(step.arrays["centre"])
        self._shifts = runtime.from_numpy(np.arange(0, 8, self._bits, dtype=np.uint8))

    def __call__(self, rows: Tensor) -> Tensor:
        centred = rows - self._centre
        steps = self._step_in_deviations * centred.square().mean(1, keepdim=True).sqrt()
        levels = (centred / steps.clip(min=1e-30) + 2 ** (self._bits - 1)).clip(0, 2**self._bits - 1).to(torch.uint8)
        levels = functional.pad(levels, (0, -len(self._centre) % len(self._shifts))).unflatten(
            1, (-1, len(self._shifts))
        )
        return torch.cat([steps.view(torch.uint8), (levels << self._shifts).sum(2, dtype=torch.uint8)], 1)


DEVICE_STEPS: dict[str, Callable[[Runtime, FittedStep], Callable[[Tensor], Tensor]]] = {
    "pcs": _Pcs,
    "pca": _Pca,
    "codes": _Quantiser,
}
"""The kinds of step that can run on the device."""
