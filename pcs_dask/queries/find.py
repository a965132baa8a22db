"""The rows that are nearest to a text, an image, a row or a vector, or that score highest for a concept."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.columns import strings
from pcs_dask.engine.selection import Selection, has_id, select_rows
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.fitted import IMAGES, FittedPipeline
from pcs_dask.labels.model import fold
from pcs_dask.queries.collection import Collection
from pcs_dask.queries.ranking import CodeScorer, Scorer, TopRows, VectorScorer
from pcs_dask.queries.scan import get_ids, has_position, scan_store, scan_tags, scan_vectors
from pcs_dask.rows import drop_embeddings
from pcs_dask.sources.images.objects import read_image
from pcs_dask.stages.inputs import get_vectors
from pcs_dask.steps.pipeline import Pipeline

DEFAULT_TOP = 20


@dataclass(frozen=True)
class Matches:
    """The best first."""

    ids: list[str]
    scores: Floats


def find_matches(collection: Collection, session: Session, top: int = DEFAULT_TOP, **query: Any) -> Matches:
    """`query` has one value that is not None: `text`, `image`, `id`, `concept` or `vector`."""
    if len(given := {name: value for name, value in query.items() if value is not None}) != 1:
        raise InputError(f"give exactly one of {', '.join(query)}, not {' and '.join(given) or 'none'}.")
    if not isinstance(top, int | np.integer) or top < 1:
        raise InputError(f"--top must be an integer of at least 1, not {top!r}.")
    ((name, value),) = given.items()
    return _FINDERS[name](collection, value, int(top), session)


def find_by_vector(collection: Collection, vector: Any, top: int, session: Session) -> Matches:
    """The score is the cosine between `vector` and a row's decoded vector."""
    pipeline, query = collection.vectors.pipeline, np.asarray(vector, np.float64)
    if query.shape not in ((pipeline.width,), (1, pipeline.width)):
        raise InputError(
            f"the query has shape {query.shape}, and the rows of {collection} have {pipeline.width:,} values. "
            "`Model.transform` gives such a vector."
        )
    if not 0 < (norm := np.linalg.norm(query)) < np.inf:
        raise InputError(f"the query's vector has norm {norm}, so its cosine with the rows is undefined.")
    query = query.ravel() / norm
    if not (store := collection.store):
        return _name_rows(collection, scan_vectors(collection.vectors, query, top, session), session)
    scorer: Scorer = VectorScorer(query)
    if pipeline.is_packed:
        scorer = CodeScorer(query, pipeline.steps[-1].arrays["centre"], pipeline.steps[-1].parameters["bits"])
    return _name_rows(collection, scan_store(store, store.row_arrays[0], scorer, top, session), session)


def find_by_id(collection: Collection, row_id: object, top: int, session: Session) -> Matches:
    """The row itself is the first match."""
    selection = _select_row(collection, str(row_id), session)
    if not selection.catalog.valid_mask.any():
        problem = "was removed, or is unreadable" if len(selection) else "does not exist"
        examples = collection.vectors.read_catalog(collection.vectors.partitions[0]).ids[:1].to_pylist()
        raise InputError(f"the row {str(row_id)!r} of {collection} {problem}. Its first id is {examples[0]!r}.")
    return find_by_vector(
        collection, get_vectors(selection[selection.catalog.valid_mask], session).load(), top, session
    )


def find_by_image(collection: Collection, image: Any, top: int, session: Session) -> Matches:
    """`image` is a path or URL, a Pillow image or an array of pixels."""
    if (pipeline := collection.vectors.pipeline).input_width != IMAGES:
        raise InputError(f"{collection} was made from vectors, so it has no encoder for an image. Search by id.")
    decoded = read_image(image, "the query image")
    steps = Pipeline.after(FittedPipeline(IMAGES), pipeline.steps, session.options.device or "auto")
    return find_by_vector(collection, drop_embeddings(replace(steps, decodes_output=True)([decoded])), top, session)


def find_by_text(collection: Collection, text: str, top: int, session: Session) -> Matches:
    """The score is the cosine between the text's embedding and that of the whole image."""
    from pcs_dask.steps.features.networks.embeddings import find_embedding_step, list_sections

    store, step = collection.store, find_embedding_step(collection.vectors.pipeline.steps)
    if not (store and step):
        raise InputError(
            f"{collection} is not aligned with text, so it cannot be searched by text. "
            "Make a new output with --features siglip2."
        )
    if not text.strip():
        raise InputError("the text to search for is empty.")
    from pcs_dask.steps.features.networks.text import embed_texts

    query, section = embed_texts(step, [text])[0].astype(np.float64), list_sections(step)[0]
    scorer = CodeScorer(query, section.centre, section.bits, section.columns)
    return _name_rows(collection, scan_store(store, store.row_arrays[1], scorer, top, session), session)


def find_by_concept(collection: Collection, concept: str, top: int, session: Session) -> Matches:
    """The score is the model's, as the tag table holds it."""
    table = collection.open_tags()
    concepts = table.header.model.concepts
    if fold(concept) not in (folded := list(map(fold, concepts))):
        similar = ", ".join(get_close_matches(concept, concepts, 5, cutoff=0))
        raise InputError(f"the model of {collection} has no concept {concept!r}. The most similar names: {similar}.")
    best = scan_tags(table, folded.index(fold(concept)), top, session)
    return Matches(get_ids(table, best.positions), best.scores)


_FINDERS: dict[str, Any] = {
    "text": find_by_text,
    "image": find_by_image,
    "id": find_by_id,
    "concept": find_by_concept,
    "vector": find_by_vector,
}


def _select_row(collection: Collection, row_id: str, session: Session) -> Selection:
    source = collection.vectors
    if (store := collection.store) and store.is_finished(manifest := store.read_manifest()):
        ranges = (entry.id_range for entry in manifest.partitions)
        partitions = [p for p, (low, high) in zip(source.partitions, ranges, strict=False) if low <= row_id <= high]
        source = replace(source, partitions=partitions)
    return select_rows(source, session, partial(has_id, strings([row_id])))


def _name_rows(collection: Collection, best: TopRows, session: Session) -> Matches:
    if store := collection.store:
        return Matches(get_ids(store, best.positions), best.scores)
    catalog = select_rows(collection.vectors, session, partial(has_position, best.positions)).catalog
    return Matches(catalog.get_ids(np.searchsorted(catalog.positions, best.positions)), best.scores)
