"""A run's report.html. What takes rows to find out is cached, so a night without new labels reads none again."""

from contextlib import suppress
from functools import partial

from pcs_dask.commands.run.models import get_min_probability
from pcs_dask.commands.run.stages import RunResult
from pcs_dask.digests import digest
from pcs_dask.engine.cache import get_or_compute
from pcs_dask.engine.selection import InSplit, has_id, sample_rows, select_rows, with_split_counts
from pcs_dask.reports.charts import Chart, Series
from pcs_dask.reports.concepts import describe_concept, make_thumbnails
from pcs_dask.reports.pages import Section, render
from pcs_dask.reports.review import describe_review
from pcs_dask.reports.sparsity import make_sparsity_section, outline_sparsity
from pcs_dask.reports.unscored import describe_unscored_concepts
from pcs_dask.stages.continuity import get_content_version
from pcs_dask.stages.inputs import choose_training_split, get_vectors
from pcs_dask.stages.models.label_changes import find_concepts
from pcs_dask.stages.models.names import get_descriptions
from pcs_dask.stages.stores import list_skipped_rows
from pcs_dask.steps.pipeline import Pipeline
from pcs_dask.steps.statistics import compute_statistics, summarise_sparsity
from pcs_dask.storage.headers import PipelineHeader
from pcs_dask.storage.outputs.store import Store
from pcs_dask.storage.outputs.tags import TagTable
from pcs_dask.storage.records import CorruptionError, Record, format_current_time, read_record, write_record
from pcs_dask.text import format_nonzero_items, format_size

SAMPLED_ROWS, SAMPLED_IMAGES = 256, 32
MAX_LISTED_SKIPPED = 200
HEADLINES = {
    "map": "mAP",
    "map_11point": "11-point mAP",
    "accuracy": "accuracy",
    "f1": "mean F1",
    "rows": "rows",
    "new_rows": "new rows",
    "scored_rows": "scored rows",
    "skipped": "skipped",
    "dims": "values a row",
    "drift": "drift",
}


def write_report(result: RunResult, summary: Record) -> Record:
    """A run that changed nothing leaves the page of the last one that did."""
    directory, job, assessment = result.inputs.directory, result.inputs.job, result.assessment
    scored = digest(assessment and assessment.digest, job.thumbnails is not False)
    shown = digest(
        result.vectors.pipeline.lineage,
        get_content_version(result.vectors.partitions),
        scored,
        summary.get("generation"),
    )
    review = describe_review(directory, result.trained.model if result.trained else None)
    shown = digest(shown, summary.get("rejected", {}).get("problems"), *(section.table for section in review))
    with suppress(CorruptionError):
        last = read_record(directory.get_record("report")) or {}
        if (last.get("shown"), last.get("page")) == (shown, digest(directory.report.read_if_present())):
            return {"report": directory.report.url}
    sampled = digest(result.vectors.pipeline.lineage, job.train)
    sparsity = get_or_compute(
        directory.get_record("report-sparsity"), sampled, dict, partial(_measure_sparsity, result)
    )
    concepts = get_or_compute(
        directory.get_record("report-concepts"), scored, dict, partial(_describe_concepts, result)
    )
    html = _render_page(result, summary, sparsity, _add_unscored_concepts(result, concepts), review)
    directory.report.write(html)
    write_record(directory.get_record("report"), {"shown": shown, "page": digest(html)})
    return {"report": directory.report.url}


def _measure_sparsity(result: RunResult) -> Record:
    """Survey a sample of the unreduced vectors, encoding a few images again where those are not stored."""
    inputs, vectors, session = result.inputs, result.vectors, result.inputs.session
    raw = result.sources[1] if "extract" in inputs.route else result.sources[0]
    split = "all" if inputs.like else choose_training_split(with_split_counts(vectors, session), inputs.job.train)
    sample = sample_rows(vectors, session, InSplit(split), SAMPLED_IMAGES if raw.holds_images else SAMPLED_ROWS)
    if raw is not vectors:
        sample = select_rows(raw, session, partial(has_id, sample.catalog.ids))
    encoder = vectors.pipeline.head(1)
    steps = Pipeline.after(raw.pipeline, encoder.steps if raw.holds_images else (), session.options.device or "auto")
    rows = sample.rows.then(steps, encoder.width) if raw.holds_images else get_vectors(sample, session)
    executor = session.executor(0, uses_gpu=steps.estimate_cost().uses_gpu)
    return outline_sparsity(summarise_sparsity(compute_statistics(rows, executor, "report-sparsity", sort=True)))


