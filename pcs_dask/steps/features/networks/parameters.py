"""The stored parameters of a "network" step, and what `--features dinov2` and `siglip2` stand for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pcs_dask.errors import InputError
from pcs_dask.kernels import codes
from pcs_dask.kernels.features import int16_product
from pcs_dask.steps.features.networks.checkpoint import Checkpoint
from pcs_dask.steps.features.networks.towers import Architecture
from pcs_dask.text import MIB

DEFAULT_NETWORKS = {"dinov2": "facebook/dinov2-small", "siglip2": "google/siglip2-base-patch16-224"}
PRESETS: dict[str, dict[str, Any]] = {
    "dinov2": {"resampling": "bicubic", "temperature": 4.0, "summary_weight": 0.5},
    "siglip2": {"resampling": "bilinear", "temperature": 30.0, "summary_weight": 0.75},
}
CUDA_HOST_BYTES = 256 * MIB
"""A thread's share of PyTorch and the CUDA libraries, which take about 2 GB in a worker of 8 threads or more."""
MAX_KEPT_TOKEN_BYTES = 80 * MIB
WINDOWS_PER_SIDE = 3
WINDOW_SHARE = 3 / 7
"""Of the image's side: 6 of 14 patches."""


@dataclass(frozen=True, kw_only=True)
class NetworkParameters:
    network: str
    """A name on Hugging Face, or an absolute directory."""
    revision: str | None = None
    files_digest: str | None = None
    tensor_digest: str | None = None
    """Version 1's identity, instead of `revision` and `files_digest`."""
    dims: int
    weight_count: int
    resampling: str
    product_bits: int = 16
    """The least precision of the operands of the network's matrix products."""
    gaussians: int = 16
    temperature: float
    """Divides the log-posteriors. At 1, tokens of hundreds of values nearly always belong to one Gaussian."""
    min_posterior: float = 1e-4
    power: float = 0.5
    gaussian_power: float = 0.5
    summary_weight: float
    sampled_images: int = 128
    windows: Sequence[Sequence[int]] = ()
    """Top, left and side of each window that has an embedding, in patches."""
    image_bits: int = 4
    window_bits: int = 2
    embedding_bytes: int = 0

    @classmethod
    def from_preset(cls, features: str, network: str | None = None, gaussians: int | None = None) -> NetworkParameters:
        checkpoint = Checkpoint.open(network or DEFAULT_NETWORKS[features])
        architecture = Architecture.from_checkpoint(checkpoint)
        if architecture.family != features:
            raise InputError(
                f"{checkpoint.name} is a {architecture.family} network, not {features}. "
                f"Pass --features {architecture.family}."
            )
        windows = _list_windows(architecture.grid_side) if features == "siglip2" else []
        image_bytes, window_bytes = (
            codes.row_bytes(architecture.width, bits) for bits in (cls.image_bits, cls.window_bits)
        )
        return cls(
            **PRESETS[features],
            network=checkpoint.name,
            gaussians=gaussians or cls.gaussians,
            revision=checkpoint.revision,
            files_digest=checkpoint.compute_digest(),
            dims=architecture.width,
            weight_count=architecture.weight_count,
            windows=windows,
            embedding_bytes=image_bytes + len(windows) * window_bytes if windows else 0,
        )

    @classmethod
    def from_version_1(cls, fisher: dict[str, Any]) -> NetworkParameters:
        """Translate the parameters of a "fisher" step whose descriptor is "patch-tokens"."""
        descriptor = fisher["descriptor"]
        names = ("gaussians", "min_posterior", "power", "gaussian_power", "summary_weight")
        return cls(
            network=descriptor["network"],
            tensor_digest=descriptor["weights_digest"],
            dims=descriptor["dims"],
            weight_count=(13 if descriptor["dims"] <= 768 else 25 if descriptor["dims"] <= 1024 else 41)
            * 12
            * descriptor["dims"] ** 2,
            resampling="bicubic",
            product_bits=32,
            temperature=1.0,
            **{name: fisher[name] for name in names},
        )

    @property
    def width(self) -> int:
        return (2 * self.gaussians + 1) * self.dims

    def estimate_bytes(self, uses_gpu: bool) -> int:
        """Return the host memory that the loaded network takes, with the tokens kept from the fit."""
        if uses_gpu:
            return CUDA_HOST_BYTES
        weight_bytes = 2 if self.product_bits == 16 and int16_product.IS_SUPPORTED else 4
        return weight_bytes * self.weight_count + MAX_KEPT_TOKEN_BYTES

    def open_checkpoint(self) -> Checkpoint:
        """Return the network's files, provided that they are those that the step was fitted with."""
        checkpoint = Checkpoint.open(self.network, self.revision)
        if checkpoint.compute_digest() == self.files_digest or (
            self.tensor_digest and self.tensor_digest in checkpoint.compute_tensor_digests()
        ):
            return checkpoint
        raise InputError(
            f"the weights of {self.network} are not those that these features were fitted on. "
            f"Restore the original files in {checkpoint.directory}, or extract again with --overwrite."
        )


def _list_windows(grid_side: int) -> list[list[int]]:
    side = max(round(WINDOW_SHARE * grid_side), 1)
    starts = [round(i * (grid_side - side) / (WINDOWS_PER_SIDE - 1)) for i in range(WINDOWS_PER_SIDE)]
    return [[top, left, side] for top in starts for left in starts]
