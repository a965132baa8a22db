"""What a run starts from: its remembered options, its source and labels, and which stores it keeps."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from pcs_dask.digests import digest
from pcs_dask.engine.session import Session
from pcs_dask.errors import ConflictError, InputError
from pcs_dask.labels.files import read_label_file, read_label_files
from pcs_dask.labels.model import LabelKind, Labels
from pcs_dask.options.job import Job
from pcs_dask.options.labels import LabelOptions
from pcs_dask.sources.source import Source
from pcs_dask.stages.continuity import get_content_version
from pcs_dask.stages.inputs import apply_defaults, open_input
from pcs_dask.stages.like import read_like_model
from pcs_dask.stages.models.names import (
    TEXT_ALIGNED_FEATURES,
    Descriptions,
    is_answer_table,
    make_unaligned_error,
    read_descriptions,
)
from pcs_dask.stages.stores import find_binding_store
from pcs_dask.storage.headers import SourceState
from pcs_dask.storage.location import Location
from pcs_dask.storage.models import SavedModel
from pcs_dask.storage.outputs.index_only import IndexOnlyOutput
from pcs_dask.storage.outputs.store import Store
from pcs_dask.storage.records import CorruptionError
from pcs_dask.storage.run_directory import RunDirectory, RunState, SplitTable


@dataclass(frozen=True)
class RunInputs:
    directory: RunDirectory
    state: RunState
    job: Job
    """With the remembered options."""
    session: Session
    source: Source
    files: list[Labels]
    """The label files, and last the review answers."""
    route: list[str]
    """The stages that write stores."""
    like: SavedModel | None
    is_writable: bool
    splits: SplitTable
    descriptions: Descriptions | None = None
    """What --concepts names."""

    @property
    def answer_files(self) -> list[Labels]:
        """Tables of pairs count as review answers, unless they are the labels that the user started with."""
        own = [file for file in self.files if file.origin == str(self.directory.answers)]
        others = [file for file in self.files if file not in own]
        first = [file for file in others[:1] if self.descriptions and is_answer_table(file)]
        return own + first + [file for file in others[1:] if file.kind is LabelKind.PAIRS]

    @property
    def holds_out(self) -> bool:
        """Whether the run chooses the splits."""
        return not (self.like or self.source.state.declares_splits or any(file.splits for file in self.files))

    @cached_property
    def digest(self) -> str:
        """Of the source's version, the labels and the concepts."""
        labels = (digest(file.ids, file.concepts, *file.matrix.to_arrays().values()) for file in self.files)
        like = self.like and self.like.pipeline.lineage
        return digest(get_content_version(self.source.partitions), *labels, repr(self.descriptions), like)

    @property
    def is_unchanged(self) -> bool:
        """Whether the last success had the same inputs, so that this run will find little or nothing to do."""
        return self.state.totals.get("inputs") == self.digest and not (self.job.overwrite or self.job.accept_model)

    @property
    def is_first(self) -> bool:
        return self.state.source is None


def open_inputs(
    location: Location, directory: RunDirectory, job: Job, session: Session, is_writable: bool
) -> RunInputs:
    state = RunState()
    with suppress(*[CorruptionError] * job.overwrite):
        state = directory.read_state()
    job = apply_defaults(job, state.options | (state.rejected_options if job.accept_model else {}))
    descriptions = read_descriptions(job)
    try:
        source = open_input(location, job, session, _find_source_state(directory))
    except ConflictError, CorruptionError:
        if not job.overwrite:
            raise
        source = open_input(location, job, session)
    files = read_label_files(job, source.collection, session.reporter)
    if (job.labels != ["none"] or descriptions) and directory.answers.name in directory.location.list_names():
        answers = read_label_file(directory.answers, LabelOptions(missing_values=""), session.reporter, files)
        files += [answers] if answers.concepts else []
    like = read_like_model(Location.from_path(job.like), source, job) if job.like else None
    job = _require_text_aligned_features(directory, source, job) if descriptions else job
    route = _choose_route(directory, state, source, job, like)
    if not (route or files or descriptions or like or "train" in directory.list_started_outputs()):
        raise InputError("with --dims none and no labels there is nothing to do. Pass --labels.")
    return RunInputs(
        directory,
        state,
        job,
        session,
        source,
        files,
        route,
        like,
        is_writable,
        directory.read_splits(state),
        descriptions,
    )


def _require_text_aligned_features(directory: RunDirectory, source: Source, job: Job) -> Job:
    """Return `job` with the features that --concepts implies for a new output, or refuse before any row is read."""
    if not source.holds_images:
        if not source.pipeline.embedding_bytes:
            raise make_unaligned_error(source)
        return job
    if job.features not in (None, TEXT_ALIGNED_FEATURES):
        raise make_unaligned_error(f"--features {job.features}")
    store = None
    with suppress(*[CorruptionError] * job.overwrite):
        store = _find_first_store(directory)
    if store and store.header.embedding_bytes:
        return job
    if store and not (job.overwrite and job.features):
        raise make_unaligned_error(store.location)
    return replace(job, features=TEXT_ALIGNED_FEATURES)


def _find_first_store(directory: RunDirectory) -> Store | None:
    return next(
        filter(None, (find_binding_store(directory.get_output(stage)) for stage in ("extract", "reduce"))), None
    )


def _find_source_state(directory: RunDirectory) -> SourceState | None:
    """Return what the first output remembers of the source."""
    output = _find_first_store(directory) or IndexOnlyOutput.find(directory.get_output("index"))
    return output.header.source if output and output.is_published else None


def _choose_route(
    directory: RunDirectory, state: RunState, source: Source, job: Job, like: SavedModel | None
) -> list[str]:
    """Whether there is a reduction at all is a setting of the directory."""
    was, is_sized = state.route, job.dims is not None or job.bytes is not None or job.bits is not None
    if like:
        reduces = len(like.inputs.steps) > len(source.pipeline.steps) + source.holds_images
    else:
        reduces = (job.dims != "none" or (job.bits or 32) < 32) if is_sized or was is None else "reduce" in was
    extracts = source.holds_images and (job.keep_features is not False or not reduces)
    route = ["extract"] * extracts + ["reduce"] * reduces
    if was is not None and route != was and not job.overwrite:
        before, after = (" and ".join(names) or "neither extract nor reduce" for names in (was, route))
        raise ConflictError(
            f"{directory} was made with {before}; this source, --dims and --keep-features mean {after}."
        )
    return route
