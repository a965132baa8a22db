"""Rows of no concept get no tag, and collections without such rows keep their model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from pcs_dask.engine.executor import threads
from pcs_dask.estimators.data import to_rows
from pcs_dask.kernels.calibration import TagRule
from pcs_dask.labels.matrix import LabelMatrix
from pcs_dask.progress import Reporter
from pcs_dask.steps.base import TrainingData
from pcs_dask.steps.classifiers.linear.training import SvmSettings, SvmTrainer, Targets
from pcs_dask.steps.classifiers.src import SrcStep
from pcs_dask.steps.classifiers.sspic import SspicStep
from pcs_dask.steps.classifiers.svm import SvmStep

CLASS_MEANS = np.random.default_rng(0).standard_normal((12, 96))
KNOWN_CLASSES = np.arange(3)


def sample_rows(classes, seed):
    noise = np.random.default_rng(seed).standard_normal((len(classes), CLASS_MEANS.shape[1]))
    return (2 + CLASS_MEANS[classes] + 0.8 * noise).astype(np.float32)


def fit_step(unlabelled_classes, step_class=SvmStep, examples=8, single_label=True, known=KNOWN_CLASSES):
    classes = np.repeat(known, examples)
    rows, labels = sample_rows(classes, 1), LabelMatrix.from_dense(np.where(classes[:, None] == known, 1, -1))
    unlabelled = (
        (to_rows(sample_rows(unlabelled_classes, 2)), len(unlabelled_classes)) if len(unlabelled_classes) else ()
    )
    data = TrainingData(to_rows(rows), labels, list(map(str, known)), rows.mean(axis=0), single_label, *unlabelled)
    with threads(1, 2**32, Reporter()) as executor:
        return step_class(step_class.fit(data, step_class.default_settings, executor))


def compute_precision_and_recall(step, classes):
    tagged = step.transform(sample_rows(classes, 3)) >= step.fitted.arrays["thresholds"]
    expected = classes[:, None] == np.arange(step.fitted.width)
    return (tagged & expected).sum() / tagged.sum(), (tagged & expected).sum() / expected.sum()


@pytest.mark.parametrize(
    ("step_class", "options"),
    [
        (SvmStep, {}),
        (SvmStep, {"single_label": False}),
        (SvmStep, {"examples": 60}),
        (SvmStep, {"single_label": False, "known": np.arange(1)}),
        (SrcStep, {}),
        (SspicStep, {}),
    ],
)
def test_rows_of_other_classes_get_no_tag(step_class, options):
    classes = np.arange(300) % 12
    step = fit_step(classes, step_class, **options)
    assert step.fitted.parameters["open_set"]
    assert min(compute_precision_and_recall(step, classes)) > 0.85
    thresholds, sigmoids = step.fitted.arrays["thresholds"], step.fitted.arrays["sigmoids"]
    assert_allclose(TagRule(sigmoids, None, False).get_probabilities(thresholds[None]), 0.5)
    assert (sigmoids[:, 0] > 0).all()


def test_a_minority_of_clear_outliers_gets_no_tag():
    classes = np.concatenate([np.arange(105) % 3, 3 + np.arange(45) % 9])
    step = fit_step(classes)
    assert step.fitted.parameters["open_set"]
    assert min(compute_precision_and_recall(step, classes)) > 0.9


def test_a_concept_that_dominates_the_collection_keeps_its_recall():
    classes = np.concatenate([np.zeros(200, int), np.arange(120) % 12])
    step = fit_step(classes)
    assert step.fitted.parameters["open_set"]
    assert min(compute_precision_and_recall(step, classes)) > 0.9


@pytest.mark.parametrize("step_class", [SvmStep, SrcStep])
@pytest.mark.parametrize("counts", [(40, 40, 40), (200, 10, 10)])
def test_unlabelled_rows_of_the_labelled_classes_leave_the_model_unchanged(step_class, counts):
    step = fit_step(np.repeat(KNOWN_CLASSES, counts), step_class)
    assert step.fitted.digest == fit_step([], step_class).fitted.digest


def test_few_single_label_examples_allow_two_tags_and_many_do_not():
    classes = np.arange(300) % 12
    step = fit_step(classes)
    scores = step.transform((2 + CLASS_MEANS[0] + CLASS_MEANS[1]).astype(np.float32)[None])
    assert not step.fitted.parameters["single_label"]
    assert (scores[0] >= step.fitted.arrays["thresholds"]).tolist() == [True, True, False]
    assert fit_step(classes, examples=40).fitted.parameters["single_label"]


@pytest.mark.parametrize("route", ["gram", "newton"])
def test_offsets_and_row_weights_give_the_optimum_of_their_objective(route):
    rng = np.random.default_rng(0)
    rows, signs = rng.normal(0.1, 0.3, (80, 10)).astype(np.float32), rng.choice([-1, 0, 1], 80).astype(np.int8)
    offsets, row_weights = rng.normal(0.3, 1, 80).astype(np.float32), rng.uniform(0.01, 1, 80)

    def compute_objective(weights):
        slacks = np.maximum(1 - signs * (offsets + rows @ weights[:-1] + weights[-1]), 0) * np.abs(signs)
        return weights @ weights / 2 + 2 * row_weights @ slacks**2

    with threads(1, 2**32, Reporter()) as executor:
        trainer = SvmTrainer(to_rows(rows), SvmSettings(route=route), executor)
        weights, gaps = trainer.fit(Targets(np.arange(1), signs[None], None, row_weights, offsets[None]), 2.0)
    expected = minimize(compute_objective, np.zeros(11)).fun
    assert expected < 0.95 * compute_objective(np.zeros(11))
    assert compute_objective(weights[0]) == pytest.approx(expected, rel=1e-3)
    assert gaps[0] <= 1e-3
