"""Options that cannot take effect together with another one."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from pcs_dask.errors import InputError
from pcs_dask.options.base import format_flag

if TYPE_CHECKING:
    from pcs_dask.options.job import Job

TRAINING_OPTIONS = ("classifier", "C", "loss", "class_weight", "centre", "epsilon", "occlusion", "reject")
LABEL_TABLE_OPTIONS = ("id_column", "label_column", "sheet", "tag_separator", "encoding")
FEATURES_WITHOUT_NETWORK = ("sift", "sift-grey", "sift-paper", "pixels")


def validate_option_combinations(job: Job) -> None:
    """Check the combinations that are wrong even if one of the options was remembered from an earlier run."""
    if job.labels and "none" in job.labels and len(set(job.labels)) > 1:
        file = next(path for path in job.labels if path != "none")
        raise InputError(
            f"--labels none means no labels, so it does not go with --labels {file}. Pass one of them; "
            "a file named none is written ./none."
        )
    if job.dims not in (None, "auto") and job.bytes is not None:
        raise InputError(f"--bytes chooses the dimensions, so leave out --dims {job.dims}, or --bytes.")
    if _is_unreduced(job):
        _validate_absent(job, ["blocks"], "--dims none", "the vectors are not projected")
    if job.scheduler:
        _validate_absent(job, ["cluster", "workers"], "--scheduler", "that cluster is running already")
    if job.cluster:
        _validate_absent(job, ["workers"], "--cluster", "the file's `scale` or `adapt` sets the number of workers")
    if job.features in FEATURES_WITHOUT_NETWORK:
        names = ["network", "device"] if job.device == "cuda" else ["network"]
        _validate_absent(job, names, f"--features {job.features}", "those features use no network")


def validate_given_options(job: Job) -> None:
    """Check the combinations that are wrong only if the user gave both: a remembered option may be left unused."""
    if job.labels == ["none"]:
        _validate_absent(job, LABEL_TABLE_OPTIONS, "--labels none", "no label table is read")
    if job.labels == ["none"] and job.concepts in (None, "none"):
        _validate_absent(job, [*TRAINING_OPTIONS, "test"], "--labels none", "no model is trained")
    if _is_unreduced(job) and job.keep_features is False:
        raise InputError("--no-keep-features does not go with --dims none: the features would be the only vectors.")


def _is_unreduced(job: Job) -> bool:
    """Codes are made from a rotation of the vectors, so `--bits` keeps the projection."""
    return job.dims == "none" and job.bits in (None, 32)


def _validate_absent(job: Job, names: Iterable[str], other_option: str, reason: str) -> None:
    for name in names:
        if getattr(job, name) is not None:
            raise InputError(f"{format_flag(name)} does not go with {other_option}: {reason}. Leave out one of them.")
