"""Concept names to text vectors, and the weight of each rival. docs/names.md gives the method."""

import re
from typing import Any

import numpy as np

from pcs_dask.arrays import Array, Floats
from pcs_dask.progress import Reporter
from pcs_dask.steps.base import NamedConcepts
from pcs_dask.steps.classifiers.text.scoring import SCORING_PARAMETERS
from pcs_dask.steps.classifiers.text.vocabulary import RIVALS, list_covered_rivals

NAME_TEMPLATES = ("a photo of a {}.", "there is a {} in the scene.", "{}")
"""A rival takes only the first, since each prompt costs a pass of the text tower."""
DESCRIPTION_TEMPLATE = "a photo of {}."
NAME_WEIGHT_RAMP = (0.12, 0.25), (0.0, 0.7)
"""A name's similarity to its description, and its share of their vector. A code such as K7 has none."""
SIMILARITY_RATE, MAX_SIMILARITY = 4.0, 0.45
"""A rival's weight is exp(SIMILARITY_RATE min(similarity, MAX_SIMILARITY))."""
RIVAL_SYNONYM_SIMILARITY, CONCEPT_SYNONYM_SIMILARITY = 0.65, 0.85
"""From these similarities on, a word of the vocabulary or another concept is no rival."""
CONCEPT_WEIGHT = 2.0
"""The factor on the user's other concepts, which the collection is more likely to hold."""
EMBEDDING_FORMAT = ("dims", "windows", "image_bits", "window_bits", "embedding_bytes")


def embed_concepts(named: NamedConcepts, reporter: Reporter) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the parameters and arrays of a `TextScorer`."""
    rival_prompts = [NAME_TEMPLATES[0].format(rival) for rival in RIVALS]
    concept_prompts = [list_prompts(*item) for item in named.descriptions.items()]
    vectors = _embed_prompts(
        [*rival_prompts, *(prompt for group in concept_prompts for prompt in group)], named, reporter
    )
    # All text vectors share a large component. Without it, equal lengths let one threshold suit every name.
    origin = np.mean([vectors[prompt] for prompt in rival_prompts], axis=0)
    rivals = np.array([vectors[prompt] for prompt in rival_prompts]) - origin
    concepts = [_combine_prompts(np.array([vectors[prompt] for prompt in group]), origin) for group in concept_prompts]
    directions = _normalise(np.vstack([concepts, rivals]))
    parameters = SCORING_PARAMETERS | {
        "descriptions": [list(item) for item in named.descriptions.items()],
        "prompts": list(vectors),
        "features_digest": named.features.digest,
        "embedding_format": {name: named.features.parameters[name] for name in EMBEDDING_FORMAT},
    }
    arrays = {
        "prompt_vectors": np.array(list(vectors.values()), np.float32),
        "text_vectors": (directions * np.linalg.norm(rivals, axis=1).mean()).astype(np.float32),
        "rival_weights": _weigh_rivals(list(named.descriptions), directions),
        "embedding_centres": named.features.arrays["embedding_centres"],
    }
    return parameters, arrays


def list_prompts(name: str, description: str) -> list[str]:
    """Return the name's prompts, followed by the description's if there is one."""
    description = re.sub(r"(?i)^(an? )?(photo|picture|image)s? of ", "", description).rstrip(". ")
    prompts = [template.format(name.replace("_", " ")) for template in NAME_TEMPLATES]
    return [*prompts, DESCRIPTION_TEMPLATE.format(description)] if description else prompts


def _embed_prompts(prompts: list[str], named: NamedConcepts, reporter: Reporter) -> dict[str, Floats]:
    """Run the text tower only for the prompts that the previous model lacks."""
    vectors: dict[str, Floats] = {}
    if named.previous and named.previous.parameters.get("features_digest") == named.features.digest:
        vectors |= zip(named.previous.parameters["prompts"], named.previous.arrays["prompt_vectors"], strict=True)
    if missing := [prompt for prompt in dict.fromkeys(prompts) if prompt not in vectors]:
        from pcs_dask.steps.features.networks.text import embed_texts

        reporter.note(f"embedding {len(missing):,} prompts")
        vectors |= zip(missing, embed_texts(named.features, missing), strict=True)
    return {prompt: vectors[prompt] for prompt in prompts}


def _combine_prompts(vectors: Floats, origin: Floats) -> Floats:
    """Return a concept's direction from `origin`, given the vectors of `list_prompts`."""
    name = _normalise(_normalise(vectors[: len(NAME_TEMPLATES)].sum(axis=0)) - origin)
    if len(vectors) == len(NAME_TEMPLATES):
        return name
    description = _normalise(vectors[-1] - origin)
    name_weight = float(np.interp(name @ description, *NAME_WEIGHT_RAMP))
    return name_weight * name + (1 - name_weight) * description


def _weigh_rivals(names: list[str], directions: Floats) -> Floats:
    """Return shape (concepts + rivals, concepts), like the similarities. Each column sums to 1."""
    similarities = directions @ directions[: len(names)].T
    to_concepts, to_rivals = np.vsplit(similarities, [len(names)])
    is_synonym = to_rivals >= RIVAL_SYNONYM_SIMILARITY
    is_covered = np.transpose([np.isin(RIVALS, list_covered_rivals(name)) for name in names])
    is_covered_concept = is_synonym.T.astype(np.float32) @ is_covered > 0
    is_rival_concept = (to_concepts < CONCEPT_SYNONYM_SIMILARITY) & ~is_covered_concept & ~is_covered_concept.T
    weights = np.vstack([CONCEPT_WEIGHT * is_rival_concept, ~(is_synonym | is_covered)])
    weights *= np.exp(SIMILARITY_RATE * np.minimum(similarities, MAX_SIMILARITY))
    return (weights / np.maximum(weights.sum(axis=0), 1e-30)).astype(np.float32)


def _normalise(vectors: Floats) -> Floats:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
