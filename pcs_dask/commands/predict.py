"""Scores or tags for new rows, as CSV or JSON Lines."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pcs_dask.arrays import Floats
from pcs_dask.columns import strings, to_arrow
from pcs_dask.commands.output_files import open_text_output
from pcs_dask.engine.selection import InSplit, iterate_selections
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.kernels.calibration import TagRule
from pcs_dask.options.job import Job
from pcs_dask.stages.inputs import validate_split
from pcs_dask.stages.labelled_rows import open_with_splits
from pcs_dask.stages.models.scoring import Scorer
from pcs_dask.storage.location import Location
from pcs_dask.storage.models import read_model
from pcs_dask.storage.outputs.tags import get_score_columns
from pcs_dask.storage.records import Record
from pcs_dask.text import escape_formula

FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


@dataclass(frozen=True)
class PredictionOptions:
    top: int | None = None
    tags: bool = False
    probabilities: bool = False
    inline: bool = False
    """With no file, return the predictions instead of printing them."""

    @property
    def gives_tags(self) -> bool:
        return bool(self.top or self.tags)


def predict(
    model_location: Location,
    location: Location,
    out: Location | None,
    options: PredictionOptions,
    job: Job,
    session: Session,
    split: str | None = None,
) -> Record:
    file_format = _validate_options(location, out, options, job)
    model = read_model(model_location)
    source, _ = open_with_splits(location, job if split or job.labels else replace(job, labels=["none"]), session)
    count, scorer = validate_split(source, split or "all"), Scorer.from_model(model, source, session)
    summary: Record = {"generation": model.generation, "rows": 0, "out": out and out.url}
    if not (plan := scorer.plan("predict", count)).announce(session, quietly=True):
        return summary | {"plan": plan.summary()}
    rule = TagRule.from_step(model.classifier, job.min_probability)

    def iterate_batches() -> Iterator[tuple[list[str], Floats]]:
        for scores in scorer.iterate_scores("predict", iterate_selections(source, InSplit(split or "all")), count):
            summary["rows"] += len(scores.indices)
            yield scores.selection.catalog.get_ids(scores.indices), scores.values

    batches = iterate_batches()
    batches = chain([next(batches)], batches)  # Bad input fails before a header is written.
    records = (record for batch in batches for record in _make_records(model.concepts, rule, *batch, options))
    if options.inline and not out:
        predictions = list(records)
        return summary | {"predictions": predictions}
    with open_text_output(out) as file:
        if file_format == "jsonl":
            file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
        elif options.gives_tags:
            _write_tag_table(file, records)
        else:
            _write_score_table(
                file, model.concepts, ((ids, _get_values(rule, scores, options)) for ids, scores in batches)
            )
    return summary | {"skipped": count - summary["rows"]}


def _validate_options(location: Location, out: Location | None, options: PredictionOptions, job: Job) -> str:
    """Return the output's format."""
    if (file_format := FORMATS.get(out.suffix) if out else "csv") is None:
        raise InputError(f"--out takes a .csv or .jsonl file, not {out}.")
    if options.top is not None and options.top < 1:
        raise InputError(f"--top must be at least 1, not {options.top}.")
    if job.min_probability is not None and not options.gives_tags:
        raise InputError("--min-probability applies to tags, so it needs --tags or --top.")
    if out and not job.overwrite and out.get_entry():
        raise InputError(f"{out} exists. Choose another --out, or pass --overwrite.")
    if out and any(out.holds(Location.from_path(path)) for path in (*(job.labels or ()), job.ids or location)):
        raise InputError(f"{out} is one of the inputs. Choose another --out.")
    return file_format


def _make_records(
    concepts: list[str], rule: TagRule, ids: list[str], scores: Floats, options: PredictionOptions
) -> Iterator[Record]:
    if not options.gives_tags:
        key = "probabilities" if options.probabilities else "scores"
        for name, row in zip(ids, _get_values(rule, scores, options).tolist(), strict=True):
            yield {"id": name, key: dict(zip(concepts, row, strict=True))}
        return
    offsets, columns = rule.rank(
        scores, rule.apply(scores) if options.tags else rule.mark_top(scores, options.top or 1)
    )
    for name, row, (start, stop) in zip(ids, rule.get_probabilities(scores).round(4), pairwise(offsets), strict=True):
        chosen = columns[start:stop][: options.top]
        yield {"id": name, "tags": [concepts[column] for column in chosen], "probabilities": row[chosen].tolist()}


def _get_values(rule: TagRule, scores: Floats, options: PredictionOptions) -> Floats:
    return (rule.get_probabilities(scores) if options.probabilities else scores).astype(float).round(7)


def _write_tag_table(file: IO[str], records: Iterator[Record]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["id", "tags", "probabilities"])
    for record in records:
        cells = record["id"], ";".join(record["tags"]), ";".join(map(str, record["probabilities"]))
        writer.writerow(map(escape_formula, cells))


def _write_score_table(file: IO[str], concepts: list[str], batches: Iterator[tuple[list[str], Floats]]) -> None:
    """Arrow formats the numbers, which takes a fraction of Python's time."""
    csv.writer(file, lineterminator="\n").writerow(["id", *map(escape_formula, get_score_columns(concepts, ["id"]))])
    for ids, values in batches:
        texts = to_arrow(values.ravel()).cast(pa.large_string())
        rows = pa.LargeListArray.from_arrays(to_arrow(np.arange(0, values.size + 1, values.shape[1])), texts)
        lines = pc.binary_join(rows, strings([","])[0]).to_pylist()
        file.writelines(f"{_quote_cell(escape_formula(name))},{line}\n" for name, line in zip(ids, lines, strict=True))


def _quote_cell(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if re.search(r'[",\r\n]', cell) else cell
