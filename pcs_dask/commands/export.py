"""A run's tags as a CSV or Parquet file, or as XMP sidecars."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from pcs_dask.commands.output_files import validate_outside_collection
from pcs_dask.commands.run.inputs import RunInputs
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.exports.rows import iterate_tag_tables
from pcs_dask.exports.sidecars import SidecarWriter
from pcs_dask.exports.tables import write_table_file
from pcs_dask.options.exporting import choose_export_format, get_table_format
from pcs_dask.options.job import Job
from pcs_dask.queries.collection import Collection, open_collection
from pcs_dask.storage.location import Location
from pcs_dask.storage.models import read_model
from pcs_dask.storage.records import Record


def export(location: Location, out: Location, job: Job, session: Session) -> Record:
    file_format = choose_export_format(out.url, job.export_format)
    if job.sidecar_name and file_format != "xmp":
        raise InputError(f"--sidecar-name goes with --format xmp, not {file_format}.")
    collection = open_collection(location, session)
    tables = read_tag_tables(collection)
    validate_outside_collection(out, collection)
    if file_format == "xmp":
        counts = _create_sidecar_writer(collection, out, job, session).write_all(tables)
    elif not out.get_entry() and out.list_names():
        raise InputError(f"{out} is a directory, and --format {file_format} writes one file. Name that file.")
    else:
        assert collection.directory
        counts = write_table_file(tables, out, file_format, collection.directory, job.overwrite)
    return {"out": out.url, "format": file_format} | counts


def refresh_exports(inputs: RunInputs) -> Record:
    """Write a run's exports. Its --overwrite concerns the stages, so it never replaces an edited file."""
    directory, job, session = inputs.directory, replace(inputs.job, overwrite=False), inputs.session
    if "tag" not in directory.list_started_outputs():
        session.reporter.warn("there are no tags to export yet")
        return {"exports": []}
    table_job, results = replace(job, export_format=None, sidecar_name=None), []
    for path in job.export or ():
        results.append(
            export(directory.location, Location.from_path(path), table_job if get_table_format(path) else job, session)
        )
        session.reporter.note("exported {rows:,} rows to {out}; {written_files:,} files changed".format(**results[-1]))
    return {"exports": results}


def read_tag_tables(collection: Collection) -> Iterator[pa.Table]:
    table = collection.open_tags()
    return iterate_tag_tables(table, read_model(table.location.parent))


def _create_sidecar_writer(collection: Collection, out: Location, job: Job, session: Session) -> SidecarWriter:
    if out.get_entry():
        raise InputError(f"{out} is a file. --format xmp takes the directory of the images, or another directory.")
    if collection.vectors.state.numbered:
        raise InputError(f"the rows of {collection} have no file names to put sidecars beside. Export CSV or Parquet.")
    images = None
    with suppress(InputError):  # Without the images, each id is taken as a path.
        images = collection.open_images(session)
    return SidecarWriter.create(out, job.sidecar_name or "full", images)
