"""`--concepts`: which names a model gets, and what they require of its rows."""

from dataclasses import replace

from pcs_dask.digests import digest
from pcs_dask.errors import InputError
from pcs_dask.labels.concept_names import read_concept_names
from pcs_dask.labels.model import LabelKind, Labels, fold
from pcs_dask.options.models import ModelOptions
from pcs_dask.stages.models.label_changes import LabelChanges
from pcs_dask.storage.location import Location
from pcs_dask.storage.models import SavedModel

TEXT_ALIGNED_FEATURES = "siglip2"

type Descriptions = dict[str, str]
"""Each named concept's description, which may be empty."""


def read_descriptions(options: ModelOptions) -> Descriptions | None:
    """Return None if the option is absent, which keeps the current model's names."""
    if options.concepts is None:
        return None
    return {} if options.concepts == "none" else read_concept_names(Location.from_path(options.concepts))


def get_descriptions(model: SavedModel | None) -> Descriptions:
    return dict(model.classifier.parameters.get("descriptions", ())) if model else {}


def add_names_to_digest(labels_digest: str, descriptions: Descriptions) -> str:
    return digest(labels_digest, list(descriptions.items())) if descriptions else labels_digest


def is_answer_table(file: Labels) -> bool:
    """Beside names, a table of pairs holds corrections, which are no random sample to hold test rows out of."""
    return file.kind is LabelKind.PAIRS and not file.splits


def make_unaligned_error(origin: object) -> InputError:
    return InputError(
        f"--concepts needs text-aligned features, and {origin} has none. "
        f"Start from the images with --features {TEXT_ALIGNED_FEATURES}, in a new directory or with --overwrite."
    )


def describe_concept_changes(changes: LabelChanges, before: list[str], after: list[str]) -> LabelChanges:
    """Return `changes` with the added and the lost concepts of a model that has names."""
    renamed = {fold(name) for pair in changes.renamed_concepts.items() for name in pair}
    old, new = ({fold(name): name for name in names if fold(name) not in renamed} for names in (before, after))
    added, lost = ([first[key] for key in first if key not in second] for first, second in ((new, old), (old, new)))
    return replace(changes, added_concepts=added, lost_concepts=lost)
