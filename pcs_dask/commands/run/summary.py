"""The end of a run: its summary, what changed since the last one, and what the next one remembers."""

from dataclasses import replace

from pcs_dask.commands.run.drift import measure_drift
from pcs_dask.commands.run.stages import RunResult
from pcs_dask.errors import ModelRejectedError
from pcs_dask.options.labels import LabelOptions
from pcs_dask.options.reading import ReadOptions
from pcs_dask.stages.inputs import get_remembered_options
from pcs_dask.stages.models.validation import Verdict
from pcs_dask.storage.lock import lock
from pcs_dask.storage.outputs.index_only import IndexOnlyOutput
from pcs_dask.storage.outputs.store import Store
from pcs_dask.storage.records import Record
from pcs_dask.storage.run_directory import RunState

REMEMBERED_OPTIONS = (
    "train",
    "test",
    "keep_features",
    "like",
    "thumbnails",
    "min_probability",
    "exclusive",
    "concepts",
    "erase_removed",
)
ROW_COUNTS = ("new_rows", "changed_rows", "removed_rows", "renamed_rows", "skipped")
HEADLINES = {
    "train": ("generation", "retrained", "C", "rejected"),
    "evaluate": (
        *("map", "map_interval", "map_11point", "ap", "accuracy", "precision", "recall", "f1", "intervals"),
        *("method", "test_rows", "scored_rows", "too_few_labels"),
    ),
}


def finish_run(result: RunResult) -> Record:
    """Return the summary, and save the state."""
    inputs, records = result.inputs, result.records
    summary: Record = {"directory": inputs.directory.location.url}
    if inputs.is_writable:
        first, last = (records[name] for name in ((inputs.route or ["index"])[index] for index in (0, -1)))
        summary |= {"rows": last["rows"], "dims": result.vectors.pipeline.width} | {
            name: first[name] for name in ROW_COUNTS
        }
        summary |= {"waiting_rows": inputs.source.waiting_count, "map": None, "ap": {}}
        summary["drift"] = measure_drift(result.vectors, inputs.state.rows, inputs.job.train, inputs.session)
        for stage, names in HEADLINES.items():
            summary |= {name: value for name, value in records.get(stage, {}).items() if name in names}
        summary["changes"] = _describe_changes(result, summary)
        _erase_unused_outputs(result)
        inputs.directory.write_state(_make_state(result, summary))
        if "rejected" not in summary:
            inputs.directory.journal.record_success(
                **{name: summary[name] for name in ("rows", "new_rows", "map", "drift")}
            )
    return summary | {"stages": records}


def raise_if_rejected(result: RunResult, summary: Record) -> None:
    if result.trained and result.trained.is_rejected:
        raise ModelRejectedError(result.trained.get_rejection_message(), summary)


def _describe_changes(result: RunResult, summary: Record) -> Record:
    """What a rejected candidate would have changed is in the summary's `rejected`."""
    verdict = result.trained.verdict if result.trained and not result.trained.is_rejected else Verdict()
    labels, previous_map = verdict.labels, result.inputs.state.totals.get("map")
    has_both_scores = previous_map is not None and summary["map"] is not None
    return {
        "rows": {name.removesuffix("_rows"): summary[name] for name in ROW_COUNTS if name != "skipped"},
        "labels": {"added": labels.added_rows, "changed": labels.changed_rows, "lost": labels.lost_rows},
        "concepts": {
            "added": labels.added_concepts,
            "lost": labels.lost_concepts,
            "renamed": [f"{old} to {new}" for old, new in labels.renamed_concepts.items()],
        },
        "tags": {
            "scored_rows": result.records.get("tag", {}).get("computed_rows", 0),
            "changed_share": verdict.predictions.changed_tag_share,
        },
        "score": {"previous_map": previous_map, "change": summary["map"] - previous_map if has_both_scores else None},
    }


def _make_state(result: RunResult, summary: Record) -> RunState:
    inputs = result.inputs
    options = get_remembered_options(inputs.job, ReadOptions, LabelOptions, names=REMEMBERED_OPTIONS)
    state = RunState(
        source=inputs.source.location.url,
        options=options,
        route=inputs.route,
        rows=result.vectors.row_count,
        split_rows=len(result.splits),
        totals={"map": summary["map"], "inputs": None if "rejected" in summary else inputs.digest},
    )
    return replace(state, options=inputs.state.options, rejected_options=options) if "rejected" in summary else state


def _erase_unused_outputs(result: RunResult) -> None:
    """An output that --overwrite took out of the route would go stale unnoticed."""
    directory, route, previous_route = result.inputs.directory, result.inputs.route, result.inputs.state.route
    if route and previous_route == []:
        IndexOnlyOutput.get_journal_directory(directory.get_output("index")).delete_tree()
    for stage in set(previous_route or ()) - set(route):
        location = directory.get_output(stage)
        with lock(location, Store.kind, result.inputs.session.reporter):
            Store.erase(location)
        Store.get_journal_directory(location).delete_tree()
        location.prune()
