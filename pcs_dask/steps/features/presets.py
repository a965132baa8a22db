"""The SIFT variants that `--features` names. Stores keep the parameters, so these may change between releases."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from pcs_dask.steps.features.descriptors import DenseSift


@dataclass(frozen=True)
class FisherParameters:
    descriptor: dict[str, Any]
    """`kind`, and the parameters of that describer."""
    pca_dims: int | None = 80
    gaussians: int = 256
    regions: Sequence[Sequence[int]] = ((1, 1), (3, 1), (2, 2))
    power: float = 0.5
    gaussian_power: float = 1.0
    min_posterior: float = 1e-4
    summary_weight: float = 0.0
    """Only for version 1's "patch-tokens"."""
    sampled_images: int = 512

    @property
    def describer(self) -> DenseSift:
        return DenseSift(**{name: value for name, value in self.descriptor.items() if name != "kind"})

    @property
    def width(self) -> int:
        describer = self.describer
        regions = sum(rows * columns for rows, columns in self.regions)
        return regions * 2 * self.gaussians * (self.pca_dims or describer.dims)


PAPER_SIFT = DenseSift(step=3, root=False, keep_flat=True, max_height=480, max_width=4096)
GREY_SIFT = DenseSift(
    step=4, root=True, keep_flat=False, max_height=512, max_width=512, bin_sizes=(4, 6, 8, 12), blur_per_bin=1 / 9
)
COLOUR_SIFT = replace(GREY_SIFT, colour_weights=(0.25, 1.0, 1.0))


def _create_sift_parameters(describer: DenseSift, power: float, gaussian_power: float) -> FisherParameters:
    return FisherParameters({"kind": "sift", **asdict(describer)}, power=power, gaussian_power=gaussian_power)


PRESETS = {
    "sift": _create_sift_parameters(COLOUR_SIFT, power=0.7, gaussian_power=0.25),
    "sift-grey": _create_sift_parameters(GREY_SIFT, power=0.7, gaussian_power=0.25),
    "sift-paper": _create_sift_parameters(PAPER_SIFT, power=0.5, gaussian_power=1.0),
}
