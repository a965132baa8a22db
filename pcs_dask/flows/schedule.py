"""A job file as a Prefect deployment."""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from prefect import get_client, serve
from prefect.blocks.core import Block
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.settings import PREFECT_API_URL, PREFECT_HOME
from prefect.types.entrypoint import EntrypointType

from pcs_dask.digests import digest
from pcs_dask.errors import InputError
from pcs_dask.flows.job_file import read_whole_job
from pcs_dask.flows.launch import connected
from pcs_dask.flows.nightly import nightly
from pcs_dask.flows.server import Server, generate_secret, start_server
from pcs_dask.progress import Reporter
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record
from pcs_dask.text import parse_seconds

SLOT_DECAY_SECONDS = 3600
"""A run that dies with its server would keep the deployment's only slot for ever. The output's lock backs it up."""


@dataclass(frozen=True)
class Timing:
    cron: str
    timezone: str | None
    timeout: str
    notify: str | None


def get_deployment_name(file: Location) -> str:
    """The digest keeps apart two jobs whose files have the same name."""
    return f"{re.sub(r'[^\w-]+', '-', file.name.removesuffix('.toml'))}-{digest(file.url)[:6]}"


def schedule(
    file: Location, timing: Timing, name: str | None, work_pool: str | None, port: int, reporter: Reporter
) -> Record:
    """Serve the job until interrupted or, with a work pool, register it and return."""
    read_whole_job(file)
    name, cron = name or get_deployment_name(file), _parse_cron(timing)
    parse_seconds(timing.timeout)
    if work_pool and not PREFECT_API_URL.value():
        raise InputError("--work-pool needs a Prefect server or Cloud. Set PREFECT_API_URL, or log in.")
    with ExitStack() as stack:
        server = _start_own_server(file, port, stack)
        stack.enter_context(connected(server))
        if server:
            reporter.note(
                f"no Prefect server is configured, so one was started. Its UI: {server.url} "
                f"(the password is in {_get_server_path(file, '.secret')})"
            )
        _validate_pool_and_block(work_pool, timing.notify, reporter if server else None)
        deployment: Any = RunnerDeployment.from_flow(
            nightly,
            name=name,
            schedules=[cron],
            paused=False,
            parameters={"job_file": file.url, "timeout": timing.timeout, "notify": timing.notify},
            concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.ENQUEUE),
            work_pool_name=work_pool,
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        _enable_slot_decay(deployment.apply())
        summary = {
            "deployment": f"{nightly.name}/{name}",
            "cron": timing.cron,
            "timezone": cron.timezone,
            "work_pool": work_pool,
        }
        if not work_pool:
            reporter.note(
                f"serving {summary['deployment']} on '{timing.cron}' ({cron.timezone}) in the foreground; "
                "it runs only while this command does. Stop it with Ctrl-C."
            )
            serve(deployment, limit=1, print_starting_message=False)
    return summary


def unschedule(file: Location, name: str | None, port: int) -> Record:
    full_name = f"{nightly.name}/{name or get_deployment_name(file)}"
    with ExitStack() as stack:
        stack.enter_context(connected(_start_own_server(file, port, stack)))
        with get_client(sync_client=True) as client:
            try:
                client.delete_deployment(client.read_deployment_by_name(full_name).id)
            except ObjectNotFound:
                raise InputError(f"there is no deployment {full_name}.") from None
    return {"removed": full_name}


def _start_own_server(file: Location, port: int, stack: ExitStack) -> Server | None:
    """Schedules never fire on Prefect's temporary server, so without a configured one a full server is started."""
    if PREFECT_API_URL.value():
        return None
    database = _get_server_path(file, ".db")
    database.parent.mkdir(parents=True, exist_ok=True)
    database.parent.chmod(0o700)
    return stack.enter_context(start_server(database, port, _get_or_create_secret(_get_server_path(file, ".secret"))))


def _get_server_path(file: Location, suffix: str) -> Path:
    return Path(PREFECT_HOME.value(), "pcs-dask", f"{get_deployment_name(file)}{suffix}")


def _get_or_create_secret(path: Path) -> str:
    """The secret is kept, so that the UI's login and users' scripts survive a restart."""
    location = Location.from_path(path)
    if not (secret := (location.read_if_present() or b"").decode().strip()):
        location.write((secret := generate_secret()).encode())
    return secret


def _parse_cron(timing: Timing) -> Any:
    from tzlocal import get_localzone_name

    zone = timing.timezone or get_localzone_name() or "UTC"
    try:
        ZoneInfo(zone)
    except KeyError, ValueError, OSError:
        raise InputError(f"{zone!r} is not a time zone. Write one such as UTC or Europe/Athens.") from None
    try:
        return Cron(timing.cron, timezone=zone)
    except ValueError:
        raise InputError(f"{timing.cron!r} is not a cron expression. '0 2 * * *' is every night at two.") from None


def _validate_pool_and_block(work_pool: str | None, notify: str | None, warning_reporter: Reporter | None) -> None:
    """With `warning_reporter`, a missing block is only a warning: it can still be created in a new server's UI."""
    with get_client(sync_client=True) as client:
        try:
            if work_pool:
                client.read_work_pool(work_pool)
        except ObjectNotFound:
            raise InputError(f"there is no work pool {work_pool!r}. `prefect work-pool create` makes one.") from None
    try:
        if notify and not hasattr(Block.load(notify), "notify"):
            raise InputError(f"the block {notify!r} cannot send notifications.")
    except InputError:
        raise
    except ValueError:
        problem = f"there is no block {notify!r}. Make a notification block in Prefect, and name it as type/name."
        if not warning_reporter:
            raise InputError(problem) from None
        warning_reporter.warn(problem)


def _enable_slot_decay(deployment_id: Any) -> None:
    with get_client(sync_client=True) as client:
        if limit := client.read_deployment(deployment_id).global_concurrency_limit:
            update = GlobalConcurrencyLimitUpdate(active_slots=0, slot_decay_per_second=1 / SLOT_DECAY_SECONDS)
            client.update_global_concurrency_limit(limit.name, update)
