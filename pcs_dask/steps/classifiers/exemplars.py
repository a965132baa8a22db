"""What SRC and SSPIC share: the training rows are the atoms of a dictionary, and costs become scores."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pcs_dask.arrays import Array, Floats, Ints
from pcs_dask.engine.executor import Executor
from pcs_dask.engine.memory_plan import get_spare_bytes
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedPipeline, FittedStep
from pcs_dask.kernels.calibration import fit_sigmoid
from pcs_dask.kernels.scaling import centre_and_normalise
from pcs_dask.labels.matrix import POSITIVE, LabelMatrix
from pcs_dask.options.base import Settings
from pcs_dask.rows import Rows
from pcs_dask.steps.base import ClassifierStep, Cost, TrainingData
from pcs_dask.steps.classifiers.open_set import OPEN_SET_NOTE, BestScores, has_outliers, maximise_estimated_f1
from pcs_dask.steps.classifiers.sparse.l1 import Dictionary
from pcs_dask.steps.classifiers.sparse.sspic_learning import split_atom_folds
from pcs_dask.steps.classifiers.training_rows import score_valid_rows
from pcs_dask.steps.registry import get_stored_step_class
from pcs_dask.text import format_size

MIN_COST = 1e-6
"""Below this, a cost is float32's rounding."""
CALIBRATION_ROWS = 256
OUTLIER_TEST_ROWS, OUTLIER_STANDARD_ERRORS = 400, 1.5
SIGNAL_BATCH_SIZE = 256
FALLBACK_SIGMOID = (10.0, 0.0)


