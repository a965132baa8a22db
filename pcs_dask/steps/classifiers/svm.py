"""The last step of a model: scaling, the SVMs, and the rules that turn their scores into tags."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pcs_dask.arrays import Array, Floats
from pcs_dask.engine.executor import Executor
from pcs_dask.fitted import UNIT_LENGTH, FittedPipeline, FittedStep
from pcs_dask.kernels.scaling import centre_and_normalise
from pcs_dask.labels.matrix import NEGATIVE
from pcs_dask.options.base import Settings
from pcs_dask.progress import Reporter
from pcs_dask.steps.base import MAX_UNLABELLED_ROWS, ClassifierStep, TrainingData, get_norm_scaling
from pcs_dask.steps.classifiers.linear.calibrator import Calibrator
from pcs_dask.steps.classifiers.linear.training import Svms, SvmSettings, estimate_working_bytes, fit_svms
from pcs_dask.steps.classifiers.linear.weak_negatives import fit_with_weak_negatives
from pcs_dask.steps.classifiers.open_set import OPEN_SET_NOTE, BestScores, has_outliers
from pcs_dask.steps.classifiers.training_rows import (
    concatenate_rows,
    estimate_collection_mean,
    normalise_rows,
    score_valid_rows,
)
from pcs_dask.text import format_truncated_list

OUTLIER_EVIDENCE = (50, 500), (2.0, 0.5)
"""Sample sizes, and the standard errors that they require. A small sample gives poor thresholds, so it needs more."""
MIN_EXCLUSIVE_ROWS = 100
"""Fewer single-label rows are no evidence that the concepts of an open set exclude each other."""


class SvmStep(ClassifierStep):
    kind = "svm"
    default_settings: ClassVar[Settings] = {
        "C": "auto",
        "loss": "squared_hinge",
        "class_weight": "none",
        "centre": True,
    }

    @classmethod
    def estimate_training_bytes(
        cls,
        label_shape: tuple[int, int],
        inputs: FittedPipeline,
        settings: Settings,  # noqa: ARG003
        memory_bytes: int,
    ) -> tuple[int, int]:
        row_count, concept_count = label_shape
        working_bytes = estimate_working_bytes(row_count + MAX_UNLABELLED_ROWS, inputs.width, memory_bytes)
        return working_bytes, 4 * inputs.width * (concept_count + 1)

    @classmethod
    def fit(cls, data: TrainingData, settings: Settings, executor: Executor) -> FittedStep:
        step, held_out = cls._fit_closed_set(data, settings, executor)
        if len(data.unlabelled) and cls._is_open_set(step, held_out, data, executor):
            executor.reporter.note(OPEN_SET_NOTE)
            step = cls._fit_open_set(step, data, settings, executor)
        report_weak_concepts(step, executor.reporter)
        return step

    def transform(self, values: Floats) -> Floats:
        """Return w x + b for each row and concept (eq. 11 of the PCS paper)."""
        arrays = self.fitted.arrays
        if "centre" in arrays:
            values = centre_and_normalise(values, arrays["centre"], get_norm_scaling([self.fitted]))
        return values @ arrays["coef"].T + arrays["intercept"]

    def get_settings(self) -> Settings:
        return {"C": self.fitted.parameters["C"]}

    def summarise(self) -> dict[str, Any]:
        C, validation = self.fitted.parameters["C"], dict(self.fitted.parameters["validation"])
        return {"C": C, "validation_map": validation.get(C), "dual_gap": float(self.fitted.arrays["gaps"].max())}

    @classmethod
    def _fit_closed_set(
        cls, data: TrainingData, settings: Settings, executor: Executor
    ) -> tuple[FittedStep, BestScores]:
        """Return the fit to the labelled rows alone, and their best held-out scores."""
        solver_settings, calibrator = get_solver_settings(settings), Calibrator(len(data.concepts))
        centre = data.mean.astype(np.float32) if settings["centre"] else None
        svms = fit_svms(
            normalise_rows(data.rows, centre, data.norm_scaling),
            data.labels,
            solver_settings,
            executor,
            calibrator.add_group,
        )
        parameters = {
            "concepts": data.concepts,
            "single_label": data.single_label,
            "C": svms.C,
            "loss": settings["loss"],
            "class_weight": settings["class_weight"],
            "tol": solver_settings.tol,
            "route": svms.route,
            "validation": [[C, score] for C, score in svms.validation.items()],
        }
        if data.norm_scaling != UNIT_LENGTH:
            parameters["norm_scaling"] = list(data.norm_scaling)
        arrays = get_weight_arrays(svms, centre) | calibrator.compute_arrays()
        return FittedStep(cls.kind, len(data.concepts), parameters, arrays), calibrator.best_scores

    @classmethod
    def _is_open_set(cls, step: FittedStep, held_out: BestScores, data: TrainingData, executor: Executor) -> bool:
        if not data.labels.count_by_concept(NEGATIVE).all():
            return True
        unlabelled = BestScores.from_scores(score_valid_rows(cls(step), data.unlabelled, executor))
        standard_errors = float(np.interp(len(data.unlabelled), *OUTLIER_EVIDENCE))
        if data.single_label:
            return has_outliers(held_out, unlabelled, standard_errors)
        # Outliers either score low among the tagged rows, or make the tagged rows rarer than the thresholds assume.
        thresholds = step.arrays["thresholds"]
        views = BestScores.select_tagged, BestScores.clip_untagged
        return any(
            has_outliers(view(held_out, thresholds), view(unlabelled, thresholds), standard_errors) for view in views
        )

    @classmethod
    def _fit_open_set(
        cls, closed: FittedStep, data: TrainingData, settings: Settings, executor: Executor
    ) -> FittedStep:
        mean, unlabelled = estimate_collection_mean(data, executor)
        rows, centre = concatenate_rows(data.rows, unlabelled), mean if settings["centre"] else None
        solver_settings = get_solver_settings(settings | {"C": closed.parameters["C"]})
        svms, calibration = fit_with_weak_negatives(
            normalise_rows(rows, centre, data.norm_scaling), data.labels, solver_settings, executor
        )
        single_label = data.single_label and len(data.rows) >= MIN_EXCLUSIVE_ROWS
        parameters = closed.parameters | {"open_set": True, "single_label": single_label, "route": svms.route}
        return replace(closed, parameters=parameters, arrays=get_weight_arrays(svms, centre) | calibration)


def get_solver_settings(settings: Settings) -> SvmSettings:
    return SvmSettings(settings["C"], settings["loss"] == "squared_hinge", settings["class_weight"] == "balanced")


def get_weight_arrays(svms: Svms, centre: Floats | None) -> dict[str, Array]:
    arrays = {"coef": np.ascontiguousarray(svms.weights[:, :-1]), "intercept": svms.weights[:, -1].copy()}
    return arrays | {"gaps": svms.gaps} | ({} if centre is None else {"centre": centre})


def report_weak_concepts(step: FittedStep, reporter: Reporter) -> None:
    concepts, gaps, tolerance = np.array(step.parameters["concepts"]), step.arrays["gaps"], step.parameters["tol"]
    if len(unconverged := concepts[gaps > tolerance]):
        reporter.warn(
            f"the SVMs did not converge for {format_truncated_list(unconverged, len(unconverged))}: the relative "
            f"duality gap is up to {gaps.max():.2g}, against {tolerance:g}. Try a smaller --C, or centring."
        )
    if len(rare := concepts[step.arrays["fallback"]]):
        names = format_truncated_list(rare, len(rare))
        rule = "only where they stand out" if step.parameters.get("open_set") else "as often as they occur"
        reporter.note(f"too rare for their own calibration, so tagged {rule}: {names}")
