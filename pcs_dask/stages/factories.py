"""Where `extract` and `reduce` get their steps: from the registered step classes, fitted on a bounded sample."""

from dataclasses import dataclass, replace

from pcs_dask.devices import may_use_gpu
from pcs_dask.engine.selection import InSplit, Selection, sample_rows
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.fitted import FittedPipeline
from pcs_dask.options.base import Settings
from pcs_dask.options.features import Features
from pcs_dask.options.job import Job
from pcs_dask.options.reduction import Reduction
from pcs_dask.options.training import FitOptions
from pcs_dask.rows import Rows
from pcs_dask.sources.images.decoding import DECODING_VERSION
from pcs_dask.sources.source import Source
from pcs_dask.stages.inputs import choose_training_split, get_vectors, validate_split
from pcs_dask.stages.settings import get_requested_settings
from pcs_dask.stages.stores import StepFactory
from pcs_dask.steps.base import FeatureStep, ProjectionStep
from pcs_dask.steps.pipeline import Pipeline
from pcs_dask.steps.registry import get_selected_step_class

MAX_FIT_ROWS = 2**16
MAX_ENCODED_IMAGES = 512
"""Where the features are not stored, the projection's fit encodes this many training images, unless it needs more."""


@dataclass(frozen=True)
class FeatureFactory(StepFactory):
    stage = "extract"

    @classmethod
    def from_job(cls, job: Job, split: str | None = None) -> FeatureFactory:
        return cls(get_requested_settings(job, Features, FitOptions, split=split))

    def plan(self, source: Source, session: Session) -> FittedPipeline:
        step_class, images, settings = self._prepare(source, session)
        return source.pipeline.then(step_class.plan(images, self.requested | settings))

    def fit(self, source: Source, session: Session) -> tuple[FittedPipeline, Settings]:
        step_class, images, settings = self._prepare(source, session)
        device = session.options.device or "auto"
        executor = session.executor(0, uses_gpu=step_class.supports_gpu and may_use_gpu(device))
        step = step_class.fit(images, self.requested | settings, executor, device)
        return source.pipeline.then(replace(step, decoding=DECODING_VERSION)), settings

    def _prepare(self, source: Source, session: Session) -> tuple[type[FeatureStep], Rows, Settings]:
        settings = _get_fit_settings(source, self.requested) | {"features": self.requested.get("features", "sift")}
        step_class = get_selected_step_class("--features", settings["features"], FeatureStep)
        return (
            step_class,
            sample_rows(source, session, InSplit(settings["train"]), MAX_FIT_ROWS, settings["seed"]).rows,
            settings,
        )


@dataclass(frozen=True)
class ProjectionFactory(StepFactory):
    stage = "reduce"

    @classmethod
    def from_job(cls, job: Job, source: Source, split: str | None = None) -> ProjectionFactory:
        groups = (Reduction, FitOptions, Features) if source.holds_images else (Reduction, FitOptions)
        return cls(get_requested_settings(job, *groups, split=split))

    def plan(self, source: Source, session: Session) -> FittedPipeline:
        inputs = FeatureFactory(self.requested).plan(source, session) if source.holds_images else source.pipeline
        if inputs.is_packed:
            raise InputError(f"{source} holds codes, which cannot be reduced again. Start from what it was made from.")
        _get_fit_settings(source, self.requested)
        return inputs.then(*self._step_class.plan(inputs.width, self.requested, session.memory_bytes))

    def fit(self, source: Source, session: Session) -> tuple[FittedPipeline, Settings]:
        inputs, settings = source.pipeline, _get_fit_settings(source, self.requested)
        if source.holds_images:
            inputs, settings = FeatureFactory(self.requested).fit(source, session)
        encoder = Pipeline.after(source.pipeline, inputs.steps[:1], session.options.device or "auto")

        def sample_vectors(split: str, count: int) -> Rows:
            limit = min(count, max(MAX_ENCODED_IMAGES, self.enough_fit_rows)) if source.holds_images else count
            selection: Selection = sample_rows(source, session, InSplit(split), limit, settings["seed"])
            return (
                selection.rows.then(encoder, inputs.width) if source.holds_images else get_vectors(selection, session)
            )

        rows, all_settings = sample_vectors(settings["train"], MAX_FIT_ROWS), self.requested | settings
        unsplit = (lambda _: rows[:0]) if settings["train"] == "all" else lambda count: sample_vectors("", count)
        executor = session.executor(0, uses_gpu=encoder.estimate_cost().uses_gpu)
        steps, estimates = self._step_class.fit(rows, unsplit, all_settings, executor)
        return inputs.then(*steps), settings | estimates

    @property
    def enough_fit_rows(self) -> int:
        return max(super().enough_fit_rows, self._step_class.enough_fit_rows)

    @property
    def _step_class(self) -> type[ProjectionStep]:
        return get_selected_step_class("--projection", self.requested.get("projection", "pcs"), ProjectionStep)


def _get_fit_settings(source: Source, requested: Settings) -> Settings:
    validate_split(source, train := choose_training_split(source, requested.get("train")))
    return {"train": train, "seed": requested.get("seed", 0)}