class ExemplarStep(ClassifierStep):
    solver: Any
    """Has `compute_costs(signals)`, and `with_atoms(dictionary, classes)` for the same method on other atoms."""

    @classmethod
    @abstractmethod
    def count_gram_copies(cls, atom_count: int) -> int: ...

    @classmethod
    def get_own_parameters(cls, settings: Settings) -> dict[str, Any]:  # noqa: ARG003
        return {}

    @classmethod
    def learn_parameters(
        cls,
        parameters: dict[str, Any],
        dictionary: Dictionary,  # noqa: ARG003
        classes: Ints,  # noqa: ARG003
        executor: Executor,  # noqa: ARG003
    ) -> dict[str, Any]:
        return parameters

    @classmethod
    def validate_labels(cls, labels: LabelMatrix) -> None:
        counts = labels.count_by_row(POSITIVE)
        if (counts != 1).any():
            raise InputError(
                f"--classifier {cls.kind} needs exactly one class for each training row, but "
                f"{(counts > 1).sum():,} of {len(counts):,} have several and {(counts == 0).sum():,} have none. "
                "--classifier svm takes multi-label data."
            )

    @classmethod
    def validate_memory(cls, atom_count: int, width: int, memory_bytes: int) -> int:
        """Return the bytes of two copies of the rows, their spectrum and the Gram matrices, if they fit."""
        rank = min(atom_count, width)
        required_bytes = 8 * atom_count * width + 4 * rank * (atom_count + width) + 32 * rank**2
        required_bytes += 4 * cls.count_gram_copies(atom_count) * atom_count**2
        if required_bytes > memory_bytes:
            raise InputError(
                f"{cls.kind.upper()} keeps every training row in memory, and {atom_count:,} rows of {width:,} values "
                f"need {format_size(required_bytes)}, where {format_size(memory_bytes)} is free. Reduce the vectors, "
                "train on fewer rows, give it more memory, or use the SVMs, which stream."
            )
        return required_bytes

    @classmethod
    def estimate_training_bytes(
        cls, label_shape: tuple[int, int], inputs: FittedPipeline, settings: Settings, memory_bytes: int
    ) -> tuple[int, int]:
        if settings["occlusion"] and not all(get_stored_step_class(s.kind).preserves_pixels for s in inputs.steps):
            raise InputError(
                "an occlusion touches every value of these vectors, so --occlusion cannot find it. "
                "Use --features pixels with --dims none."
            )
        shape = label_shape[0], inputs.width
        return cls.validate_memory(*shape, get_spare_bytes(memory_bytes)), 4 * min(shape) * sum(shape)

    @classmethod
    def fit(cls, data: TrainingData, settings: Settings, executor: Executor) -> FittedStep:
        if len(empty := np.flatnonzero(data.labels.count_by_concept(POSITIVE) == 0)):
            raise InputError(f"the class {data.concepts[empty[0]]!r} has no usable training row.")
        parameters = {"concepts": data.concepts, "single_label": True, "occlusion": settings["occlusion"]}
        parameters |= cls.get_own_parameters(settings)
        centre = data.mean if settings["centre"] else None
        classes = data.labels.get_rarest_concepts()  # Each row has exactly one.
        fitted = cls.fit_dictionary(data.rows, classes, centre, parameters, executor)
        # Occluded rows look like outliers, and --reject is the user's own rule for those.
        sample_size = (
            0 if settings["occlusion"] or settings.get("reject") else min(len(data.unlabelled), OUTLIER_TEST_ROWS)
        )
        sample = data.unlabelled[np.linspace(0, len(data.unlabelled) - 1, sample_size).astype(int)]
        return cls(fitted)._calibrate(sample, executor)

    @classmethod
    def fit_dictionary(
        cls, rows: Rows, classes: Ints, centre: Floats | None, parameters: dict[str, Any], executor: Executor
    ) -> FittedStep:
        """`classes` numbers each row's class from 0, with no gap."""
        order = np.argsort(classes, kind="stable")
        arrays: dict[str, Array] = {} if centre is None else {"centre": centre.astype(np.float32)}
        atoms, classes = _normalise_rows(rows.load(), arrays)[order], classes[order].astype(np.int32)
        if not atoms.any():
            raise InputError("every training row is zero, or equal to their mean, so none can represent its class.")
        dictionary = Dictionary.from_rows(atoms)
        parameters = cls.learn_parameters(parameters, dictionary, classes, executor)
        arrays |= {"atoms": dictionary.atoms, "axes": dictionary.axes, "classes": classes, "order": order}
        return FittedStep(cls.kind, int(classes[-1]) + 1, parameters, arrays)

    @cached_property
    def dictionary(self) -> Dictionary:
        return Dictionary(self.fitted.arrays["atoms"], self.fitted.arrays["axes"])

    def transform(self, values: Floats) -> Floats:
        return np.vstack([self.score_signals(signals) for signals in self.split_signals(values)]).astype(np.float32)

    def compute_costs(self, rows: Floats) -> Floats:
        return np.vstack([self.solver.compute_costs(signals) for signals in self.split_signals(rows)])

    def score_signals(self, signals: Floats) -> Floats:
        return compute_margins(self.solver.compute_costs(signals))

    def split_signals(self, rows: Floats) -> list[Floats]:
        return np.array_split(_normalise_rows(rows, self.fitted.arrays), -(-len(rows) // SIGNAL_BATCH_SIZE))

    def estimate_cost(self) -> Cost:
        passes = 8 if self.fitted.parameters["occlusion"] else 1
        return replace(super().estimate_cost(), row_work_bytes=passes * self.fitted.arrays["atoms"].nbytes)

    def summarise(self) -> dict[str, Any]:
        return {"prior": self.fitted.parameters.get("prior")}

    def _score_held_out(self, fold: Ints) -> Floats:
        """Score the atoms of `fold` with the dictionary of the other atoms."""
        atoms, classes = self.fitted.arrays["atoms"], self.fitted.arrays["classes"]
        solver = self.solver.with_atoms(Dictionary.from_rows(np.delete(atoms, fold, 0)), np.delete(classes, fold))
        return compute_margins(solver.compute_costs(atoms[fold]))

    def _calibrate(self, unlabelled: Rows, executor: Executor) -> FittedStep:
        """Add one sigmoid for all the classes and, if `unlabelled` has outliers, one threshold."""
        classes, class_count = self.fitted.arrays["classes"], self.fitted.width
        folds = split_atom_folds(classes, 4, CALIBRATION_ROWS)[: None if len(unlabelled) else 1]
        scores = [self._score_held_out(fold) for fold in folds]
        sigmoid = np.array(FALLBACK_SIGMOID)
        if folds:
            sigmoid = fit_sigmoid((classes[folds[0], None] == np.arange(class_count)).ravel(), scores[0].ravel())
        is_valid = bool(folds) and sigmoid[0] > 0
        sigmoid, threshold, parameters = (
            sigmoid if is_valid else np.array(FALLBACK_SIGMOID),
            0.0,
            self.fitted.parameters,
        )
        if folds and len(unlabelled):
            held_out = BestScores.from_scores(np.vstack(scores))
            sample = BestScores.from_scores(score_valid_rows(self, unlabelled, executor))
            correct = held_out.scores[held_out.concepts == classes[np.concatenate(folds)]]
            if len(correct) and has_outliers(held_out, sample, OUTLIER_STANDARD_ERRORS):
                executor.reporter.note(OPEN_SET_NOTE)
                threshold, parameters = maximise_estimated_f1(correct, sample.scores), parameters | {"open_set": True}
                sigmoid[1] = -sigmoid[0] * threshold
        arrays = {
            "sigmoids": np.tile(sigmoid, (class_count, 1)),
            "thresholds": np.full(class_count, threshold),
            "fallback": np.full(class_count, not is_valid),
        }
        return replace(self.fitted, parameters=parameters, arrays=self.fitted.arrays | arrays)


def compute_margins(costs: Floats) -> Floats:
    """Return log(the best other class's cost / this class's cost), which is above 0 for the winner alone."""
    logs = np.log(np.maximum(costs, MIN_COST))
    best, second = np.hsplit(np.partition(logs, 1, axis=1)[:, :2], 2)
    return np.where(logs == best, second, best) - logs


def _normalise_rows(rows: Floats, arrays: dict[str, Array]) -> Floats:
    return centre_and_normalise(rows, arrays.get("centre", np.zeros(rows.shape[1], np.float32)))
