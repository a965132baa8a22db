"""The commands that write or measure vectors."""

from pcs_dask.cli.app import (
    ComputeOptions,
    FeatureOptions,
    FitGroup,
    ImageKey,
    Json,
    LabelGroup,
    Like,
    ReadingOptions,
    ReductionOptions,
    Split,
    WritingOptions,
    app,
    merge_options,
    parse_location,
    run_in_session,
)
from pcs_dask.cli.display import show
from pcs_dask.options.reading import ReadOptions


@app.command
def extract(
    images: str,
    store: str,
    /,
    *,
    split: Split = None,
    like: Like = None,
    key: ImageKey = None,
    describing: FeatureOptions = None,
    fitting: FitGroup = None,
    labelling: LabelGroup = None,
    writing: WritingOptions = None,
    compute: ComputeOptions = None,
    json: Json = False,
) -> None:
    """Encode images as Fisher vectors in a Zarr store."""
    from pcs_dask.commands.extract import extract

    job = merge_options(ReadOptions(key=key), describing, fitting, labelling, writing, compute)
    show(
        run_in_session(
            extract, job, parse_location(images), parse_location(store), split=split, like=like and parse_location(like)
        ),
        json,
    )


@app.command
def sparsity(
    vectors: str,
    /,
    *,
    split: Split = None,
    fitting: FitGroup = None,
    reading: ReadingOptions = None,
    labelling: LabelGroup = None,
    compute: ComputeOptions = None,
    json: Json = False,
) -> None:
    """Estimate how sparse some vectors are, and the reduced size that follows."""
    from pcs_dask.commands.sparsity import sparsity

    show(
        run_in_session(
            sparsity, merge_options(fitting, reading, labelling, compute), parse_location(vectors), split=split
        ),
        json,
    )


@app.command
def reduce(
    vectors: str,
    store: str,
    /,
    *,
    split: Split = None,
    like: Like = None,
    reduction: ReductionOptions = None,
    fitting: FitGroup = None,
    reading: ReadingOptions = None,
    labelling: LabelGroup = None,
    writing: WritingOptions = None,
    compute: ComputeOptions = None,
    json: Json = False,
) -> None:
    """Reduce vectors with Product Compressive Sampling."""
    from pcs_dask.commands.reduce import reduce

    job = merge_options(reduction, fitting, reading, labelling, writing, compute)
    show(
        run_in_session(
            reduce, job, parse_location(vectors), parse_location(store), split=split, like=like and parse_location(like)
        ),
        json,
    )
