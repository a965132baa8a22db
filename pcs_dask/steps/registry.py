"""Step classes by name. A class is imported when it is first used, so that commands and workers start quickly."""

from pkgutil import resolve_name

from pcs_dask.errors import InputError
from pcs_dask.steps.base import Step

ENTRY_POINT_GROUP = "pcs_dask.steps"
"""Other packages register their steps here."""

STEPS = {
    "--features": {
        "sift": "features.fisher:FisherStep",
        "sift-grey": "features.fisher:FisherStep",
        "sift-paper": "features.fisher:FisherStep",
        "dinov2": "features.networks.step:NetworkStep",
        "siglip2": "features.networks.step:NetworkStep",
        "pixels": "features.pixels:PixelsStep",
    },
    "--projection": {"pcs": "projections.pcs:PcsStep", "pca": "projections.pca:PcaStep"},
    "--classifier": {
        "svm": "classifiers.svm:SvmStep",
        "src": "classifiers.src:SrcStep",
        "sspic": "classifiers.sspic:SspicStep",
    },
    "other kinds": {
        "names": "classifiers.names:NamesStep",
        "fisher": "features.fisher:FisherStep",
        "network": "features.networks.step:NetworkStep",
        "codes": "projections.codes:CodesStep",
    },
}


def get_stored_step_class(kind: str) -> type[Step]:
    if step_class := _find_class(kind):
        return step_class
    raise InputError(f"this pcs-dask does not know the step {kind!r}. Upgrade it, or install the package that adds it.")


def get_selected_step_class[S: Step](flag: str, name: str, base: type[S]) -> type[S]:
    """Return the class that the value `name` of the option `flag` selects."""
    step_class = None if name in STEPS["other kinds"] else _find_class(name)
    if not (step_class and issubclass(step_class, base)):
        raise InputError(f"{flag} takes {', '.join(STEPS[flag])}; not {name!r}.")
    return step_class


def _find_class(name: str) -> type[Step] | None:
    for group in STEPS.values():
        if name in group:
            return resolve_name(f"{__package__}.{group[name]}")
    from importlib.metadata import entry_points

    return next((entry.load() for entry in entry_points(group=ENTRY_POINT_GROUP, name=name)), None)
