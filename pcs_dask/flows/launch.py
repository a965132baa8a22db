"""One flow run from the command line, on the configured Prefect server or on a private temporary one."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pcs_dask.commands.export import refresh_exports
from pcs_dask.commands.run.inputs import RunInputs
from pcs_dask.commands.run.stages import RunResult, execute_run
from pcs_dask.commands.run.start import start_run
from pcs_dask.commands.run.summary import finish_run, raise_if_rejected
from pcs_dask.engine.session import Session
from pcs_dask.errors import RunError
from pcs_dask.flows import exempt_loopback_from_proxy
from pcs_dask.flows.server import Server, start_server
from pcs_dask.options.job import Job
from pcs_dask.options.studies import Comparison
from pcs_dask.progress import Reporter
from pcs_dask.reports.run_report import write_report
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record


def launch(source: Location, directory: Location, job: Job, reporter: Reporter) -> Record:
    def call_flow() -> Record:
        from pcs_dask.flows.pipeline import pipeline

        return pipeline(source.url, directory.url, job)

    return _launch(partial(start_run, source, directory, job), call_flow, run_without_prefect, job, reporter)


def launch_comparison(
    vectors: Location, directory: Location, job: Job, options: Comparison, reporter: Reporter
) -> Record:
    from pcs_dask.experiments.compare import Compare, start_comparison

    def call_flow() -> Record:
        from pcs_dask.flows.compare import compare

        return compare(vectors.url, directory.url, job, options)

    return _launch(
        partial(start_comparison, vectors, directory, job, options), call_flow, Compare.execute, job, reporter
    )


def _launch(
    start: Callable[[Session], AbstractContextManager[Any]],
    call_flow: Callable[[], Record],
    execute_directly: Callable[[Any], Record],
    job: Job,
    reporter: Reporter,
) -> Record:
    with ExitStack() as stack:
        # Started first because it takes longest, although a profile may still name another server.
        server = None if job.dry_run or os.environ.get("PREFECT_API_URL") else stack.enter_context(start_server())
        session = stack.enter_context(Session(job, reporter))
        work = stack.enter_context(start(session))
        if job.dry_run:
            return execute_directly(work)
        # A private server's record is discarded, so a run with nothing new does not wait for one, nor for a cluster.
        if server and isinstance(work, RunInputs) and work.is_unchanged and not _has_configured_server():
            return run_without_prefect(work, write_report)
        session.cluster()
        from pcs_dask.flows.tasks import started

        stack.enter_context(connected(server))
        stack.enter_context(_silence_prefect_console())
        stack.callback(started.reset, started.set(work))
        return call_flow()


def run_without_prefect(inputs: RunInputs, report: Callable[[RunResult, Record], Record] | None = None) -> Record:
    summary = finish_run(result := execute_run(inputs))
    if report:
        summary |= report(result, summary)
    if inputs.is_writable and inputs.job.export:
        summary |= refresh_exports(inputs)
    raise_if_rejected(result, summary)
    return summary


def _has_configured_server() -> bool:
    """Importing Prefect takes over a second, so it is asked only if one of its settings files exists."""
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    profiles = os.environ.get("PREFECT_PROFILES_PATH", home / "profiles.toml")
    if not any(Path(path).exists() for path in (profiles, "prefect.toml", "pyproject.toml", ".env")):
        return False
    from prefect.settings import PREFECT_API_URL

    return bool(PREFECT_API_URL.value())


@contextmanager
def connected(fallback: Server | None) -> Iterator[None]:
    """Point Prefect at the configured server or, if there is none, at `fallback`."""
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    exempt_loopback_from_proxy()
    with ExitStack() as stack:
        if fallback is None or PREFECT_API_URL.value():
            _validate_configured_server(PREFECT_API_URL.value())
        else:
            fallback.wait()
            settings: Any = {PREFECT_API_URL: f"{fallback.url}/api", PREFECT_API_AUTH_STRING: fallback.secret}
            stack.enter_context(temporary_settings(settings))
            stack.callback(_flush_prefect)
        stack.enter_context(_translate_prefect_errors(PREFECT_API_URL.value()))
        yield


def _validate_configured_server(url: str) -> None:
    from prefect import get_client

    try:
        with get_client(sync_client=True) as client:
            client.hello()  # Unlike the health check, it requires the credentials.
    except Exception as error:  # Any type: the URL may be malformed, or another service may answer there.
        raise _make_server_error(url, error) from None


@contextmanager
def _translate_prefect_errors(url: str) -> Iterator[None]:
    import httpx

    try:
        yield
    except httpx.HTTPError as error:
        raise _make_server_error(url, error) from None


def _make_server_error(url: str, error: Exception) -> RunError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    cause = f"HTTP {status}" if status else f"{type(error).__name__}: {error}"
    return RunError(
        re.sub(r"://\S*@", "://", f"cannot use the Prefect server at {url} ({cause}). ")
        + "Check PREFECT_API_URL, the Prefect profile and their credentials; without a URL, a private server is used."
    )


def _flush_prefect() -> None:
    """Send Prefect's buffered logs and events before its server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=5)
    EventsWorker.drain_all(timeout=5)


@contextmanager
def _silence_prefect_console() -> Iterator[None]:
    """Keep Prefect's states and tracebacks in its own records. The terminal gets our progress and one-line errors."""
    from prefect.logging.handlers import PrefectConsoleHandler

    loggers = (logging.getLogger(), logging.getLogger("prefect"), logging.getLogger("prefect.flow_runs"))
    handlers = {h: h.level for logger in loggers for h in logger.handlers if isinstance(h, PrefectConsoleHandler)}
    for handler in handlers:
        handler.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for handler, level in handlers.items():
            handler.setLevel(level)
