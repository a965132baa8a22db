"""The options of `compare` and `poster`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge

from pcs_dask.options.base import Count, Fraction, Options


@dataclass(frozen=True, kw_only=True)
class Comparison(Options):
    methods: list[str] | None = None
    """Some of pcs, codes, pca-codes, cs, rfs, sparse-rp, countsketch, pq and pca. Default: all."""
    dims: list[int] | None = None
    """The reduced sizes to try. Default: a quarter of the width, a sixteenth, and so on."""
    seeds: Count | None = None
    """How many seeds each random method gets. Default: 3."""
    rows: Annotated[int, Ge(4)] | None = None
    """Take a sample of at most this many rows of each split. Default: 6,000."""
    max_loss: Fraction = 0.01
    """Recommend the smallest setting that loses at most this much mAP (0 to 1) on training folds. Default: 0.01."""
    quick: bool = False
    """A small grid with one seed, on 300 rows of each split."""


@dataclass(frozen=True, kw_only=True)
class Poster(Options):
    per_class: list[int] | None = None
    """Training images of each class. Default: 5 10 20 32 for faces, 5 10 15 for objects, as far as there are images."""
    splits: Count = 5
    """Seeded splits to take the mean over. Default: 5."""
    methods: list[str] | None = None
    """Some of SSPIC, SRC, Eigen-NS, Eigen-SVM, Fisher-NS, Fisher-SVM and SVM. Default: all."""
    experiments: list[Literal["sizes", "lighting", "disguise"]] | None = None
    """Default: all that the data allows."""
