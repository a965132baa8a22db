"""The whole pipeline: `demo` and `run`."""

from dataclasses import replace
from functools import partial
from typing import Annotated

from cyclopts import Parameter

from pcs_dask.cli.app import (
    ComputeOptions,
    ExportOptions,
    FeatureOptions,
    FitGroup,
    Json,
    LabelGroup,
    ModelGroup,
    ReadingOptions,
    ReductionOptions,
    TaggingOptions,
    TrainingOptions,
    WritingOptions,
    app,
    merge_options,
    parse_location,
)
from pcs_dask.cli.display import Terminal, show, show_result
from pcs_dask.errors import InputError
from pcs_dask.options.job import Job


@app.command
def demo(dir: str = "demo-output", /, *, compute: ComputeOptions = None, json: Json = False) -> None:
    """Run the whole pipeline on a small image set that it builds in DIR/data."""
    from pcs_dask.cli.demo import write_demo_set
    from pcs_dask.flows.launch import launch
    from pcs_dask.storage.lock import lock, validate_output_location
    from pcs_dask.storage.run_directory import KIND

    directory, job = parse_location(dir), merge_options(compute)
    if job.dry_run:
        raise InputError("the demo has no dry run, since it writes its own input.")
    validate_output_location(directory, KIND)
    with lock(directory, KIND, Terminal()):
        write_demo_set(directory / "data")
    job = replace(job, labels=[(directory / "data/labels.csv").url], gaussians=32, dims=5120)
    show(launch(directory / "data/images", directory, job, Terminal()), json)


@app.command
def run(
    source: str | None = None,
    dir: str | None = None,
    /,
    *,
    config: str | None = None,
    test: str | None = None,
    keep_features: Annotated[bool | None, Parameter(negative="--no-keep-features")] = None,
    like: str | None = None,
    thumbnails: Annotated[bool | None, Parameter(negative="--no-thumbnails")] = None,
    labelling: LabelGroup = None,
    fitting: FitGroup = None,
    describing: FeatureOptions = None,
    reduction: ReductionOptions = None,
    training: TrainingOptions = None,
    validation: ModelGroup = None,
    tagging: TaggingOptions = None,
    exporting: ExportOptions = None,
    reading: ReadingOptions = None,
    writing: WritingOptions = None,
    compute: ComputeOptions = None,
    json: Json = False,
) -> None:
    """Run or update the whole pipeline as a Prefect flow: extract, reduce, train, evaluate and tag.

    Parameters
    ----------
    source
        Images or vectors.
    dir
        The directory for the stores, the model and the tags.
    config
        A job file. Options on the command line override it.
    test
        The split to evaluate on. Default: test, val or valid.
    keep_features
        Store the Fisher vectors. Without them, images go straight to reduced vectors. Default: on.
    like
        Tag with the steps and the model of this run's directory, and fit nothing.
    thumbnails
        Show images in the report. Default: on.
    """
    from pcs_dask.flows.launch import launch

    base = Job()
    if config:
        from pcs_dask.flows.job_file import read_job_file

        file = read_job_file(parse_location(config))
        source, dir, base = source or file.source, dir or file.dir, file.job
    if not source or not dir:
        raise InputError("`run` needs SOURCE and DIR, on the command line or in the --config file.")
    own = Job(test=test, keep_features=keep_features, like=like, thumbnails=thumbnails)
    job = merge_options(
        base,
        own,
        labelling,
        fitting,
        describing,
        reduction,
        training,
        validation,
        tagging,
        exporting,
        reading,
        writing,
        compute,
    )
    show_result(partial(launch, parse_location(source), parse_location(dir), job, Terminal()), json)
