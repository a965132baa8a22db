"""The flow that a schedule runs: one job file, with a time limit and notifications."""

from datetime import UTC, datetime
from typing import Any

from prefect import flow, get_client, get_run_logger
from prefect.blocks.core import Block
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.context import FlowRunContext
from prefect.states import Completed, Crashed, State
from prefect.utilities.timeout import timeout as time_limit

from pcs_dask.flows.job_file import read_whole_job
from pcs_dask.flows.pipeline import run_stages
from pcs_dask.storage.location import Location
from pcs_dask.text import parse_seconds


def notify(_flow: Any, run: FlowRun, state: State[Any]) -> None:
    if slug := run.parameters.get("notify"):
        block: Any = Block.load(slug)
        block.notify(f"{run.parameters['job_file']}: {state.message}", f"pcs-dask run {run.name}: {state.name}")


@flow(name="pcs-dask-nightly", persist_result=False, on_failure=[notify], on_crashed=[notify])
def nightly(job_file: str, timeout: str = "23h", notify: str | None = None) -> Any:  # noqa: ARG001
    """Run a job file, read afresh each time. `notify` names a notification block, as type/name."""
    if _find_sibling_runs(
        "SCHEDULED",
        expected_start_time={"after_": _get_current_run().expected_start_time, "before_": datetime.now(UTC)},
    ):
        return Completed(name="Skipped", message="A later run is due already, and does this one's work.")
    with time_limit(parse_seconds(timeout)):
        summary = run_stages(*read_whole_job(Location.from_path(job_file)))
    _close_abandoned_runs()
    return summary


def _get_current_run() -> FlowRun:
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    return context.flow_run


def _find_sibling_runs(state: str, **more_criteria: Any) -> list[FlowRun]:
    """Return the other runs of this deployment that are in a state."""
    current = _get_current_run()
    if current.deployment_id is None:
        return []
    criteria = {
        "deployment_id": {"any_": [current.deployment_id]},
        "state": {"type": {"any_": [state]}},
        "id": {"not_any_": [current.id]},
    }
    with get_client(sync_client=True) as client:
        runs = client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(criteria | more_criteria))
    return [run for run in runs if run.parameters.get("job_file") == current.parameters.get("job_file")]


def _close_abandoned_runs() -> None:
    """This run held the lock, so earlier ones that still show as running died with their machine."""
    for run in _find_sibling_runs(
        "RUNNING", start_time={"before_": _get_current_run().start_time or datetime.now(UTC)}
    ):
        state: State[Any] = Crashed(message="Its process vanished. A later run has finished its work.")
        get_run_logger().warning(f"marking the abandoned run {run.name} as crashed")
        with get_client(sync_client=True) as client:
            client.set_flow_run_state(run.id, state, force=True)
        notify(None, run, state)
