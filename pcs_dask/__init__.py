"""Out-of-core, distributed image annotation with Product Compressive Sampling.

Names load on first use, so that the command line and the workers import only what they need.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "FisherEncoder": "estimators.fisher_encoder",
    "PCS": "estimators.pcs",
    "OneVsAllSVM": "estimators.svm",
    "SRC": "estimators.exemplars",
    "SSPIC": "estimators.exemplars",
    "estimate_sparsity": "api",
    "average_precision": "api",
    "open_store": "api",
    "load_model": "api",
    "read_labels": "api",
    "Job": "options.job",
    "Comparison": "options.studies",
    "InputError": "errors",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pcs_dask' has no attribute {name!r}")
    return getattr(import_module(f"pcs_dask.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
