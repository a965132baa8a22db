"""A model's accuracy on labelled rows that it has not seen."""

import re
from dataclasses import replace

import numpy as np

from pcs_dask.columns import index_in
from pcs_dask.engine.selection import InSplit, select_rows
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.kernels.calibration import TagRule
from pcs_dask.options.job import Job
from pcs_dask.stages.inputs import choose_test_split, validate_split
from pcs_dask.stages.labelled_rows import open_labelled
from pcs_dask.stages.models.evaluation import measure
from pcs_dask.stages.models.scoring import Scorer, Scores
from pcs_dask.storage.location import Location
from pcs_dask.storage.models import read_model
from pcs_dask.storage.records import Record
from pcs_dask.text import format_truncated_list


def evaluate(
    model_location: Location,
    location: Location,
    job: Job,
    session: Session,
    split: str | None = None,
    allow_fitted: bool = False,
    voc_results: Location | None = None,
) -> Record:
    model, labelled = read_model(model_location), open_labelled(location, job, session, "evaluating")
    source, train = labelled.selection.source, model.header.settings["train"]
    validate_split(source, split := split or choose_test_split(source, "train" if train == "all" else train) or "all")
    test = labelled.get_test_rows(split)
    # A results file lists the unlabelled rows too.
    if not len(selection := select_rows(source, session, InSplit(split)) if voc_results else test.selection):
        raise InputError(f"{labelled.labels.origin} labels no row of split {split!r}.")
    plan = (scorer := Scorer.from_model(model, source, session)).plan("evaluate", len(selection))
    if not plan.announce(session, quietly=True):
        return {"plan": plan.summary()}
    scores = scorer.score("evaluate", selection)
    if (fitted := scores.mark_fitted(model.pipeline)).any() and not allow_fitted:
        raise InputError(
            f"the model was fitted on {fitted.sum():,} of these {len(fitted):,} rows, or on copies of them. "
            "Pass a held-out --split, or --allow-fitted."
        )
    if voc_results:
        _write_voc_results(voc_results, split, scores, model.concepts)
    rows = index_in(selection.catalog[scores.indices].ids, test.catalog.ids)
    values = scores.values[rows >= 0]
    tagged = TagRule.from_step(model.classifier, job.min_probability).apply(values)
    evaluation = measure(model.concepts, test[rows[rows >= 0]].labels, values, tagged)
    if not evaluation.means and not voc_results:
        names = format_truncated_list(model.concepts, len(model.concepts))
        raise InputError(f"none of the model's concepts ({names}) has a positive in {labelled.labels.origin}.")
    evaluation.report(session.reporter)
    return replace(evaluation, split=split, generation=model.generation).to_record()


def _write_voc_results(directory: Location, split: str, scores: Scores, concepts: list[str]) -> None:
    ids = scores.selection.catalog.get_ids(scores.indices)
    for concept, column in zip(concepts, np.transpose(scores.values), strict=True):
        lines = "".join(f"{name} {score:.7f}\n" for name, score in zip(ids, column.tolist(), strict=True))
        name = re.sub(r"[^\w -]", lambda match: "".join(f"%{b:02X}" for b in match[0].encode()), f"{split}_{concept}")
        (directory / f"comp1_cls_{name}.txt").write(lines.encode())
