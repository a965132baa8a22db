"""Tags from concept names: a text score for each name, plus the correction that its labels give."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from pcs_dask.arrays import Array, Floats, Ints
from pcs_dask.engine.executor import Executor
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedPipeline, FittedStep
from pcs_dask.labels.matrix import UNKNOWN
from pcs_dask.options.base import Settings
from pcs_dask.rows import EmbeddedRows
from pcs_dask.steps.base import ClassifierStep, Cost, TrainingData
from pcs_dask.steps.classifiers.svm import SvmStep
from pcs_dask.steps.classifiers.text.correction import find_uninformative_names, fit_correction
from pcs_dask.steps.classifiers.text.prompts import embed_concepts
from pcs_dask.steps.classifiers.text.scoring import SIGMOID_SLOPE, TextScorer
from pcs_dask.text import format_truncated_list

TERM_PARAMETERS = ("C", "route", "norm_scaling")
CALIBRATION_ARRAYS = ("sigmoids", "thresholds", "fallback")


class NamesStep(ClassifierStep):
    """The named concepts come first. `--concepts` selects this step, and the SVMs' options apply to it."""

    kind = "names"
    uses_embeddings = True
    default_settings: ClassVar[Settings] = SvmStep.default_settings

    @classmethod
    def estimate_training_bytes(
        cls, label_shape: tuple[int, int], inputs: FittedPipeline, settings: Settings, memory_bytes: int
    ) -> tuple[int, int]:
        return (
            SvmStep.estimate_training_bytes(label_shape, inputs, settings, memory_bytes) if label_shape[0] else (0, 0)
        )

    @classmethod
    def fit(cls, data: TrainingData, settings: Settings, executor: Executor) -> FittedStep:
        assert data.named
        parameters, arrays = embed_concepts(data.named, executor.reporter)
        scorer, concept_count = TextScorer(parameters, arrays), len(data.concepts)
        uses_text = np.arange(concept_count) < scorer.concept_count
        if len(columns := np.flatnonzero(find_uninformative_names(data, scorer, executor))):
            uses_text[columns] = False
            names = format_truncated_list((data.concepts[column] for column in columns), len(columns))
            executor.reporter.note(
                f"learned from their labels alone, since their names do not match their positives: {names}"
            )
        parameters |= {"concepts": data.concepts, "single_label": bool(settings.get("exclusive")), "terms": {}}
        arrays |= {
            "uses_text": uses_text,
            "sigmoids": np.tile([SIGMOID_SLOPE, 0.0], (concept_count, 1)),
            "thresholds": np.zeros(concept_count),
            "fallback": np.zeros(concept_count, bool),
        }
        step = FittedStep(cls.kind, concept_count, parameters, arrays)
        has_labels = data.labels.count_by_concept(UNKNOWN) < len(data.labels)
        if len(columns := np.flatnonzero(has_labels & uses_text)):
            correction = fit_correction(_select_concepts(data, columns), scorer, columns, settings, executor)
            step = _add_linear_term(step, "correction", columns, correction)
        if len(columns := np.flatnonzero(~uses_text)):
            svms = SvmStep.fit(_select_concepts(data, columns), settings, executor)
            step = _add_linear_term(step, "unnamed", columns, svms)
        return step

    def transform(self, values: EmbeddedRows | Floats) -> Floats:
        if not isinstance(values, EmbeddedRows):
            raise InputError(
                "this model tags by name, which needs each row's text-aligned embeddings, and plain vectors have none. "
                "Pass images, or a store made with --features siglip2."
            )
        scores = np.zeros((len(values), self.fitted.width), np.float32)
        scores[:, : self._scorer.concept_count] = self._scorer.compute_scores(values.embeddings)
        scores *= self.fitted.arrays["uses_text"]
        for columns, svms in self._linear_terms:
            scores[:, columns] += svms.transform(values.values)
        return scores

    def estimate_cost(self) -> Cost:
        memory_bytes = super().estimate_cost().memory_bytes + self._scorer.estimate_working_bytes()
        return Cost(memory_bytes, self._scorer.estimate_row_work_bytes())

    def summarise(self) -> dict[str, Any]:
        gaps = [float(svms.fitted.arrays["gaps"].max()) for _, svms in self._linear_terms]
        return {
            "named_concepts": list(dict(self.fitted.parameters["descriptions"])),
            "dual_gap": max(gaps, default=None),
        }

    @cached_property
    def _scorer(self) -> TextScorer:
        return TextScorer(self.fitted.parameters, self.fitted.arrays)

    @cached_property
    def _linear_terms(self) -> list[tuple[Ints, SvmStep]]:
        terms = []
        for name, parameters in self.fitted.parameters["terms"].items():
            prefix = f"{name}_"
            arrays = {
                key.removeprefix(prefix): array for key, array in self.fitted.arrays.items() if key.startswith(prefix)
            }
            terms.append(
                (arrays["columns"], SvmStep(FittedStep(SvmStep.kind, len(arrays["columns"]), parameters, arrays)))
            )
        return terms


def _select_concepts(data: TrainingData, columns: Ints) -> TrainingData:
    """Return the data of some concepts, with only the rows that are labelled for them."""
    labels = data.labels.take_concepts(columns)
    mask, concepts = labels.labelled_mask, [data.concepts[column] for column in columns]
    return replace(data, rows=data.rows[mask], labels=labels[mask], concepts=concepts, single_label=False, named=None)


def _add_linear_term(step: FittedStep, name: str, columns: Ints, svms: FittedStep) -> FittedStep:
    """Store the SVMs' weights under the prefix `name`, and take their calibration for `columns`."""
    arrays: dict[str, Array] = step.arrays | {f"{name}_columns": columns}
    for key, array in svms.arrays.items():
        if key in CALIBRATION_ARRAYS:
            arrays[key] = arrays[key].copy()
            arrays[key][columns] = array
        else:
            arrays[f"{name}_{key}"] = array
    terms = step.parameters["terms"] | {
        name: {key: svms.parameters[key] for key in TERM_PARAMETERS if key in svms.parameters}
    }
    return replace(step, parameters=step.parameters | {"terms": terms}, arrays=arrays)
