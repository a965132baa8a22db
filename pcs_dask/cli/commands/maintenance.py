"""The commands that inspect and repair outputs."""

from pcs_dask.cli.app import (
    ComputeOptions,
    Json,
    app,
    merge_options,
    parse_location,
    run_in_session,
)
from pcs_dask.cli.display import Terminal, show
from pcs_dask.errors import InputError, RunError


@app.command
def status(path: str, /, *, max_age: str | None = None, json: Json = False) -> None:
    """Show the rows, settings, lineage, pending work and last success of a store, a model or a run's directory.

    Parameters
    ----------
    max_age
        Exit with status 1 if the last success is older, such as 26h.
    """
    from pcs_dask.commands.status import get_age_seconds, get_status
    from pcs_dask.text import parse_seconds

    limit = parse_seconds(max_age) if max_age else None
    show(report := get_status(parse_location(path)), json)
    if limit and get_age_seconds(report) > limit:
        raise RunError(
            f"{path} is stale: no success within {max_age}. The last one: {report['last_success'] or 'none'}."
        )


@app.command
def verify(path: str, /, *, repair: bool = False, compute: ComputeOptions = None, json: Json = False) -> None:
    """Reread everything, recompute a sample from the source, and name what is damaged.

    Parameters
    ----------
    repair
        Redo the damaged rows from the source.
    """
    from pcs_dask.commands.verify import verify
    from pcs_dask.engine.session import Session

    with Session(compute, Terminal()) as session:
        show(report := verify(parse_location(path), session, repair), json)
    if damaged := report["damaged"]:
        remedy = (
            "It cannot be repaired in place; redo it with --overwrite." if repair else "--repair redoes damaged rows."
        )
        raise InputError(f"{len(damaged):,} damaged in {path}: {damaged[0]} {remedy}")


@app.command
def rollback(dir: str, /, *, to: int | None = None, compute: ComputeOptions = None, json: Json = False) -> None:
    """Restore an earlier generation of the model, with its tags. It stays until the labels change.

    Parameters
    ----------
    dir
        A run's directory, or a model.
    to
        The generation, as `status` lists them. Default: the one before the current one.
    """
    from pcs_dask.commands.rollback import roll_back

    show(run_in_session(roll_back, merge_options(compute), parse_location(dir), generation=to), json)
