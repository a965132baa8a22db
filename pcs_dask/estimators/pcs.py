"""Product Compressive Sampling as a scikit-learn transformer."""

from functools import partial
from typing import Any, Self

from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from pcs_dask.errors import InputError
from pcs_dask.estimators.data import apply_rows, is_chunked, start_local_threads, to_rows
from pcs_dask.estimators.validation import draw_seed, validate_count, validate_matrix
from pcs_dask.kernels.pcs import project
from pcs_dask.steps.projections.pcs import choose_blocks, fit_projection
from pcs_dask.steps.projections.recovery import Recovery
from pcs_dask.steps.statistics import compute_statistics, summarise_sparsity


class PCS(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Reduce wide vectors by projecting interleaved blocks with one small orthonormal matrix.

    Parameters
    ----------
    n_components : int or None
        Values in a reduced vector. None chooses from the sparsity; narrow or dense vectors then keep their width.
    n_blocks : int or None
        1 is plain compressive sampling. None gives the matrix about 40 rows.
    random_state : int, RandomState or None
    n_jobs : int or None
        Threads. None uses every core.

    Attributes
    ----------
    permutation_ : the coordinates in ascending order of their training mean. Block i is permutation_[i::n_blocks_].
    components_ : the matrix D that all blocks share.
    n_components_, n_blocks_ : the sizes in use.
    """

    def __init__(
        self,
        n_components: int | None = None,
        n_blocks: int | None = None,
        random_state: Any = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.n_blocks = n_blocks
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: Any, y: Any = None) -> Self:  # noqa: ARG002
        validate_count("n_components", self.n_components)
        validate_count("n_blocks", self.n_blocks)
        rows = to_rows(validate_matrix(self, X, reset=True))
        with start_local_threads(self.n_jobs) as executor:
            total = compute_statistics(rows, executor, "mean", sort=self.n_components is None)
            dims = int(self.n_components or summarise_sparsity(total).dims)
            # At its own width a vector is best left exactly as it is: blocks of one value, and D = [[1]].
            unreduced = self.n_components is None and dims == rows.width
            blocks = choose_blocks(rows.width, dims, dims if unreduced else self.n_blocks, executor.memory_bytes)
            step = fit_projection(total.mean * (not unreduced), dims, blocks, draw_seed(self.random_state))
        self.permutation_, matrix = step.arrays["order"], step.arrays["matrix"]
        self.components_ = abs(matrix) if unreduced else matrix
        self.n_components_ = self._n_features_out = dims
        self.n_blocks_ = blocks
        return self

    def transform(self, X: Any) -> Any:
        check_is_fitted(self)
        function = partial(
            project, order=self.permutation_, matrix=self.components_, blocks=self.n_blocks_, m=self.n_components_
        )
        return apply_rows(function, validate_matrix(self, X, reset=False), self.n_components_, self.n_jobs)

    def inverse_transform(self, X: Any, approximate: bool = False) -> Any:
        """Rebuild sparse vectors from their projections, as the ones of least l1 norm in each block.

        A block with too many non-zeros cannot be rebuilt. That is an error, which names an `n_blocks` that would do;
        with `approximate`, the block gets that least l1 fit all the same.
        """
        check_is_fitted(self)
        X = X if is_chunked(X) else check_array(X, ensure_all_finite=False)
        if X.shape[1:] != (self.n_components_,):
            raise InputError(f"expected projections of {self.n_components_:,} values, not shape {X.shape}.")
        recovery = Recovery(self.permutation_, self.components_, self.n_blocks_, self.n_components_, approximate)
        return apply_rows(recovery, X, self.n_features_in_, self.n_jobs, 64 * self.n_features_in_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        tags.input_tags.sparse = True
        return tags
