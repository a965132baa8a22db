"""The rows that best match a query, as CSV."""

from pcs_dask.commands.output_files import emit_table, validate_csv_output
from pcs_dask.engine.session import Session
from pcs_dask.options.job import Job
from pcs_dask.queries.collection import open_collection
from pcs_dask.queries.find import find_matches
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record


def find(
    location: Location, out: Location | None, job: Job, session: Session, query: Record, top: int, inline: bool
) -> Record:
    collection = open_collection(location, session)
    validate_csv_output(out, collection, job.overwrite)
    if job.dry_run:
        return {"searched_rows": collection.vectors.row_count}
    matches = find_matches(collection, session, top, **query)
    columns = {"id": matches.ids, "score": matches.scores.round(7).tolist()}
    return {"rows": len(matches.ids)} | emit_table(columns, out, "matches" if inline else None)
