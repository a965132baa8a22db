"""The text scorer and its kernel against plain references. tests/commands/test_names.py runs the commands."""

import fake_siglip
import numpy as np
import pytest
from numpy.testing import assert_allclose

from pcs_dask.kernels import codes
from pcs_dask.kernels.code_product import CodeProduct
from pcs_dask.kernels.features import int16_product
from pcs_dask.progress import Reporter
from pcs_dask.steps.base import NamedConcepts
from pcs_dask.steps.classifiers.text.prompts import embed_concepts
from pcs_dask.steps.classifiers.text.scoring import TextScorer
from pcs_dask.steps.classifiers.text.vocabulary import RIVALS
from pcs_dask.steps.features.networks.embeddings import list_sections

FEATURES = fake_siglip.FakeSiglipStep.plan(None, {})


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("dims", [256, 255])
def test_code_products_are_unbiased_and_equal_on_every_processor(monkeypatch, bits, dims):
    rng = np.random.default_rng(0)
    centre, weights = rng.normal(size=dims).astype(np.float32), rng.normal(size=(21, dims)).astype(np.float32)
    rows = (centre + rng.normal(size=(301, dims))).astype(np.float32)
    records = codes.encode(rows, centre, bits, codes.STEP_IN_DEVIATIONS[bits])
    products = CodeProduct(weights, centre, bits).multiply(records)
    expected, actual = (rows - centre) @ weights.T, products - centre @ weights.T
    assert (actual * expected).sum() / (expected**2).sum() == pytest.approx(1, abs=0.025)
    monkeypatch.setattr(int16_product, "IS_SUPPORTED", False)
    assert_allclose(products, CodeProduct(weights, centre, bits).multiply(records), atol=0.02)


def test_scores_follow_their_formula(monkeypatch):
    fake_siglip.install(monkeypatch)
    parameters, arrays = embed_concepts(NamedConcepts({"cat": "", "bus": ""}, FEATURES), Reporter())
    images = [fake_siglip.make_image(objects, 0) for objects in (["cat"], ["lamp"], ["bus", "cat"])]
    embeddings = fake_siglip.FakeSiglipStep(FEATURES).transform(images).embeddings
    expected = np.full((3, 2), -parameters["threshold"])
    for section, weight, gain in zip(list_sections(FEATURES), (0.3, 0.7), (1.012, 1.135), strict=True):
        for row, packed in enumerate(embeddings):
            vectors = codes.decode(
                packed[section.columns].reshape(-1, section.record_bytes), section.centre, section.bits
            )
            logits = 40 * (section.centre + gain * (vectors - section.centre)) @ arrays["text_vectors"].T.astype(float)
            for concept, rival_weights in enumerate(arrays["rival_weights"].T):
                expected[row, concept] += weight * max(x[concept] - np.log(rival_weights @ np.exp(x)) for x in logits)
    assert (expected >= 0).tolist() == [[True, False], [False, False], [True, True]]
    assert_allclose(TextScorer(parameters, arrays).compute_scores(embeddings), expected, atol=2e-3)


def test_synonyms_and_instances_of_a_general_term_are_not_its_rivals(monkeypatch):
    fake_siglip.install(monkeypatch)
    names = ["kitty", "Animals", "bus"]
    weights = embed_concepts(NamedConcepts(dict.fromkeys(names, ""), FEATURES), Reporter())[1]["rival_weights"]
    excluded = [
        {name for name, weight in zip(names + RIVALS, column, strict=True) if not weight} for column in weights.T
    ]
    assert excluded[0] == {"kitty", "cat", "Animals"}
    assert excluded[1] >= {"kitty", "cat", "horse"}
    assert not excluded[1] & {"bus", "sofa"}
    assert excluded[2] == {"bus"}
