"""Opening a command's input, naming its splits, and getting its vectors."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pcs_dask.engine.reading import make_readable
from pcs_dask.engine.selection import Selection
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.options.base import Options, Settings, get_given_options
from pcs_dask.options.job import Job
from pcs_dask.options.reading import ReadOptions
from pcs_dask.rows import Rows
from pcs_dask.sources.catalog import expand_split
from pcs_dask.sources.directory_names import HELD_OUT_SPLITS
from pcs_dask.sources.opening import open_source
from pcs_dask.sources.source import OpenRequest, Source, map_serially
from pcs_dask.steps.pipeline import decode_rows
from pcs_dask.storage.headers import SourceState
from pcs_dask.storage.location import Location

PATH_OPTIONS = ("ids", "labels", "concepts", "like")


def open_input(
    location: Location, options: ReadOptions, session: Session, previous: SourceState | None = None
) -> Source:
    def map_tasks(*arguments: Any) -> Any:
        # Threads would only contend for the GIL while they list a local tree.
        return (
            session.executor(0, location).map(*arguments)
            if session.is_remote or not location.is_local
            else map_serially(*arguments)
        )

    source = open_source(OpenRequest(location, options, previous, map_tasks))
    for warning in source.warnings:
        session.reporter.warn(warning)
    if count := source.waiting_count:
        session.reporter.warn(f"the last {count:,} rows of {source} are not written yet; they wait for the next run")
    return source


def get_remembered_options(job: Job, *groups: type[Options], names: Iterable[str] = ()) -> Settings:
    """Return the given options of `groups` and `names` to store, with paths that hold from any working directory."""
    options = {name: value for group in groups for name, value in get_given_options(job, group).items()}
    options |= {name: value for name in names if (value := getattr(job, name)) is not None}
    paths = (name for name in PATH_OPTIONS if options.get(name, "none") not in ("none", ["none"]))
    return options | {name: _to_urls(options[name]) for name in paths}


def apply_defaults(job: Job, stored: Settings) -> Job:
    defaults = {name: value for name, value in stored.items() if getattr(job, name) is None}
    return replace(job, **defaults) if defaults else job


def get_split_names(source: Source) -> list[str]:
    """Like the functions below, it needs a source `with_split_counts`."""
    assert source.split_counts is not None
    return sorted(filter(None, source.split_counts))


def count_split_rows(source: Source, split: str) -> int:
    assert source.split_counts is not None
    names = source.split_counts if split == "all" else set(expand_split(split))
    return sum(source.split_counts.get(name, 0) for name in names)


def validate_split(source: Source, split: str) -> int:
    """Return the number of valid rows in `split`; there must be some."""
    names = get_split_names(source)
    for part in split.split(","):
        if part != "all" and not set(names).intersection(expand_split(part)):
            known = f"Its splits are {', '.join(names)}." if names else "It has no splits."
            raise InputError(f"{source} has no split {part!r}. {known}")
    if not (count := count_split_rows(source, split)):
        raise InputError(f"{source} has no usable row in split {split!r}.")
    return count


def choose_training_split(source: Source, requested: str | None) -> str:
    if split := requested or (source.train != "all" and source.train):
        return split
    names = get_split_names(source)
    if split := next((name for name in ("train", "trainval", "training") if name in names), None):
        return split
    if names:
        raise InputError(
            f"{source} has the splits {', '.join(names)} and none called train. Name the one to fit on with --train "
            "(--split for `train`), or apply fitted steps with --like."
        )
    return "all"


def choose_test_split(source: Source, train: str) -> str | None:
    """Return the first usual test split that is not part of the training split."""
    names = [] if train == "all" else get_split_names(source)
    return next((name for name in HELD_OUT_SPLITS if name in names and name not in expand_split(train)), None)


def validate_disjoint_splits(source: Source, train: str, test: str) -> None:
    validate_split(source, test)
    if "all" in (train, test) or set(expand_split(train)) & set(expand_split(test)):
        raise InputError(f"--test {test} shares rows with the training split {train!r}.")


def validate_vectors(source: Source) -> None:
    if source.holds_images:
        raise InputError(f"{source} holds images. `pcs-dask extract` turns them into vectors.")


def get_vectors(selection: Selection, session: Session, often: bool = False) -> Rows:
    """Return the selected vectors as float32. `often` says that they will be read many times, in any order."""
    validate_vectors(selection.source)
    source = make_readable(selection.source, selection.catalog.positions, session, often)
    return decode_rows(source.get_rows(selection.catalog), source.pipeline)


def _to_urls(paths: str | list[str]) -> str | list[str]:
    return Location.from_path(paths).url if isinstance(paths, str) else [Location.from_path(path).url for path in paths]
