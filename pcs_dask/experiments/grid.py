"""Which trials each of the paper's figures needs, for vectors of a given width."""

from dataclasses import dataclass, replace

from pcs_dask.errors import InputError
from pcs_dask.experiments.reducers import PQ_BITS, REDUCERS, UNREDUCED, Trial
from pcs_dask.options.studies import Comparison
from pcs_dask.steps.projections import pca
from pcs_dask.steps.projections.pcs import get_default_block_count

REGIONS = 8
"""Plain CS also runs on this fraction of a vector, which for Fisher vectors is the whole image's region."""
ZEROS = (0.0, 0.5, 0.75, 0.9, 0.9772, 0.995)
"""The paper's sparsest level is 97.72%."""
CODE_BITS = (1, 2, 4, 8)
MIN_DIMS = 16
PCA_BITS = 4


@dataclass(frozen=True)
class Grid:
    width: int
    train_rows: int
    methods: frozenset[str]
    dims: tuple[int, ...]
    """Ascending."""
    middle: tuple[int, ...]
    """The sizes for the trials that are slow or numerous."""
    quantised: tuple[int, ...]
    """PQ's sizes. It takes minutes for each, and far longer with many sub-quantisers."""
    pca_dims: tuple[int, ...]
    """The sizes for `--projection pca`, which has far fewer dimensions than PCS."""
    seeds: int
    quick: bool

    @classmethod
    def from_options(cls, width: int, train_rows: int, options: Comparison) -> Grid:
        if unknown := sorted(set(options.methods or ()) - REDUCERS.keys()):
            raise InputError(f"--methods has no {unknown[0]!r}; it takes {', '.join(REDUCERS)}.")
        if options.dims and not 1 <= min(options.dims) <= max(options.dims) <= width:
            raise InputError(f"--dims must lie between 1 and the vectors' {width:,} values.")
        quarters = [width // 4**power for power in range(1, 8) if width // 4**power >= MIN_DIMS] or [-(-width // 2)]
        usual = quarters[1:4] if len(quarters) > 4 else quarters[:3]
        dims = sorted(set(options.dims or (usual[-2:] if options.quick else quarters)))
        middle = dims if options.dims else dims[:1] if options.quick else sorted(usual)
        seeds = options.seeds or (1 if options.quick else 3)
        max_pca_dims = min(width, pca.MAX_DIMS, train_rows - 1)
        halves = [size for power in range(1 if options.quick else 5) if (size := max_pca_dims >> power) >= MIN_DIMS]
        pca_dims = sorted(size for size in set(options.dims or halves) if size <= max_pca_dims)
        sizes = tuple(dims), tuple(middle), tuple(middle if options.dims else middle[:2]), tuple(pca_dims)
        return cls(width, train_rows, frozenset(options.methods or REDUCERS), *sizes, seeds, options.quick)

    @property
    def region(self) -> int:
        return -(-self.width // REGIONS)

    def get_unreduced_trial(self, width: int) -> Trial:
        return Trial(UNREDUCED, width, width)

    def list_size_trials(self, method: str, width: int | None = None, bits: int = 32) -> list[Trial]:
        """One method at each of its sizes and seeds. PQ and PCA depend little on a seed, and get one."""
        width, dims, seeds = width or self.width, self.dims, self.seeds
        if method not in self.methods:
            return []
        if method == "pq":
            dims, seeds, bits = self.quantised, 1, min(PQ_BITS, self.train_rows.bit_length() - 1)
        elif method == "pca":
            dims, seeds = tuple(size for size in dims if size < self.train_rows)[-3:], 1
        elif method == "pca-codes":
            dims, seeds, bits = self.pca_dims, 1, PCA_BITS
        elif method == "sparse-rp":
            dims = self.middle
        elif method == "codes":
            dims = tuple(size for size in dims if size >= self.middle[0])
        return [
            Trial(
                method,
                width,
                size,
                bits,
                {"cs": 1, "pcs": get_default_block_count(size), "codes": get_default_block_count(size)}.get(method),
                seed=seed,
            )
            for size in dims
            if size <= width
            for seed in range(seeds)
        ]

    def list_code_trials(self) -> list[Trial]:
        return [
            trial for bits in CODE_BITS for trial in self.list_size_trials("codes", bits=bits)
        ] + self.list_size_trials("pca-codes")

    def list_block_trials(self) -> list[Trial]:
        """Figure 3."""
        dims = self.middle[-1]
        counts = sorted({*(4**power for power in range(16) if 4**power < dims), dims})[-3 if self.quick else 0 :]
        return [
            replace(trial, blocks=count)
            for count in counts
            for trial in self.list_size_trials("pcs")
            if trial.dims == dims
        ]

    def list_sparsity_trials(self, method: str, zeros: float) -> list[Trial]:
        """Figure 5, with the first seed."""
        trials = self.list_size_trials(method) if {"pcs", "rfs"} <= self.methods else []
        return [replace(trial, zeros=zeros) for trial in trials if trial.dims in self.middle and not trial.seed]

    def group_trials(self) -> dict[str, list[Trial]]:
        """Return every trial, under the name of the flow's task that runs it."""
        region = [
            self.get_unreduced_trial(self.region),
            *self.list_size_trials("pcs", self.region),
            *self.list_size_trials("cs", self.region),
        ]
        baselines = ("pq", "pca", "sparse-rp", "countsketch", "rfs")
        return {
            "sizes": [
                self.get_unreduced_trial(self.width),
                *self.list_size_trials("pcs"),
                *self.list_size_trials("cs"),
            ],
            "codes": self.list_code_trials(),
            "baselines": [trial for method in baselines for trial in self.list_size_trials(method)],
            "blocks": self.list_block_trials(),
            "one-region": region if "cs" in self.methods else [],
            "sparsity": [
                t for zeros in ZEROS for method in ("pcs", "rfs") for t in self.list_sparsity_trials(method, zeros)
            ],
        }
