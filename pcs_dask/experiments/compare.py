"""`compare`: the paper's experiments on anyone's vectors. The flow gives each group of trials a task."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property

from pcs_dask.commands.run.stages import StageCaller, call_directly
from pcs_dask.engine.memory_plan import get_spare_bytes
from pcs_dask.engine.session import Session
from pcs_dask.experiments.figures import TrialResults, build_sections, format_recommendation
from pcs_dask.experiments.grid import Grid
from pcs_dask.experiments.reducers import REDUCERS, Trial
from pcs_dask.experiments.sample import Sample
from pcs_dask.experiments.trial_cache import TrialCache, open_trial_cache
from pcs_dask.experiments.trials import FOLD_COUNT, PASSED_BYTES, run_trial
from pcs_dask.options.base import get_given_options, validate_no_stray_options
from pcs_dask.options.features import Features
from pcs_dask.options.job import Job
from pcs_dask.options.studies import Comparison
from pcs_dask.reports.pages import Section, write_study
from pcs_dask.reports.sparsity import make_sparsity_section, outline_sparsity
from pcs_dask.stages.factories import FeatureFactory
from pcs_dask.stages.settings import Overwrite
from pcs_dask.stages.stores import StoreTarget, open_result, update_store
from pcs_dask.steps.statistics import summarise_sparsity
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record

KIND = "compare"
MAX_ROWS, QUICK_ROWS = 6000, 300
"""Of each split. The first takes all of VOC 2012."""


@contextmanager
def start_comparison(
    location: Location, directory: Location, job: Job, options: Comparison, session: Session
) -> Iterator[Compare]:
    with open_trial_cache(directory, KIND, session) as trial_cache:
        yield Compare(location, trial_cache, job, options, session)


class Compare:
    def __init__(
        self, location: Location, trial_cache: TrialCache, job: Job, options: Comparison, session: Session
    ) -> None:
        self._cache, self._job, self._options, self._session = trial_cache, job, options, session
        self._sample = Sample.from_location(
            location, job, options.rows or (QUICK_ROWS if options.quick else MAX_ROWS), session
        )
        source, factory = self._sample.source, FeatureFactory.from_job(job)
        if source.holds_images:  # A bad grid is refused before the extraction.
            Grid.from_options(factory.plan(source, session).width, 2, options)
        else:
            validate_no_stray_options(factory.requested, get_given_options(job, Features), "vectors")

    def execute(self, call: StageCaller = call_directly) -> Record:
        if self._sample.source.holds_images:
            self._sample = call("extract", self._extract_features, self._sample)
        self._session.reporter.note(
            "compare: {trials:,} trials on {:,} training and {:,} test rows; {too_large:,} more do not fit in a "
            "worker; writes about 1 MB".format(*map(len, self._sample.rows), **self._counts)
        )
        if not self._cache.lease:
            return self._counts
        groups = {
            name: [t for t in trials if t not in self._too_large] for name, trials in self._grid.group_trials().items()
        }
        new_count = sum(call(name, self._run_trials, name, trials) for name, trials in groups.items() if trials)
        return call("report", self._write_report) | {"new_trials": new_count}

    def _write_report(self) -> Record:
        found = {t: self._cache.result(t, self._sample.digest) for t in self._trials if t not in self._too_large}
        results = TrialResults(self._grid, {t: result for t, result in found.items() if result}, self._too_large)
        max_loss = self._options.max_loss
        page = [
            Section("Summary", format_recommendation(results, max_loss)),
            _make_data_section(self._sample),
            make_sparsity_section(outline_sparsity(summarise_sparsity(self._sample.statistics[0]))),
            *build_sections(results, max_loss),
        ]
        files = write_study(self._cache.directory.parent, "pcs-dask compare", page, self._make_table(results))
        best = {"unreduced_map": results.baseline, "recommended": results.recommend(max_loss)}
        return files | self._counts | best

    def _extract_features(self, sample: Sample) -> Sample:
        job, location = self._job, self._cache.directory.parent / "features.zarr"
        target = StoreTarget(
            sample.source, location, FeatureFactory.from_job(job), job, Overwrite.for_pipeline(job), self._session
        )
        return sample.with_store(open_result(update_store(target), sample.source))

    def _run_trials(self, name: str, trials: list[Trial]) -> int:
        """Return how many were new."""
        executor = self._session.executor(0, self._cache.directory)
        context = executor.share("compare-data", self._sample.context)
        return self._cache.fill(name, run_trial, trials, context, self._sample.digest, executor)

    def _make_table(self, results: TrialResults) -> list[Record]:
        blank = dict.fromkeys(("map", "C", "seconds", "validation_map"))
        sizes = {t: {"bytes": t.row_bytes, "needs_bytes": self._too_large.get(t)} for t in self._trials}
        return [asdict(trial) | sizes[trial] | blank | results.by_trial.get(trial, {}) for trial in self._trials]

    @property
    def _counts(self) -> Record:
        return {"trials": len(self._trials) - len(self._too_large), "too_large": len(self._too_large)}

    @cached_property
    def _grid(self) -> Grid:
        sample = self._sample
        row_count = len(sample.rows[0]) if not self._cache.lease else sample.statistics[0].count
        return Grid.from_options(sample.source.pipeline.width, row_count, self._options)

    @cached_property
    def _trials(self) -> list[Trial]:
        return list(dict.fromkeys(trial for trials in self._grid.group_trials().values() for trial in trials))

    @cached_property
    def _too_large(self) -> dict[Trial, int]:
        room, rows = (
            max(get_spare_bytes(self._session.memory_bytes) - 3 * PASSED_BYTES, PASSED_BYTES),
            self._grid.train_rows,
        )
        needs = {t: REDUCERS[t.method].estimate_fit_bytes(t, rows) for t in self._trials if t.method in REDUCERS}
        return {trial: size for trial, size in needs.items() if size > room}


def _make_data_section(sample: Sample) -> Section:
    context, svms = sample.context, ", ".join(f"{name} {sample.settings[name]}" for name in ("loss", "C", "centre"))
    return Section(
        "Data",
        f"{sample.source.location.url}: {context.training.stop:,} rows of {sample.splits[0]!r} to fit on, "
        f"{len(context.test_labels):,} of {sample.splits[1]!r} to score, and {len(context.concepts):,} concepts. "
        f"SVMs: {svms}. Times are for one core, and leave out reading. The advice is chosen by "
        f"{FOLD_COUNT}-fold cross-validation on the training rows.",
    )
