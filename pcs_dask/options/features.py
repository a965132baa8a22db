"""How images become vectors."""

from dataclasses import dataclass
from typing import Literal

from pcs_dask.options.base import Count, ImageSize, Options


@dataclass(frozen=True, kw_only=True)
class Features(Options):
    features: str | None = None
    """How to describe an image: sift, sift-grey, sift-paper, siglip2, dinov2 or pixels. Default: sift."""
    gaussians: Count | None = None
    """Gaussians in the mixture. Default: 256, or 16 for a network."""
    network: str | None = None
    """For siglip2 or dinov2, a name on Hugging Face or a directory. Default: SigLIP 2 base, or DINOv2 small."""
    size: ImageSize | None = None
    """For pixels, HEIGHTxWIDTH. Default: the first training image's, scaled down to at most 2,048 pixels."""
    lighting: Literal["none", "tan-triggs"] | None = None
    """For pixels, how to normalise the lighting. Default: none."""
