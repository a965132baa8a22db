"""Settings are the options that change an output's values. An output keeps those asked for and those that resulted."""

from enum import Enum, auto
from typing import Any

from pcs_dask.errors import ConflictError
from pcs_dask.options.base import Options, Settings, format_flag, get_given_options, parse_sides
from pcs_dask.options.job import Job
from pcs_dask.storage.location import Location
from pcs_dask.text import parse_size

DEFAULTS = {"dims": "auto", "C": "auto", "classifier": "svm", "projection": "pcs"}
REPLACES = {
    "bytes": ("dims", "blocks", "bits"),
    "dims": ("bytes",),
    "features": ("gaussians", "network", "size", "lighting"),
    "classifier": ("C", "loss", "class_weight", "centre", "epsilon", "occlusion", "reject"),
}
"""An option that is given sets these stored ones aside."""


class Overwrite(Enum):
    NEVER = auto()
    ON_CONFLICT = auto()
    ALWAYS = auto()

    @classmethod
    def for_stage(cls, job: Job) -> Overwrite:
        return cls.ALWAYS if job.overwrite else cls.NEVER

    @classmethod
    def for_pipeline(cls, job: Job) -> Overwrite:
        """A command of several stages redoes only those whose settings differ."""
        return cls.ON_CONFLICT if job.overwrite else cls.NEVER


def get_requested_settings(job: Job, *groups: type[Options], **more: Any) -> Settings:
    requested = {name: value for group in groups for name, value in get_given_options(job, group).items()}
    if "bytes" in requested:
        requested["bytes"] = parse_size(requested["bytes"])
    if "size" in requested:
        requested["size"] = "{}x{}".format(*parse_sides(requested["size"]))
    return requested | {name: value for name, value in more.items() if value is not None}


def merge_settings(stored: Settings, requested: Settings) -> Settings:
    """Options left out take the stored values."""
    was = {"classifier": DEFAULTS["classifier"]} | stored
    changed = (option for option, value in requested.items() if value != was.get(option))
    dropped = {name for option in changed for name in REPLACES.get(option, ())}
    return {name: value for name, value in stored.items() if name not in dropped} | requested


def validate_same_settings(
    output: Location, requested: Settings, stored_requested: Settings, resolved: Settings
) -> None:
    differences = []
    for name, value in requested.items():
        was = stored_requested.get(name, DEFAULTS.get(name))
        if value not in (was, resolved.get(name)):
            stored = resolved.get(name, was)
            differences.append(
                f"no {format_flag(name)}, not {value}"
                if stored is None
                else f"{format_flag(name)} {stored}, not {value}"
            )
    if differences:
        raise ConflictError(f"{output} was made with {'; '.join(differences)}.")
