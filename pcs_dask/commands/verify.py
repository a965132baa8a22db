"""Rereading all that was written, and recomputing a sample from the source."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pcs_dask.arrays import Digests, Ints, Mask
from pcs_dask.columns import index_in
from pcs_dask.commands.status import get_output_kind
from pcs_dask.digests import digest_each
from pcs_dask.engine.reading import make_readable
from pcs_dask.engine.selection import has_id, sample_rows, select_rows
from pcs_dask.engine.session import Session
from pcs_dask.engine.update.changes import get_recorded_versions
from pcs_dask.engine.update.chunks import CHECKSUM_COLUMNS
from pcs_dask.errors import InputError
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.stores import open_store_source
from pcs_dask.stages.models.stored_labels import StoredLabels
from pcs_dask.stages.models.tagging import explain_stale_tags
from pcs_dask.stages.reopening import reopen_source
from pcs_dask.stages.repair import repair_store, repair_tags
from pcs_dask.steps.pipeline import Pipeline, decode_rows
from pcs_dask.storage import zarr_keys
from pcs_dask.storage.location import Location
from pcs_dask.storage.models import find_model, get_model_journal
from pcs_dask.storage.outputs.index_only import IndexOnlyOutput
from pcs_dask.storage.outputs.output import PartitionedOutput
from pcs_dask.storage.outputs.row_index import Status
from pcs_dask.storage.outputs.store import Store
from pcs_dask.storage.outputs.tags import TagTable
from pcs_dask.storage.records import CorruptionError, Record, read_json
from pcs_dask.storage.run_directory import RunDirectory

SAMPLED_ROWS = 8
CHUNKS_IN_TASK = 8
MAX_DISTANCE = 0.1
"""How far a recomputed row may lie from the stored one, relative to its length. Other processors round differently."""


@dataclass
class Verification:
    damaged: list[str] = field(default_factory=list)
    repaired: list[str] = field(default_factory=list)
    rows_read: int = 0
    rows_recomputed: int = 0

    @contextmanager
    def record_corruption(self) -> Iterator[None]:
        try:
            yield
        except CorruptionError as error:
            self.damaged.append(str(error))


def verify(location: Location, session: Session, repair: bool = False) -> Record:
    result, parts, repair = Verification(), [location], repair and not session.options.dry_run
    if get_output_kind(location) == "run":
        parts = list((outputs := (directory := RunDirectory(location)).list_started_outputs()).values())
        with result.record_corruption():
            directory.verify_records()
            if index := IndexOnlyOutput.find(directory.get_output("index")):
                _find_damaged_chunks(index, session)
            if "tag" not in outputs and find_model(directory.get_output("train")):
                raise CorruptionError(f"{location} has a model but no tags. Repeat `pcs-dask run`.")
    for part in parts:
        with result.record_corruption():
            if (kind := get_output_kind(part)) == "model":
                _verify_model(part, result)
            else:
                _verify_rows(part, Store if kind == "store" else TagTable, result, repair, session)
    return {"path": location.url, "ok": not result.damaged, **vars(result)}


def _verify_model(location: Location, result: Verification) -> None:
    if not (model := find_model(location)):
        raise CorruptionError(f"{location} has no finished generation.")
    StoredLabels.read(model)
    get_model_journal(location).read_last_success()
    result.damaged += _find_damaged_nodes(location, {})
    result.damaged += _find_damaged_nodes(model.directory, zarr_keys.get_step_nodes(model.header.steps))


def _verify_rows(
    location: Location, output_class: type[PartitionedOutput[Any]], result: Verification, repair: bool, session: Session
) -> None:
    output = output_class.find(location)
    if not output or not output.is_published:
        raise CorruptionError(f"{location} is not finished. Repeat the command that writes it.")
    if not output.is_finished(manifest := output.read_manifest()):
        raise output.make_update_error()
    output.journal.read_last_success()
    try:
        chunks = _find_damaged_chunks(output, session)
        problems = [_describe_chunk(output, chunk) for chunk in chunks]
        if isinstance(output, Store):
            problems += _find_damaged_metadata(output)
            for row in _find_wrong_rows(output, chunks, result, session):
                problems.append(f"row {row} of {location} is not what its source gives.")
                chunks = list(
                    range(-(-output.header.rows // output.header.chunk_rows))
                )  # A sample cannot tell which others are.
        elif isinstance(output, TagTable) and (reason := explain_stale_tags(output)):
            problems.append(f"{location} is stale: {reason}.")
    finally:
        if output.read_manifest() != manifest:  # A writer has started since, so nothing that was found is damage.
            raise output.make_update_error()
    result.rows_read += manifest.count_rows(Status.OK)
    if problems and repair:
        (repair_store if isinstance(output, Store) else repair_tags)(output, chunks, session)  # type: ignore[arg-type]
    (result.repaired if repair else result.damaged).extend(problems)


def _describe_chunk(output: PartitionedOutput[Any], chunk: int) -> str:
    start, stop = chunk * output.header.chunk_rows, min((chunk + 1) * output.header.chunk_rows, output.header.rows)
    keys = " or ".join(str(output.location / key) for key in output.get_chunk_keys(chunk))
    return f"{keys} (rows {start}-{stop - 1}) is missing or damaged."


def _find_damaged_chunks(output: PartitionedOutput[Any], session: Session) -> list[int]:
    header, entries = output.header, output.read_manifest().partitions
    items = [
        (
            partition,
            entry.digest,
            range(start, min(start + CHUNKS_IN_TASK * header.chunk_rows, entry.row_count), header.chunk_rows),
        )
        for partition, entry in enumerate(entries)
        for start in range(0, entry.row_count, CHUNKS_IN_TASK * header.chunk_rows)
    ]
    executor = session.executor(output.make_blank_rows(1)[0].nbytes * header.rows, output.location)
    results = executor.map("verify-chunks", _check_chunks, items, executor.share("verify-output", output))
    return [chunk for chunks in results for chunk in chunks]


def _check_chunks(partition: int, expected_digest: str, offsets: range, output: PartitionedOutput[Any]) -> list[int]:
    (index, index_digest), header, damaged = output.journal.read_index(partition), output.header, []
    if index_digest != expected_digest:
        raise CorruptionError(
            f"the row index of {output.location} is not the one in its manifest. Make it again with --overwrite."
        )
    for offset in offsets if output.get_chunk_keys(0) else ():
        chunk, rows = (
            (partition * header.partition_rows + offset) // header.chunk_rows,
            index[offset : offset + header.chunk_rows],
        )
        try:
            arrays = zip(output.read_chunk(chunk, rows), CHECKSUM_COLUMNS, strict=False)
            matches = [digest_each(array[: len(rows)]) == getattr(rows, name) for array, name in arrays]
            is_intact = np.all(matches, axis=0)[rows.valid_mask].all() and output.is_chunk_whole(chunk)
        except CorruptionError:
            is_intact = False
        damaged += [] if is_intact else [chunk]
    return damaged


def _find_damaged_metadata(store: Store) -> list[str]:
    store.read_pipeline()
    keys = [key for key, expected in store.iterate_index_chunks() if not zarr_keys.holds_strings(key, expected)]
    return [f"{key} is missing or damaged." for key in keys] + _find_damaged_nodes(store.location, store.get_nodes())


def _find_damaged_nodes(group: Location, nodes: zarr_keys.Nodes) -> list[str]:
    def differs(key: Location, expected: Record, ignored: Record) -> bool:
        try:
            return bool((read_json(key) or {}) | ignored != expected | ignored)
        except CorruptionError:
            return True

    keys = [group / path / "zarr.json" for path, node in nodes.items() if differs(group / path / "zarr.json", node, {})]
    # The root's attributes carry their own checksum.
    if differs(group / "zarr.json", zarr_keys.make_root_node({}, nodes), {"attributes": None}):
        keys.append(group / "zarr.json")
    return [f"{key} is missing or damaged." for key in keys]


def _find_wrong_rows(store: Store, damaged_chunks: list[int], result: Verification, session: Session) -> Ints:
    """Recompute a sample of the rows whose source has not changed, and return those that come out differently."""
    stored, is_intact = open_store_source(store), partial(_is_intact, store.header.chunk_rows, damaged_chunks)
    sample = sample_rows(stored, session, is_intact, 4 * SAMPLED_ROWS, int(np.random.default_rng().integers(2**31)))
    try:
        source = reopen_source(store, session)
        steps = Pipeline.between(
            source.pipeline, stored.pipeline, source, store.location, session.options.device or "auto"
        )
        current = select_rows(source, session, partial(has_id, sample.catalog.ids))
        current = current[current.catalog.valid_mask]
        sample = sample[index_in(current.catalog.ids, sample.catalog.ids)]
        rows = make_readable(source, current.catalog.positions, session).get_rows(current.catalog)
        unchanged = np.flatnonzero(
            get_recorded_versions(current.catalog) == _read_source_versions(store, sample.catalog.positions)
        )
        unchanged = np.sort(np.random.default_rng().permutation(unchanged)[:SAMPLED_ROWS])
        fresh = decode_rows(rows[unchanged].then(steps, stored.pipeline.width), stored.pipeline).load()
    except (InputError, OSError) as error:
        session.reporter.warn(f"no row of {store.location} was recomputed: {error}")
        return np.empty(0, int)
    old = decode_rows(sample[unchanged].rows, stored.pipeline).load()
    result.rows_recomputed += len(unchanged)
    return sample.catalog.positions[unchanged][
        np.linalg.norm(fresh - old, axis=1) > MAX_DISTANCE * np.linalg.norm(old, axis=1)
    ]


def _read_source_versions(store: Store, positions: Ints) -> Digests:
    partitions, offsets = np.divmod(positions, store.header.partition_rows)
    versions = np.zeros(len(positions), np.uint64)
    for number in np.unique(partitions).tolist():
        versions[partitions == number] = store.journal.read_index(number)[0].source_versions[
            offsets[partitions == number]
        ]
    return versions


def _is_intact(chunk_rows: int, damaged_chunks: list[int], catalog: Catalog) -> Mask:
    return catalog.valid_mask & ~np.isin(catalog.positions // chunk_rows, damaged_chunks)
