"""The whole pipeline as a flow, with a task for each stage and plain Dask inside each."""

from functools import partial
from typing import Any

from prefect import flow
from prefect.artifacts import create_table_artifact

from pcs_dask.commands.export import refresh_exports
from pcs_dask.commands.run.stages import execute_run
from pcs_dask.commands.run.start import start_run
from pcs_dask.commands.run.summary import finish_run, raise_if_rejected
from pcs_dask.flows.tasks import call_as_task, reuse_or_start
from pcs_dask.options.job import Job
from pcs_dask.reports.run_report import write_report
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record


@flow(name="pcs-dask", persist_result=False)
def pipeline(source: str, directory: str, job: Job | None = None) -> Record:
    """Bring `directory` up to date with `source`, as `pcs-dask run` does, and return the same summary."""
    return run_stages(source, directory, job or Job())


def run_stages(source: str, directory: str, job: Job) -> Record:
    start = partial(start_run, Location.from_path(source), Location.from_path(directory), job)
    with reuse_or_start(job, start) as inputs:
        result = execute_run(inputs, call_as_task)
        summary = finish_run(result)
        if inputs.is_writable:
            summary |= call_as_task("report", write_report, result, summary)
            _create_artifacts(summary)
            if job.export:
                summary |= call_as_task("export", refresh_exports, inputs)
        raise_if_rejected(result, summary)
    return summary


def _create_artifacts(summary: Record) -> None:
    """Tables, not Markdown, so that users' concept names stay text."""
    names = (
        "rows",
        "new_rows",
        "changed_rows",
        "removed_rows",
        "skipped",
        "waiting_rows",
        "drift",
        "generation",
        "map",
    )
    tables: dict[str, list[dict[str, Any]]] = {
        "summary": [{name: summary.get(name) for name in names}],
        "rates": [_describe_rate(name, stage) for name, stage in summary["stages"].items()],
        "ap": [{"concept": concept, "ap": round(ap, 4)} for concept, ap in summary["ap"].items()],
    }
    for name, table in tables.items():
        if table:
            create_table_artifact(table, key=f"pcs-dask-{name}")


def _describe_rate(name: str, stage: Record) -> Record:
    rows = stage.get("computed_rows", stage.get("test_rows", stage.get("rows", 0) * stage.get("retrained", 0)))
    return {
        "stage": name,
        "rows": rows,
        "seconds": stage["seconds"],
        "rows_per_second": round(rows / max(stage["seconds"], 1e-3), 1),
    }
