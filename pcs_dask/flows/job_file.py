"""Job files: TOML whose keys are the options of `run`."""

import tomllib
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pcs_dask.errors import InputError
from pcs_dask.options.base import describe_validation_error
from pcs_dask.options.conflicts import validate_given_options
from pcs_dask.options.job import Job
from pcs_dask.sources.text_files import read_text
from pcs_dask.storage.location import Location

PATHS = ("source", "dir", "ids", "like", "scratch", "performance_report", "cluster")
QUANTITIES = ("memory", "bytes", "wait")


@dataclass(frozen=True)
class JobFile:
    source: str | None
    dir: str | None
    job: Job


def read_job_file(location: Location) -> JobFile:
    """Relative paths count from the file, so that a job means the same from any working directory."""
    try:
        table = tomllib.loads(read_text(location))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{location} is not valid TOML: {error}. Windows paths go in 'single quotes'.") from None
    types = {field.name: field.type for field in fields(Job)}
    names = {name.lower(): name for name in ("source", "dir", *types)}
    values: dict[str, Any] = {}
    for key, value in table.items():
        if (name := (names | {"directory": "dir"}).get(key.lower().replace("-", "_"))) is None:
            hint = "".join(f" Did you mean {close!r}?" for close in get_close_matches(key, names, 1))
            raise InputError(f"{location} has the key {key!r}, which is not an option of `pcs-dask run`.{hint}")
        if isinstance(value, bool) and "bool" not in str(types.get(name)):
            raise InputError(f"in {location}, {key} takes a value, not true or false.")
        if name == "accept_model":
            raise InputError(f"{location} has {key}, which would turn validation off. Pass --accept-model to one run.")
        if name in values:
            raise InputError(f"{location} gives {name!r} twice.")
        values[name] = str(value) if name in QUANTITIES else value
    if isinstance(values.get("cluster"), dict):
        values["cluster"] = location.url
    for name in values.keys() & PATHS:
        values[name] = _resolve_path(values[name], location)
    if values.get("concepts", "none") != "none":
        values["concepts"] = _resolve_path(values["concepts"], location)
    if (labels := values.get("labels")) is not None:
        listed = labels if isinstance(labels, list) else [labels]
        values["labels"] = [path if path == "none" else _resolve_path(path, location) for path in listed]
    if (exports := values.get("export")) is not None:
        values["export"] = [
            _resolve_path(path, location) for path in (exports if isinstance(exports, list) else [exports])
        ]
    source, directory = values.pop("source", None), values.pop("dir", None)
    try:
        job = TypeAdapter(Job).validate_python(values)
    except ValidationError as error:
        problem = describe_validation_error(str(next(iter(error.errors()[0]["loc"]), "")), error)
        raise InputError(f"in {location}, {problem}") from None
    validate_given_options(job)
    return JobFile(source, directory, job)


def read_whole_job(location: Location) -> tuple[str, str, Job]:
    file = read_job_file(location)
    if file.source is None or file.dir is None:
        raise InputError(f"{location} needs the keys `source` and `dir`.")
    return file.source, file.dir, file.job


def _resolve_path(path: Any, file: Location) -> str:
    if not isinstance(path, str) or not path.strip():
        raise InputError(f"{file} has {path!r} where a path in quotes belongs.")
    is_absolute = "://" in path or path.startswith(("/", "~")) or path[1:2] == ":"
    return Location.from_path(path if is_absolute else (file.parent / path).url).url
