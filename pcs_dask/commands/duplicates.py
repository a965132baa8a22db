"""Groups of copies, as CSV."""

from pcs_dask.commands.output_files import emit_table, validate_csv_output
from pcs_dask.engine.session import Session
from pcs_dask.options.job import Job
from pcs_dask.queries.collection import open_collection
from pcs_dask.queries.duplicates import Basis, find_duplicates
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record
from pcs_dask.text import format_truncated_list

LISTED_GROUPS = 20


def list_duplicates(
    location: Location,
    out: Location | None,
    job: Job,
    session: Session,
    by: Basis | None,
    min_similarity: float | None,
    inline: bool,
) -> Record:
    collection = open_collection(location, session)
    validate_csv_output(out, collection, job.overwrite)
    if job.dry_run:
        return {"searched_rows": collection.vectors.row_count}
    result = find_duplicates(collection, session, by, min_similarity)
    group_count, cross_split = int(result.groups.max(initial=0)), result.cross_split_groups
    session.reporter.note(
        f"{len(result.ids):,} rows in {group_count:,} groups, with {result.basis} at a cosine of "
        f"{result.min_similarity:.3f} or more"
    )
    if cross_split:
        session.reporter.warn(
            f"{len(cross_split):,} groups span more than one split, such as the training and test splits, which "
            f"inflates the test score: {format_truncated_list(cross_split, len(cross_split), LISTED_GROUPS)}"
        )
    summary = {"rows": len(result.ids), "groups": group_count, "cross_split_groups": cross_split}
    summary |= {"by": result.basis, "min_similarity": result.min_similarity}
    columns = {"group": result.groups.tolist(), "id": result.ids}
    return summary | emit_table(columns, out, "duplicates" if inline else None)