def _describe_concepts(result: RunResult) -> Record:
    scored, assessment = result.records.get("evaluate", {}).get("by_concept"), result.assessment
    if not (scored and assessment):
        return {"concepts": [], "thumbnails": {}}
    predictions, names = assessment.predictions, assessment.model.concepts
    labels, ids, concepts = predictions.rows.labels, predictions.rows.catalog.ids.to_pylist(), []
    for column, (name, label_column) in enumerate(zip(names, find_concepts(names, labels.concepts), strict=True)):
        if name in scored:
            signs = labels.matrix.take_concepts([label_column]).to_dense()[:, 0]
            details = describe_concept(
                signs, predictions.scores[:, column], predictions.tagged[:, column], ids, len(scored)
            )
            concepts.append({"name": name, **scored[name], **details})
    shown = {name for concept in concepts for _, examples in concept["examples"] for name, *_ in examples}
    shown = shown if result.inputs.job.thumbnails is not False else set()
    concepts.sort(key=lambda concept: concept["ap"])
    return {
        "concepts": concepts,
        "thumbnails": make_thumbnails(result.inputs.source, sorted(shown), result.inputs.session),
    }


def _add_unscored_concepts(result: RunResult, described: Record) -> Record:
    inputs, trained, scored = result.inputs, result.trained, {concept["name"] for concept in described["concepts"]}
    names = [name for name in get_descriptions(trained.model if trained else None) if name not in scored]
    if not (names and trained and trained.model and (table := TagTable.find(inputs.directory.get_output("tag")))):
        return described | {"unscored": []}
    min_probability = get_min_probability(inputs, trained)
    unscored = describe_unscored_concepts(table, trained.model, names, min_probability, inputs.session)
    ids = {name for concept in unscored for _, examples in concept["examples"] for name, _ in examples}
    ids = ids - described["thumbnails"].keys() if inputs.job.thumbnails is not False else set()
    thumbnails = described["thumbnails"] | make_thumbnails(inputs.source, sorted(ids), inputs.session)
    return described | {"unscored": unscored, "thumbnails": thumbnails}


def _render_page(
    result: RunResult, summary: Record, sparsity: Record, described: Record, review: list[Section]
) -> bytes:
    inputs, evaluation = result.inputs, result.records.get("evaluate", {})
    stores = {stage: store for stage in inputs.route if (store := Store.find(inputs.directory.get_output(stage)))}
    changes = [
        {"what": name, "change": format_nonzero_items(items) or "none"} for name, items in summary["changes"].items()
    ]
    return render(
        "run.html",
        title=f"{inputs.directory.location.name}: pcs-dask run",
        origin=f"From {inputs.source.location.url}, at {format_current_time()}",
        rejection=result.trained.get_rejection_message() if result.trained and result.trained.is_rejected else None,
        headlines=[
            (label, summary[name], evaluation.get("intervals", {}).get(name))
            for name, label in HEADLINES.items()
            if summary.get(name) is not None
        ],
        evaluation=evaluation,
        concepts=described["concepts"],
        unscored=described["unscored"],
        spread=_chart_spread(described["concepts"]),
        thumbnails={name: (number, text) for number, (name, text) in enumerate(described["thumbnails"].items())},
        sections=[
            *review,
            Section("Changes since the last run", table=changes),
            make_sparsity_section(sparsity),
            Section(
                "Stages",
                "Memory is a worker's. Stages that were up to date did no work.",
                table=[_describe_stage(*item) for item in result.records.items()],
            ),
            _list_skipped(next(iter(stores.values()), None), summary["skipped"]),
            Section("Settings", table=_list_settings(result, stores)),
        ],
    )


def _list_skipped(store: Store | None, count: int) -> Section:
    skipped = list(list_skipped_rows(store).items())[:MAX_LISTED_SKIPPED] if store and count else []
    more = f" The first {len(skipped)} are listed." * (count > len(skipped) > 0)
    text = f"{count:,} rows could not be read.{more}" if count else "None."
    return Section("Skipped", text, table=[{"id": name, "reason": reason} for name, reason in skipped])


def _chart_spread(concepts: list[Record]) -> Chart | None:
    if len(concepts) < 50:
        return None
    series = Series("AP", range(1, len(concepts) + 1), [concept["ap"] for concept in concepts])
    return Chart("ap", "AP by concept", "concepts, from the weakest", "AP", [series], log_x=False)


def _describe_stage(name: str, result: Record) -> Record:
    plan = result.get("plan", {})
    sizes = {
        "read": plan.get("read_bytes"),
        "written": plan.get("write_bytes"),
        "peak memory": result.get("peak_bytes"),
        "planned memory": plan.get("peak_bytes"),
    }
    rows = plan.get("rows", result.get("scored_rows"))
    return {"stage": name, "rows": rows, "seconds": float(result["seconds"])} | {
        label: format_size(size) if size else None for label, size in sizes.items()
    }


def _list_settings(result: RunResult, stores: dict[str, Store]) -> list[Record]:
    headers: dict[str, PipelineHeader] = {stage: store.header for stage, store in stores.items()}
    if result.trained and result.trained.model:
        headers["train"] = result.trained.model.header
    return [
        {"stage": stage, "settings": ", ".join(f"{n} {v}" for n, v in header.settings.items() if v is not None)}
        | {"lineage": header.lineage}
        for stage, header in headers.items()
    ]
