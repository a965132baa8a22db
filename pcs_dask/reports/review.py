"""The section of a run's report on the random review questions."""

from pcs_dask.reports.pages import Section
from pcs_dask.review.answers import ReviewState
from pcs_dask.review.quality import estimate_quality
from pcs_dask.stages.models.stored_labels import StoredLabels
from pcs_dask.storage.models import SavedModel
from pcs_dask.storage.review_log import ReviewLog
from pcs_dask.storage.run_directory import RunDirectory

EXPLANATION = (
    "Precision and recall of the predicted tags, with 95% intervals, from the review questions that were drawn at "
    "random. Each answer is compared with the tag that its row had before the model was trained on it."
)


def describe_review(directory: RunDirectory, model: SavedModel | None) -> list[Section]:
    """Return no section until a random question has an answer."""
    if not (model and ReviewLog.read(directory).draws):
        return []
    overall, by_concept = estimate_quality(ReviewState.read(directory), StoredLabels.read(model), model.concepts)
    table = [
        {"concept": name, "random answers": quality.answer_count}
        | {"precision": str(quality.precision or "not known yet"), "recall": str(quality.recall or "not known yet")}
        for name, quality in [("(all of these)", overall), *by_concept.items()]
    ]
    return [Section("Review", EXPLANATION, table=table)] if by_concept else []
