"""The two papers' experiments."""

from typing import Annotated

from pcs_dask.cli.app import (
    MULTIPLE,
    ComputeOptions,
    FeatureOptions,
    Json,
    LabelGroup,
    ReadingOptions,
    TrainingOptions,
    WritingOptions,
    app,
    make_group,
    merge_options,
    parse_location,
    run_in_session,
)
from pcs_dask.cli.display import Terminal, show
from pcs_dask.options.job import Job
from pcs_dask.options.studies import Comparison, Poster


@app.command
def compare(
    vectors: str,
    dir: str,
    /,
    *,
    train: str | None = None,
    test: str | None = None,
    comparison: Annotated[Comparison | None, make_group("Grid"), MULTIPLE] = None,
    labelling: LabelGroup = None,
    describing: FeatureOptions = None,
    training: TrainingOptions = None,
    reading: ReadingOptions = None,
    writing: WritingOptions = None,
    compute: ComputeOptions = None,
    json: Json = False,
) -> None:
    """Run the paper's experiments on labelled vectors or images, and recommend the smallest size that is safe for them.

    Parameters
    ----------
    train
        The split to fit on. Default: the training split.
    test
        The split to score on. Default: test, val or valid.
    """
    from pcs_dask.flows.launch import launch_comparison

    job = merge_options(Job(train=train, test=test), labelling, describing, training, reading, writing, compute)
    show(
        launch_comparison(parse_location(vectors), parse_location(dir), job, comparison or Comparison(), Terminal()),
        json,
    )


@app.command
def poster(
    images: str,
    dir: str,
    /,
    *,
    plan: Annotated[Poster | None, make_group("Experiments"), MULTIPLE] = None,
    describing: FeatureOptions = None,
    compute: ComputeOptions = None,
    json: Json = False,
) -> None:
    """Repeat the SSPIC poster's experiments on Extended Yale B, AR, or class directories such as Caltech-101."""
    from pcs_dask.experiments.poster import poster

    show(
        run_in_session(
            poster,
            merge_options(describing, compute),
            parse_location(images),
            parse_location(dir),
            options=plan or Poster(),
        ),
        json,
    )
