"""Bringing an output up to date with a source: lock, compare, check, create if need be, write and publish."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from pcs_dask.engine.memory_plan import MemoryPlan
from pcs_dask.engine.reading import estimate_reading_bytes
from pcs_dask.engine.session import Session
from pcs_dask.engine.shuffle import Shuffle
from pcs_dask.engine.update.changes import Differences
from pcs_dask.engine.update.chunks import WriteJob
from pcs_dask.engine.update.execution import Progress, choose_task_rows, execute_update, recover_manifest
from pcs_dask.engine.update.plan import UpdatePlan, plan_update
from pcs_dask.engine.writing import acquire_output
from pcs_dask.errors import ConflictError, RunError, StorageError
from pcs_dask.options.writing import Writing
from pcs_dask.sources.source import Source
from pcs_dask.storage.headers import SourceState
from pcs_dask.storage.location import Location
from pcs_dask.storage.lock import Lease
from pcs_dask.storage.outputs.output import PartitionedOutput
from pcs_dask.storage.outputs.row_index import Manifest, Status
from pcs_dask.storage.records import CorruptionError
from pcs_dask.storage.scratch import get_scratch_prefix
from pcs_dask.text import MIB

MIN_CHUNK_BYTES, MAX_CHUNK_BYTES = MIB, 8 * MIB
MIN_CHUNK_ROWS = 8
PARTITION_ROWS = 2**16


@dataclass(frozen=True)
class RowWork:
    """What turns a source's rows into an output's."""

    transform: Callable[[Any], Any]
    row_bytes: int
    memory_bytes: int = 0
    row_work_bytes: int = 0
    needs_embeddings: bool = False
    uses_gpu: bool = False


class Target[O: PartitionedOutput[Any]](ABC):
    """An output that may exist already, and how to make it if it does not."""

    stage: str
    location: Location
    output_class: type[O]
    may_be_redone: bool = False
    """Whether a conflict or corruption leads to a new output instead of an error."""

    @abstractmethod
    def find_continued(self) -> O | None:
        """Return the output to go on with, or None to create one. Raise ConflictError if it must not take the rows."""

    @abstractmethod
    def get_work(self, output: O | None) -> RowWork:
        """Without an output, only the sizes are used."""

    @abstractmethod
    def create(self, lease: Lease) -> O: ...

    def resume(self, output: O, lease: Lease) -> O:  # noqa: ARG002
        """Get a continued output ready for writing."""
        return output.migrate()

    def should_replace(self, output: O) -> bool:  # noqa: ARG002
        """Whether to create a new output after all, although the source has passed the checks of this one."""
        return False

    def describe_source(self) -> SourceState:
        return SourceState()


@dataclass(frozen=True)
class UpdateResult[O]:
    output: O | None
    """None in a dry run."""
    plan: MemoryPlan
    rows: int = 0
    new_rows: int = 0
    changed_rows: int = 0
    removed_rows: int = 0
    renamed_rows: int = 0
    computed_rows: int = 0
    skipped: int = 0

    def get_counts(self) -> dict[str, int]:
        return {name: value for name, value in vars(self).items() if isinstance(value, int)}


def update_output[O: PartitionedOutput[Any]](
    target: Target[O], source: Source, options: Writing, session: Session, invalid_chunks: Collection[int] = ()
) -> UpdateResult[O]:
    """Write the rows of `source` that `target` lacks or has out of date, and those of `invalid_chunks`."""
    owner = target.output_class.get_lock_owner(target.location)
    is_shared = target.output_class.shares_directory
    with (
        acquire_output(owner, target.output_class.kind, session, is_shared) as lease,
        open_shuffle(target.output_class.get_journal_directory(target.location) if lease else None, session) as shuffle,
    ):
        output, plan = _compare(target, source, invalid_chunks, lease, shuffle, session)
        if not options.allow_removals:
            plan.validate_removals(source)
        # Renames are recorded first, since a new output would not know the former ids.
        if output and not plan.differences.renamed_count and target.should_replace(output):
            output, plan = None, plan_update(source, None, Manifest(), shuffle, session)
        memory_plan = _check_memory(target, output, source, plan, session)
        if not lease:
            return UpdateResult(None, memory_plan)
        if not output:
            session.executor(source.row_count * source.template.row_work, source.location, lease.key)
            output = target.create(lease)
            memory_plan = _check_memory(target, output, source, plan, session, announced=memory_plan)
        output.delete_leftovers()
        valid_before, work = output.read_manifest().count_rows(Status.OK), target.get_work(output)
        job = WriteJob(
            output,
            lease,
            work.transform,
            plan.invalid_chunks,
            bool(options.erase_removed),
            not source.is_own_output,
            work.uses_gpu,
        )
        progress, manifest = _write(target.stage, _prepare_source(source, work), plan, job, shuffle, session)
        valid = manifest.count_rows(Status.OK)
        result = UpdateResult(
            _publish(output, manifest, target.describe_source(), lease),
            memory_plan,
            rows=valid,
            new_rows=max(valid - valid_before + progress.removed_count, 0),
            changed_rows=progress.changed_count,
            removed_rows=progress.removed_count,
            renamed_rows=plan.differences.renamed_count,
            computed_rows=progress.computed_count,
            skipped=manifest.count_rows(Status.UNREADABLE),
        )
        output.journal.record_success(**result.get_counts())
        return result


def count_pending_rows(source: Source, output: PartitionedOutput[Any], session: Session) -> int:
    """Return how many rows an update would look at, without reading a value or writing to the output."""
    with open_shuffle(None, session) as shuffle:
        manifest = recover_manifest(output, None, session)
        plan = plan_update(source, output, manifest, shuffle, session, find_absent_chunks(output), find_renames=False)
        return plan.differences.stale_count


def choose_layout(source: Source, row_bytes: int) -> dict[str, Any]:
    """Size chunks by their bytes, whatever the first run's size, and in step with the source's row groups."""
    # The last chunk is stored whole, so a small output gets the smallest chunks.
    limit = max(source.row_count // 64, MIN_CHUNK_BYTES // row_bytes, MIN_CHUNK_ROWS)
    limit, group = max(min(limit, MAX_CHUNK_BYTES // row_bytes, PARTITION_ROWS), 1), source.template.row_group
    if group <= limit:
        chunk_rows = limit // group * group
    else:
        chunk_rows = next((rows for rows in range(limit, limit // 2, -1) if group % rows == 0), limit)
    return {"chunk_rows": chunk_rows, "partition_rows": PARTITION_ROWS // chunk_rows * chunk_rows}


def find_absent_chunks(output: PartitionedOutput[Any]) -> set[int]:
    chunks = range(-(-output.header.rows // output.header.chunk_rows))
    present = output.location.files() if output.get_chunk_keys(0) else {}
    return {chunk for chunk in chunks if not all(key in present for key in output.get_chunk_keys(chunk))}


@contextmanager
def open_shuffle(journal_directory: Location | None, session: Session) -> Iterator[Shuffle]:
    """Shuffle through the output, which all workers see, or without one through the temporary directory."""
    parent = journal_directory or Location.from_path(session.options.scratch or tempfile.gettempdir())
    directory = parent / ("shuffle" if journal_directory else f"{get_scratch_prefix()}{id(session):x}")
    try:
        yield Shuffle(directory, is_inline=not journal_directory and session.is_remote and not session.options.scratch)
    finally:
        with suppress(OSError, StorageError):  # The next update deletes it.
            directory.delete_tree()


def _compare[O: PartitionedOutput[Any]](
    target: Target[O],
    source: Source,
    invalid_chunks: Collection[int],
    lease: Lease | None,
    shuffle: Shuffle,
    session: Session,
) -> tuple[O | None, UpdatePlan]:
    output = None
    try:
        if output := target.find_continued():
            if source.planned_rows is not None:
                return output, UpdatePlan(
                    Manifest(), {}, Differences({}, {}, stale_count=source.planned_rows, read_count=source.planned_rows)
                )
            output = target.resume(output, lease) if lease else output
            manifest, chunks = recover_manifest(output, lease, session), {*invalid_chunks, *find_absent_chunks(output)}
            plan = plan_update(source, output, manifest, shuffle, session, chunks)
            if count := plan.differences.split_conflict_count * (not source.is_own_output):
                session.reporter.warn(
                    f"{count:,} rows keep the split that they were first given; to change splits, use a new directory"
                )
            return output, plan
    except (ConflictError, CorruptionError) as reason:
        if not target.may_be_redone:
            raise
        session.reporter.note(f"redoing {target.location}: {reason.args[0]}")
    return None, plan_update(source, None, Manifest(), shuffle, session)


def _prepare_source(source: Source, work: RowWork) -> Source:
    source = source.with_embeddings() if work.needs_embeddings else source
    return replace(source, template=replace(source.template, work_bytes=source.template.row_work + work.row_work_bytes))


def _check_memory[O: PartitionedOutput[Any]](
    target: Target[O],
    output: O | None,
    source: Source,
    plan: UpdatePlan,
    session: Session,
    announced: MemoryPlan | None = None,
) -> MemoryPlan:
    work, count = target.get_work(output), plan.differences.read_count
    chunk_rows = output.header.chunk_rows if output else choose_layout(source, work.row_bytes)["chunk_rows"]
    tasks = -(-count // choose_task_rows(_prepare_source(source, work), count, chunk_rows, work.uses_gpu, session))
    working = estimate_reading_bytes(source, session) + work.memory_bytes + 4 * chunk_rows * work.row_bytes
    memory_plan = MemoryPlan(
        target.stage, count, tasks, count * source.pipeline.row_bytes, count * work.row_bytes, working
    )
    if count:
        memory_plan.check(session.memory_bytes)
    if not announced or announced.write_bytes != memory_plan.write_bytes:
        session.reporter.note(str(memory_plan) if plan.differences.stale_count else f"{target.location} is up to date")
    return memory_plan


def _write(
    stage: str, source: Source, plan: UpdatePlan, job: WriteJob, shuffle: Shuffle, session: Session
) -> tuple[Progress, Manifest]:
    progress = execute_update(stage, source, plan, job, session)
    if any(entry.stale_count for entry in progress.partitions):  # Rewriting a chunk revealed damage to its other rows.
        plan = plan_update(source, job.output, Manifest(progress.partitions), shuffle, session)
        second = execute_update(stage, source, plan, replace(job, invalid_chunks=()), session)
        progress.partitions, progress.computed_count = (
            second.partitions,
            progress.computed_count + second.computed_count,
        )
    if any(entry.stale_count for entry in progress.partitions):
        raise RunError(f"{job.output.location} does not return what was just written to it. Check the storage.")
    return progress, Manifest(progress.partitions, plan.sources, finished=True)


def _publish[O: PartitionedOutput[Any]](output: O, manifest: Manifest, source: SourceState, lease: Lease) -> O:
    published = replace(
        output, header=replace(output.header, rows=manifest.row_count, manifest=manifest.digest, source=source)
    )
    if manifest != output.read_manifest():
        lease.check()
        output.journal.write_manifest(manifest)
    if published.header != output.read_header(output.location):
        lease.check()
        published.write_header()
    return published
