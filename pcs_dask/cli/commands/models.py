"""The commands that train and apply a model."""

from typing import Annotated

from cyclopts import Parameter

from pcs_dask.cli.app import (
    ComputeOptions,
    Json,
    LabelGroup,
    ModelGroup,
    ReadingOptions,
    Split,
    TaggingOptions,
    TrainingOptions,
    app,
    merge_options,
    parse_location,
    run_in_session,
)
from pcs_dask.cli.display import show, show_result
from pcs_dask.options.writing import Writing


@app.command
def train(
    vectors: str,
    model: str,
    /,
    *,
    split: Annotated[str | None, Parameter(name=["--split", "--train"], help="The split to train on.")] = None,
    labelling: LabelGroup = None,
    training: TrainingOptions = None,
    validation: ModelGroup = None,
    reading: ReadingOptions = None,
    overwrite: Annotated[bool, Parameter(help="Train a new generation with these settings.")] = False,
    compute: ComputeOptions = None,
    json: Json = False,
) -> None:
    """Train one linear SVM for each concept, or SRC or SSPIC."""
    from pcs_dask.commands.train import train

    job = merge_options(labelling, training, validation, reading, Writing(overwrite=overwrite), compute)
    show_result(lambda: run_in_session(train, job, parse_location(vectors), parse_location(model), split=split), json)


@app.command
def predict(
    model: str,
    input: str,
    /,
    *,
    split: Split = None,
    out: str | None = None,
    top: int | None = None,
    tags: bool = False,
    probabilities: bool = False,
    overwrite: bool = False,
    tagging: TaggingOptions = None,
    reading: ReadingOptions = None,
    labelling: LabelGroup = None,
    compute: ComputeOptions = None,
    json: Json = False,
) -> None:
    """Score or tag images, raw vectors or reduced vectors.

    Parameters
    ----------
    out
        A .csv or .jsonl file. Default: CSV on stdout.
    top
        Give each row's best K tags instead of scores.
    tags
        Give the tags that reach their concept's threshold instead of scores.
    probabilities
        Give calibrated probabilities instead of scores.
    overwrite
        Replace --out if it exists.
    """
    from pcs_dask.commands.predict import PredictionOptions, predict

    job, requested = (
        merge_options(tagging, reading, labelling, Writing(overwrite=overwrite), compute),
        PredictionOptions(top, tags, probabilities, json),
    )
    result = run_in_session(
        predict, job, parse_location(model), parse_location(input), out and parse_location(out), requested, split=split
    )
    if out or json or job.dry_run:
        show(result, json)


@app.command
def evaluate(
    model: str,
    input: str,
    /,
    *,
    split: Split = None,
    allow_fitted: bool = False,
    voc_results: str | None = None,
    tagging: TaggingOptions = None,
    labelling: LabelGroup = None,
    reading: ReadingOptions = None,
    compute: ComputeOptions = None,
    json: Json = False,
) -> None:
    """Measure a model on labelled rows: average precision, precision, recall and F1.

    Parameters
    ----------
    allow_fitted
        Accept rows that the model was fitted on.
    voc_results
        Write VOC's results files into this directory.
    """
    from pcs_dask.commands.evaluate import evaluate

    more = {"split": split, "allow_fitted": allow_fitted, "voc_results": voc_results and parse_location(voc_results)}
    show(
        run_in_session(
            evaluate,
            merge_options(tagging, labelling, reading, compute),
            parse_location(model),
            parse_location(input),
            **more,
        ),
        json,
    )
