"""Redoing the chunks that `verify` found damaged, through the usual update."""

from collections.abc import Collection
from dataclasses import dataclass

from pcs_dask.engine.session import Session
from pcs_dask.engine.update.operation import update_output
from pcs_dask.engine.writing import acquire_output
from pcs_dask.options.job import Job
from pcs_dask.stages.factories import FeatureFactory
from pcs_dask.stages.reopening import reopen_source, retag_run
from pcs_dask.stages.settings import Overwrite
from pcs_dask.stages.stores import StoreTarget
from pcs_dask.storage import run_directory, zarr_keys
from pcs_dask.storage.lock import Lease
from pcs_dask.storage.models import read_model
from pcs_dask.storage.outputs.store import Store
from pcs_dask.storage.outputs.tags import TagTable
from pcs_dask.storage.run_directory import RunDirectory


@dataclass
class _RepairTarget(StoreTarget):
    def resume(self, output: Store, lease: Lease) -> Store:
        """Write again all that follows from the header and the row index."""
        store = super().resume(output, lease)
        zarr_keys.write_nodes(store.location, zarr_keys.get_step_nodes(store.header.steps))
        for partition in store.journal.list_partitions():
            store.write_index_arrays(partition, store.journal.read_index(partition)[0])
        store.write_header()
        return store


def repair_store(store: Store, chunks: Collection[int], session: Session) -> None:
    source, job = reopen_source(store, session), Job(**store.header.source.reading)
    target = _RepairTarget(source, store.location, FeatureFactory({}), job, Overwrite.NEVER, session)
    target.stage = "repair"
    update_output(target, source, job, session, chunks)


def repair_tags(table: TagTable, chunks: Collection[int], session: Session) -> None:
    directory = RunDirectory(table.location.parent)
    with acquire_output(directory.location, run_directory.KIND, session):
        retag_run(directory, read_model(directory.get_output("train")), session, chunks)
