"""The commands that read a finished output: find, duplicates and export."""

from typing import Annotated, Literal

from cyclopts import Parameter

from pcs_dask.cli.app import ComputeOptions, Json, app, merge_options, parse_location, run_in_session
from pcs_dask.cli.display import show
from pcs_dask.options.exporting import ExportFormat, Exporting, SidecarName
from pcs_dask.options.writing import Writing

Out = Annotated[str | None, Parameter(help="A .csv file. Default: CSV on stdout.")]
Overwrite = Annotated[bool, Parameter(help="Replace --out if it exists.")]


@app.command
def find(
    dir: str,
    /,
    *,
    text: str | None = None,
    image: str | None = None,
    id: str | None = None,
    concept: str | None = None,
    top: int = 20,
    out: Out = None,
    overwrite: Overwrite = False,
    compute: ComputeOptions = None,
    json: Json = False,
) -> None:
    """List the rows of a run's directory or a store that best match a text, an image, a row or a concept.

    Parameters
    ----------
    text
        A description. It needs an output made with --features siglip2.
    image
        An image file.
    id
        The id of a row.
    concept
        One of the model's concepts.
    top
        The number of rows. Default: 20.
    """
    from pcs_dask.commands.find import find

    job, query = (
        merge_options(Writing(overwrite=overwrite), compute),
        {"text": text, "image": image, "id": id, "concept": concept},
    )
    result = run_in_session(
        find, job, parse_location(dir), out and parse_location(out), query=query, top=top, inline=json
    )
    if out or json or job.dry_run:
        show(result, json)


@app.command
def duplicates(
    dir: str,
    /,
    *,
    by: Literal["images", "vectors"] | None = None,
    min_similarity: float | None = None,
    out: Out = None,
    overwrite: Overwrite = False,
    compute: ComputeOptions = None,
    json: Json = False,
) -> None:
    """List groups of exact and near copies in a run's directory or a store. Nothing is deleted.

    Parameters
    ----------
    by
        What to compare. Default: the images, if the output was made from images and they are still there.
    min_similarity
        The cosine from which two rows are copies. Default: 0.96 for images; for vectors, it follows their spacing.
    """
    from pcs_dask.commands.duplicates import list_duplicates

    job, options = merge_options(Writing(overwrite=overwrite), compute), {"by": by, "min_similarity": min_similarity}
    result = run_in_session(
        list_duplicates, job, parse_location(dir), out and parse_location(out), inline=json, **options
    )
    if out or json or job.dry_run:
        show(result, json)


@app.command
def export(
    dir: str,
    out: str,
    /,
    *,
    format: ExportFormat | None = None,
    sidecar_name: SidecarName | None = None,
    overwrite: bool = False,
    json: Json = False,
) -> None:
    """Write a run's tags as a CSV or Parquet file, or as XMP sidecars below the directory OUT.

    Parameters
    ----------
    format
        Default: from the suffix of OUT.
    sidecar_name
        The name of a new sidecar: full is photo.jpg.xmp, and stem is Lightroom's photo.xmp. Default: full.
    overwrite
        Replace a file that is not an unedited earlier export.
    """
    from pcs_dask.commands.export import export

    job = merge_options(Writing(overwrite=overwrite), Exporting(export_format=format, sidecar_name=sidecar_name))
    show(run_in_session(export, job, parse_location(dir), parse_location(out)), json)
