"""Scheduled jobs."""

from pcs_dask.cli.app import (
    Json,
    app,
    parse_location,
)
from pcs_dask.cli.display import Terminal, show
from pcs_dask.errors import InputError


@app.command
def schedule(
    job: str,
    /,
    *,
    cron: str | None = None,
    timezone: str | None = None,
    work_pool: str | None = None,
    timeout: str = "23h",
    notify: str | None = None,
    name: str | None = None,
    port: int = 4200,
    remove: bool = False,
    json: Json = False,
) -> None:
    """Run a job file on a schedule, as a Prefect deployment.

    Parameters
    ----------
    cron
        When to run, such as "0 2 * * *".
    timezone
        The zone of --cron, such as Europe/Athens. Default: this machine's.
    work_pool
        Register with this work pool and exit, instead of serving in the foreground.
    timeout
        End a run that takes longer. Default: 23h.
    notify
        A Prefect notification block, as type/name, to tell about failed, crashed and overlong runs.
    name
        The deployment's name. Default: from the job file's path.
    port
        The loopback port of the Prefect server that is started if none is configured. Default: 4200.
    remove
        Delete the deployment.
    """
    from pcs_dask.flows import schedule as schedules

    if remove:
        show(schedules.unschedule(parse_location(job), name, port), json)
    elif cron is None:
        raise InputError('`schedule` needs --cron, such as --cron "0 2 * * *", or --remove.')
    else:
        timing = schedules.Timing(cron, timezone, timeout, notify)
        show(schedules.schedule(parse_location(job), timing, name, work_pool, port, Terminal()), json)
