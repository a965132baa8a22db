"""The state of a store, a model or a run's directory, from metadata alone."""

from datetime import UTC, datetime
from typing import Any

from pcs_dask.engine.cache import get_cached
from pcs_dask.engine.session import Session
from pcs_dask.engine.update.operation import count_pending_rows
from pcs_dask.errors import InputError
from pcs_dask.stages.continuity import get_source_location
from pcs_dask.stages.models.tagging import explain_stale_tags
from pcs_dask.stages.models.validation import Verdict
from pcs_dask.stages.reopening import reopen_source
from pcs_dask.storage.location import Location
from pcs_dask.storage.models import get_rejection_key, list_generations, read_model_header, read_model_root
from pcs_dask.storage.outputs.index_only import IndexOnlyOutput
from pcs_dask.storage.outputs.output import PartitionedOutput
from pcs_dask.storage.outputs.row_index import Status
from pcs_dask.storage.outputs.store import Store
from pcs_dask.storage.outputs.tags import TagTable
from pcs_dask.storage.records import CorruptionError, Record
from pcs_dask.storage.run_directory import OUTPUTS, RunDirectory

UNFINISHED_RUN = "it was killed, or is still running"


def get_output_kind(location: Location) -> str:
    names = location.list_names()
    if kind := next((kind for kind in ("run", "store", "model", "tags") if f"_{kind}" in names), None):
        return kind
    if location.name == OUTPUTS["tag"] and "_tags" in location.parent.list_names():
        return "tags"
    raise InputError(f"{location} is not a store, a model, a tag table or a run's directory.")


def get_status(location: Location) -> Record:
    kind = get_output_kind(location)
    describe = {"run": _describe_run, "store": _describe_store, "model": _describe_model, "tags": _describe_tags}[kind]
    return {"path": location.url, "kind": kind, "finished": False, "last_success": None} | describe(location)


def get_age_seconds(report: Record) -> float:
    """Return the time since the last success; infinity if there was none."""
    if report["last_success"] is None:
        return float("inf")
    return (datetime.now(UTC) - datetime.fromisoformat(report["last_success"])).total_seconds()


def _describe_run(location: Location) -> Record:
    directory = RunDirectory(location)
    success, state, attempt = (
        directory.journal.read_last_success() or {},
        directory.read_state(),
        directory.read_attempt(),
    )
    parts = {part.name: get_status(part) for part in directory.list_started_outputs().values()}
    index = IndexOnlyOutput.find(directory.get_output("index")) if state.route == [] else None
    pending = [*parts.values(), _count_pending(index) if index else {}]
    has_tags = OUTPUTS["tag"] in parts or OUTPUTS["train"] not in parts
    return {
        "finished": bool(success) and has_tags and all(part["finished"] for part in parts.values()),
        "last_success": success.get("time"),
        **{name: value for name, value in success.items() if name not in ("time", "format")},
        "last_failure": attempt and {"time": attempt.time, "error": attempt.error or UNFINISHED_RUN},
        "rejected": bool(attempt and attempt.is_rejection) or bool(parts.get(OUTPUTS["train"], {}).get("rejection")),
        "source": state.source,
        "options": state.options,
        "pending": max(part.get("pending") or 0 for part in pending),
        "parts": parts,
    }


def _describe_store(location: Location) -> Record:
    if not (store := Store.find(location)):
        return {}
    header = store.header
    report = _count_rows(store) | {"dims": header.dims, "settings": header.settings, "lineage": header.lineage}
    report |= {"steps": [step.kind for step in header.steps], "provisional": store.is_provisional}
    return report | {"source": get_source_location(store).url} | _count_pending(store)


def _count_pending(output: PartitionedOutput[Any]) -> Record:
    try:
        with Session() as session:
            source = reopen_source(output, session)
            return {"pending": count_pending_rows(source, output, session), "waiting": source.waiting_count}
    except (InputError, OSError) as error:
        return {"source_problem": str(error)}


def _describe_tags(location: Location) -> Record:
    if not (table := TagTable.find(location)):
        return {}
    report = _count_rows(table) | {"generation": table.header.model.generation, "stale": explain_stale_tags(table)}
    return report | {"finished": report["finished"] and not report["stale"]}


def _count_rows(output: PartitionedOutput[Any]) -> Record:
    manifest = output.read_manifest()
    return {
        "finished": output.is_finished(manifest),
        "rows": manifest.count_rows(Status.OK),
        "unreadable": manifest.count_rows(Status.UNREADABLE),
        "removed": manifest.count_rows(Status.REMOVED),
        "pending": sum(entry.stale_count for entry in manifest.partitions),
        "last_success": (output.journal.read_last_success() or {}).get("time"),
    }


def _describe_model(location: Location) -> Record:
    if not (root := read_model_root(location)):
        return {}
    if not (header := read_model_header(location / f"generation-{root.current}")):
        raise CorruptionError(f"{location} has lost its generation {root.current}.")
    verdict = get_cached(get_rejection_key(location), None, Verdict)
    return {
        "finished": True,
        "last_success": header.time,
        "concepts": len(header.steps[-1].parameters["concepts"]),
        "steps": [step.kind for step in header.steps],
        **{name: getattr(header, name) for name in ("generation", "rows", "settings", "lineage")},
        "generations": list_generations(location, root),
        "rolled_back": root.held_for is not None,
        "rejection": verdict and {"time": verdict.time, "problems": verdict.problems},
    }
