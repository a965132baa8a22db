"""Correcting a run's tags: `review`."""

from functools import partial

from pcs_dask.cli.app import ComputeOptions, Json, app, merge_options, parse_location, run_in_session
from pcs_dask.cli.display import Terminal, show
from pcs_dask.errors import InputError
from pcs_dask.options.job import Job
from pcs_dask.options.writing import Writing


@app.command
def review(
    dir: str,
    /,
    *,
    port: int | None = None,
    count: int | None = None,
    out: str | None = None,
    answers: str | None = None,
    overwrite: bool = False,
    compute: ComputeOptions = None,
    json: Json = False,
) -> None:
    """Answer the questions that improve a run's tags most, on a local page or in another labelling tool.

    Parameters
    ----------
    port
        The page's port on 127.0.0.1. Default: a free one.
    count
        Write this many questions as CSV instead of serving the page.
    out
        The .csv file for --count. Default: stdout.
    answers
        Merge this CSV table of id, concept and value into DIR/answers.csv instead of serving the page.
    overwrite
        Replace --out if it exists.
    """
    job = merge_options(Writing(overwrite=overwrite), compute)
    modes = {"--port": port, "--count": count, "--answers": answers}
    if len(given := [name for name, value in modes.items() if value is not None]) > 1:
        raise InputError(f"{given[0]} does not go with {given[1]}. Leave out one of them.")
    if count is None and (out is not None or overwrite):
        raise InputError("--out and --overwrite need --count, the number of questions to write.")
    if json and count is not None and not out:
        raise InputError("--json needs --out, since the questions would go to stdout too.")
    if job.dry_run:
        raise InputError("review has no dry run. Leave out --dry-run.")
    if count is not None:
        from pcs_dask.review.queues import write_queue

        result = run_in_session(write_queue, job, parse_location(dir), out and parse_location(out), count=count)
        if out:
            show(result, json)
    elif answers is not None:
        from pcs_dask.review.queues import import_answers

        show(run_in_session(import_answers, job, parse_location(dir), parse_location(answers)), json)
    else:
        _serve_page(dir, port or 0, job, json)


def _serve_page(path: str, port: int, job: Job, as_json: bool) -> None:
    from json import dumps

    from pcs_dask.engine.session import Session
    from pcs_dask.flows.retraining import repeat_run
    from pcs_dask.review.web.server import serve_page
    from pcs_dask.storage.run_directory import RunDirectory

    def announce_url(url: str) -> None:
        Terminal().note("Open this address to review the tags. Ctrl-C stops the server.")
        print(dumps({"url": url}) if as_json else url, flush=True)

    directory = RunDirectory(parse_location(path))
    with Session(job, Terminal()) as session:
        serve_page(directory, port, session, partial(repeat_run, directory, job), announce_url)
