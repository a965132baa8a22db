"""Finding the rows that need work. The driver sees partitions' versions and counts; the workers see the rows."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from pcs_dask.engine.executor import Executor
from pcs_dask.engine.reading import make_readable
from pcs_dask.engine.selection import CATALOG_ROW_BYTES
from pcs_dask.engine.session import Session
from pcs_dask.engine.shuffle import Buckets, Shuffle, count_buckets, merge_buckets
from pcs_dask.engine.update import changes
from pcs_dask.engine.update.changes import Comparison, Differences
from pcs_dask.errors import InputError
from pcs_dask.sources.source import Partition, Source
from pcs_dask.storage.outputs.output import PartitionedOutput
from pcs_dask.storage.outputs.row_index import Manifest, SourceEntry, Status
from pcs_dask.text import format_truncated_list

MAX_VANISHED_SHARE = 0.1
MAX_BROADCAST_ROWS = 2**18


@dataclass(frozen=True)
class UpdatePlan:
    manifest: Manifest
    """The output as it is."""
    sources: dict[str, SourceEntry]
    """What the manifest will say of the source's partitions."""
    differences: Differences = field(default_factory=lambda: Differences({}, {}))
    invalid_chunks: Collection[int] = ()

    def validate_removals(self, source: Source) -> None:
        vanished, examples = self.differences.vanished_count, self.differences.vanished_ids
        present = self.manifest.count_rows(Status.OK) + self.manifest.count_rows(Status.UNREADABLE)
        if vanished > MAX_VANISHED_SHARE * present and not source.is_own_output:
            raise InputError(
                f"{vanished:,} of {present:,} rows have vanished from {source} "
                f"({format_truncated_list(examples, vanished, 3)}), so nothing was changed. "
                "If they were removed on purpose, pass --allow-removals."
            )


def plan_update(
    source: Source,
    output: PartitionedOutput[Any] | None,
    manifest: Manifest,
    shuffle: Shuffle,
    session: Session,
    invalid_chunks: Collection[int] = (),
    find_renames: bool = True,
) -> UpdatePlan:
    """Compare the partitions whose version differs from `manifest`'s. Only `find_renames` reads any values."""
    known = manifest.sources if not invalid_chunks else {}
    sources = {
        p.key: known[p.key]
        for p in source.partitions
        if p.key in known and known[p.key].version == source.get_version(p)
    }
    changed = [
        (number, partition) for number, partition in enumerate(source.partitions) if partition.key not in sources
    ]
    if known and not changed and len(sources) == len(known):
        return UpdatePlan(manifest, sources)
    changed_rows = sum(partition.row_count for _, partition in changed)
    is_small = changed_rows <= MAX_BROADCAST_ROWS
    shuffled_rows = (
        changed_rows + manifest.row_count - is_small * min(source.row_count - changed_rows, manifest.row_count)
    )
    comparison = Comparison(
        source.for_workers(), output, count_buckets(shuffled_rows), changes.hash_keys(sources), invalid_chunks
    )
    executor = session.executor(CATALOG_ROW_BYTES * shuffled_rows, source.location)
    tasks = _Tasks(executor, executor.share("compare-source", comparison), shuffle)
    offered, entries = _index_source(source, changed, tasks)
    ranges = [entry.id_range for entry in (*entries.values(), *(known[key] for key in known.keys() - sources.keys()))]
    partitions = _find_affected_partitions(manifest, ranges if known else None)
    ids = executor.submit("compare-ids", changes.gather_ids, _flatten(offered)) if is_small and sources else None
    existing = merge_buckets(
        tasks.map("compare-output", changes.scatter_output, [(number, ids) for number in partitions])
    )
    differences = tasks.compare("compare-ids", changes.compare_ids, offered, existing)
    if find_renames and differences.new and differences.vacated and not source.state.numbered:
        differences = _find_renames(make_readable(source, None, session), differences, tasks)
    return UpdatePlan(manifest, sources | entries, differences, invalid_chunks)


@dataclass(frozen=True)
class _Tasks:
    executor: Executor
    comparison: Any
    shuffle: Shuffle

    def map(self, name: str, function: Any, items: list[tuple[Any, ...]]) -> Iterable[Any]:
        return self.executor.map(name, function, items, self.comparison, self.shuffle.for_tasks(len(items)))

    def compare(self, name: str, function: Any, first: Buckets, second: Buckets) -> Differences:
        pairs = [(first.get(bucket, []), second.get(bucket, [])) for bucket in sorted(first.keys() | second.keys())]
        return _merge_differences(list(self.map(name, function, pairs)))


def _index_source(
    source: Source, partitions: list[tuple[int, Partition]], tasks: _Tasks
) -> tuple[Buckets, dict[str, SourceEntry]]:
    results = list(tasks.map("compare-source", changes.scatter_source, list(partitions)))
    entries = {
        p.key: SourceEntry(source.get_version(p), ids) for (_, p), (_, ids) in zip(partitions, results, strict=True)
    }
    return merge_buckets(buckets for buckets, _ in results), entries


def _find_affected_partitions(manifest: Manifest, id_ranges: list[tuple[str, str]] | None) -> list[int]:
    """Return the output's partitions that may hold an id in one of the ranges, or a row that may have been renamed."""
    return [
        number
        for number, entry in enumerate(manifest.partitions)
        if id_ranges is None
        or entry.retained_count
        or any(low <= entry.id_range[1] and entry.id_range[0] <= high for low, high in id_ranges)
    ]


def _find_renames(source: Source, by_id: Differences, tasks: _Tasks) -> Differences:
    reader = tasks.executor.share("compare-reader", source.for_workers())
    items = [(pieces, reader) for pieces in by_id.new.values()]
    new = merge_buckets(tasks.map("compare-contents", changes.scatter_by_content, list(items)))
    by_content = tasks.compare("compare-renames", changes.compare_contents, new, by_id.vacated)
    # A rename comes after the removal of the same row, and overrides it.
    merged = _merge_differences([replace(by_id, new={}), by_content])
    return replace(merged, vanished_ids=by_content.vanished_ids or by_id.vanished_ids)


def _merge_differences(parts: list[Differences]) -> Differences:
    buckets = {name: merge_buckets(getattr(part, name) for part in parts) for name in ("changed", "new", "vacated")}
    names = ("stale_count", "read_count", "vanished_count", "renamed_count", "split_conflict_count")
    counts = {name: sum(getattr(part, name) for part in parts) for name in names}
    return Differences(**buckets, **counts, vanished_ids=[name for part in parts for name in part.vanished_ids][:3])  # type: ignore[arg-type]


def _flatten(buckets: Buckets) -> list[Any]:
    return [piece for pieces in buckets.values() for piece in pieces]
