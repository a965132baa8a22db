"""Carrying out an update's plan, a few partitions at a time."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import batched, takewhile
from typing import Any

import numpy as np

from pcs_dask.engine.reading import get_row_group, make_readable
from pcs_dask.engine.selection import CATALOG_ROW_BYTES
from pcs_dask.engine.session import Session
from pcs_dask.engine.shuffle import Piece, count_rows
from pcs_dask.engine.update.chunks import WriteJob
from pcs_dask.engine.update.partitions import (
    PartitionChanges,
    prepare_partition,
    seal_partition,
    split_into_tasks,
    write_rows,
)
from pcs_dask.engine.update.plan import UpdatePlan
from pcs_dask.rows import TASK_WORK_BYTES
from pcs_dask.sources.source import Source
from pcs_dask.storage.lock import Lease
from pcs_dask.storage.outputs.output import PartitionedOutput
from pcs_dask.storage.outputs.row_index import Manifest, PartitionEntry
from pcs_dask.storage.records import CorruptionError
from pcs_dask.text import MIB

MIN_TASKS = 8
GPU_TASK_ROWS, MIN_GPU_TASKS = 256, 64
"""A GPU encodes a CPU's task in less time than its commit takes, and needs many threads that decode."""
WHOLE_CHUNK_WORK_BYTES = 8 * MIB
"""A chunk that takes less work than this is never shared among tasks."""
LONG_ROW_GROUP = 2**17
"""A longer row group spans several partitions, each of which would decode it from its start."""


@dataclass
class Progress:
    partitions: list[PartitionEntry]
    computed_count: int = 0
    changed_count: int = 0
    removed_count: int = 0


def choose_task_rows(source: Source, read_count: int, chunk_rows: int, uses_gpu: bool, session: Session) -> int:
    row_work, row_group = source.template.row_work, get_row_group(source, session, _is_read_often(source))
    task_rows = min(TASK_WORK_BYTES // row_work, -(-read_count // MIN_TASKS))
    if uses_gpu:
        task_rows = max(task_rows, min(GPU_TASK_ROWS, read_count // MIN_GPU_TASKS))
    task_rows = max(task_rows, min(chunk_rows, WHOLE_CHUNK_WORK_BYTES // row_work), row_group, 1)
    return task_rows if task_rows < chunk_rows else task_rows // chunk_rows * chunk_rows


def recover_manifest(output: PartitionedOutput[Any], lease: Lease | None, session: Session) -> Manifest:
    """Return the output's present state. After an interrupted update, a writer first seals what that had done."""
    if (manifest := output.read_manifest()).finished and manifest.sources:
        return manifest
    listed = output.journal.list_partitions()
    numbers = [number for _, number in takewhile(lambda pair: pair[0] == pair[1], enumerate(listed))]
    if lease:
        executor = session.executor(CATALOG_ROW_BYTES * len(numbers) * output.header.partition_rows, lease.key)
        shared = executor.share("recover-output", WriteJob(output, lease))
        entries = [sealed.entry for sealed in executor.map("recover", seal_partition, numbers, shared)]
    else:
        entries = [PartitionEntry.from_index(*output.journal.read_index(number)) for number in numbers]
    # Partitions are prepared in parallel, so a later one may exist beyond a gap.
    full_count = len(list(takewhile(lambda entry: entry.row_count == output.header.partition_rows, entries)))
    recovered = Manifest(entries[: full_count + 1])
    if recovered.row_count < output.header.rows:
        raise CorruptionError(f"the row index of {output.location} is incomplete. Make it again with --overwrite.")
    for number in listed[len(recovered.partitions) :] if lease else ():
        output.journal.delete_index(number)
    return recovered


def execute_update(stage: str, source: Source, plan: UpdatePlan, job: WriteJob, session: Session) -> Progress:
    progress, work = Progress(list(plan.manifest.partitions)), list(_group_by_partition(plan, job))
    if not work:
        return progress
    output, differences, often = job.output, plan.differences, _is_read_often(source)
    output.journal.write_manifest(replace(output.read_manifest(), sources={}, finished=False))
    executor = session.executor(
        differences.read_count * source.template.row_work, source.location, job.lease.key, uses_gpu=job.uses_gpu
    )
    shared, readable, reader = executor.share(f"{stage}-steps", job), None, None
    task_rows = choose_task_rows(source, differences.read_count, output.header.chunk_rows, job.uses_gpu, session)
    sizes = task_rows, get_row_group(source, session, often), source.template.row_group
    with session.reporter.bar(stage, differences.stale_count) as advance:
        for wave in batched(work, 2 * executor.workers, strict=False):
            prepared = executor.hold(f"{stage}-index", prepare_partition, wave, shared)
            slices, positions = zip(
                *executor.map(f"{stage}-index", split_into_tasks, prepared, *sizes, shared), strict=True
            )
            if (latest := make_readable(source, np.concatenate(positions), session, often)) is not readable:
                readable, reader = latest, executor.share(f"{stage}-source", latest.for_workers())
            tasks = [(handle, task) for handle, own in zip(prepared, slices, strict=True) for task in own]
            with closing(executor.map(f"{stage}-rows", write_rows, tasks, reader, shared)) as counts:
                for (_, task), count in zip(tasks, counts, strict=True):
                    progress.computed_count += count
                    advance(task.stop - task.start)
            numbers = [changes.partition for changes in wave]
            for number, sealed in zip(
                numbers, executor.map(f"{stage}-seal", seal_partition, numbers, shared), strict=True
            ):
                progress.partitions[number : number + 1] = [sealed.entry]
                progress.changed_count += sealed.changed_count
                progress.removed_count += sealed.removed_count
    return progress


def _group_by_partition(plan: UpdatePlan, job: WriteJob) -> Iterator[PartitionChanges]:
    """New rows are appended in the source's order."""
    partition_rows, row, existing = job.output.header.partition_rows, plan.manifest.row_count, plan.manifest.partitions
    new: dict[int, list[tuple[int, list[Piece]]]] = defaultdict(list)
    for pieces in plan.differences.new.values():
        for partition in range(row // partition_rows, (row + count_rows(pieces) - 1) // partition_rows + 1):
            new[partition].append((row, pieces))
        row += count_rows(pieces)
    erasable = {number for number, entry in enumerate(existing) if job.erases and entry.retained_count}
    for partition in sorted({*plan.differences.changed, *new, *erasable}):
        changed = plan.differences.changed.get(partition, [])
        yield PartitionChanges(partition, partition < len(existing), changed, new.get(partition, []))


def _is_read_often(source: Source) -> bool:
    return source.template.row_group > LONG_ROW_GROUP
