"""The stages that keep a run's model, its evaluation and its tags current."""

from dataclasses import replace

from pcs_dask.commands.run.inputs import RunInputs
from pcs_dask.engine.cache import get_cached, get_or_compute
from pcs_dask.engine.update.operation import UpdateResult
from pcs_dask.sources.source import Source
from pcs_dask.stages.labelled_rows import LabelledRows
from pcs_dask.stages.like import adopt_model
from pcs_dask.stages.models.assessment import Assessment
from pcs_dask.stages.models.evaluation import Evaluation
from pcs_dask.stages.models.stored_labels import StoredLabels
from pcs_dask.stages.models.tagging import update_tags
from pcs_dask.stages.models.training import CurrentModel, Trainer, TrainResult
from pcs_dask.stages.settings import Overwrite
from pcs_dask.storage.outputs.tags import TagTable
from pcs_dask.storage.review_log import ReviewLog


def train_model(inputs: RunInputs, current: CurrentModel | None, labelled: LabelledRows) -> TrainResult:
    location, job, session = inputs.directory.get_output("train"), inputs.job, inputs.session
    if inputs.like:
        return adopt_model(location, inputs.like, current, labelled, session)
    answers = (file for file in inputs.files if file.origin == str(inputs.directory.answers))
    reviewed_ids = [
        *(name for file in answers for name in file.ids or ()),
        *ReviewLog.read(inputs.directory).withdrawn_ids,
    ]
    trainer = Trainer(
        location, current, job, Overwrite.for_pipeline(job), session, True, inputs.descriptions, reviewed_ids
    )
    return trainer.update(labelled) if inputs.files or trainer.descriptions else trainer.keep_without_labels()


def make_assessment(inputs: RunInputs, trained: TrainResult, labelled: LabelledRows) -> Assessment | None:
    """Labels that were rejected must not score the model either, so then its own stored labels do."""
    model = trained.model
    if not model or model.inputs.lineage != labelled.selection.source.pipeline.lineage:
        return None
    if not trained.follows_labels and (stored := StoredLabels.read(model)):
        labelled = replace(labelled, labels=replace(stored.to_file(), ids=None, matrix=stored.align(labelled.catalog)))
    min_probability = get_min_probability(inputs, trained)
    return Assessment(model, labelled, inputs.job.test, min_probability, bool(inputs.like), inputs.session)


def evaluate_model(inputs: RunInputs, trained: TrainResult, assessment: Assessment | None) -> Evaluation:
    key, reporter = inputs.directory.get_record("evaluation"), inputs.session.reporter
    if not assessment:  # The model is older than the stores' steps.
        cached = get_cached(key, None, Evaluation)
        return cached if cached and trained.model and cached.generation == trained.model.generation else Evaluation()
    evaluation = get_or_compute(key, assessment.digest, Evaluation, assessment.measure)
    evaluation.report(reporter)
    if not evaluation.means and assessment.labelled.labels.matrix.labelled_mask.any():
        reporter.warn("there are no labelled test rows, so no mAP")
    return evaluation


def tag_rows(
    inputs: RunInputs, trained: TrainResult, sources: list[Source], labelled: LabelledRows
) -> UpdateResult[TagTable]:
    assert trained.model
    location, min_probability = inputs.directory.get_output("tag"), get_min_probability(inputs, trained)
    return update_tags(location, trained.model, sources, min_probability, inputs.session, labelled.catalog)


def get_min_probability(inputs: RunInputs, trained: TrainResult) -> float | None:
    """A run that is rejected changes no existing tag."""
    return inputs.state.options.get("min_probability") if trained.is_rejected else inputs.job.min_probability
