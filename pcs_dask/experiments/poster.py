"""`poster`: accuracy against the number of training images, and under disguise."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from statistics import mean

import numpy as np

from pcs_dask.arrays import Floats, Ints
from pcs_dask.columns import index_in, strings
from pcs_dask.digests import digest
from pcs_dask.engine.selection import Selection, select_rows
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.experiments.baselines import METHODS, make_classifier
from pcs_dask.experiments.datasets import Dataset, draw_disguise
from pcs_dask.experiments.trial_cache import open_trial_cache
from pcs_dask.options.base import get_given_options, validate_no_stray_options
from pcs_dask.options.features import Features
from pcs_dask.options.job import Job
from pcs_dask.options.studies import Poster
from pcs_dask.reports.charts import Chart, Series
from pcs_dask.reports.pages import Section, write_study
from pcs_dask.sources.images.decoding import DecodedImage
from pcs_dask.sources.overlays import SplitOverlay
from pcs_dask.stages.factories import ProjectionFactory
from pcs_dask.stages.inputs import get_vectors, open_input
from pcs_dask.stages.settings import Overwrite
from pcs_dask.stages.stores import StoreTarget, open_result, update_store
from pcs_dask.steps.features.pixels import PixelParameters
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record

KIND = "poster"
FACE_SIZE, DISGUISE_SIZE = (24, 21), (48, 42)
FACE_COUNTS, OBJECT_COUNTS = (5, 10, 20, 32), (5, 10, 15)
OBJECT_BYTES = 81_920
TITLES = {
    "sizes": "Accuracy against training images",
    "lighting": "With Tan-Triggs lighting normalisation",
    "disguise": "Disguise",
}


@dataclass(frozen=True)
class Trial:
    experiment: str
    setting: int | str
    """Training images of each class, or the disguise."""
    method: str
    seed: int


@dataclass(frozen=True)
class PosterData:
    dataset: Dataset
    vectors: Floats | None
    """Of objects."""
    images: list[DecodedImage]
    """Of faces."""

    def make_problem(self, trial: Trial) -> tuple[Floats, Ints, Floats, Ints]:
        """Return the training rows and their classes, and the test rows and theirs."""
        band, classes = None, self.dataset.classes
        if isinstance(trial.setting, int):
            train, test = self.dataset.split(trial.setting, trial.seed)
            parameters = PixelParameters.from_size(FACE_SIZE, trial.experiment == "lighting")
        else:
            disguise, parameters = self.dataset.disguises[trial.setting], PixelParameters(*DISGUISE_SIZE)
            train, test, band = np.flatnonzero(disguise.train), np.flatnonzero(disguise.test), disguise.band
        if self.vectors is not None:
            return self.vectors[train], classes[train], self.vectors[test], classes[test]
        rng = np.random.default_rng(trial.seed)
        shown = [draw_disguise(self.images[row], band, rng) if band else self.images[row] for row in test]
        return parameters([self.images[row] for row in train]), classes[train], parameters(shown), classes[test]


def poster(images: Location, directory: Location, job: Job, session: Session, options: Poster) -> Record:
    if not (source := open_input(images, job, session)).holds_images:
        raise InputError(f"{images} holds vectors. `poster` takes the data set's images.")
    dataset = Dataset.from_images(selection := select_rows(source, session))
    if dataset.has_faces:
        validate_no_stray_options(
            get_given_options(job, Features),
            get_given_options(job, Features),
            "faces, which are taken as the poster's pixels",
        )
    trials = list(_iterate_trials(dataset, options))
    session.reporter.note(f"poster: {len(trials):,} trials on {len(dataset.classes):,} images of {dataset.name}")
    with open_trial_cache(directory, KIND, session) as trial_cache:
        if not trial_cache.lease:
            return {"data": dataset.name, "trials": len(trials)}
        data, conditions = (
            _read_faces(selection, dataset)
            if dataset.has_faces
            else _encode_objects(selection, dataset, directory, job, session)
        )
        executor, trials = (
            session.executor(len(trials) * 2**28, directory),
            list(_iterate_trials(data.dataset, options)),
        )
        trial_cache.fill("poster", _run_trial, trials, executor.share("poster-data", data), conditions, executor)
        results = [asdict(trial) | (trial_cache.result(trial, conditions) or {}) for trial in trials]
        sections = [_make_section(name, results, data.dataset) for name in dict.fromkeys(t.experiment for t in trials)]
        files = write_study(directory, f"SRC and SSPIC on {dataset.name}", sections, results)
    return files | {"data": dataset.name, "accuracy": {s.title: _group_by_method(s) for s in sections}}


def _iterate_trials(dataset: Dataset, options: Poster) -> Iterator[Trial]:
    names = {method.lower(): method for method in METHODS}
    if unknown := [method for method in options.methods or () if method.lower() not in names]:
        raise InputError(f"--methods has no {unknown[0]!r}; it takes {', '.join(METHODS)}.")
    max_count = dataset.min_class_size - 1
    default_counts = [
        count for count in (FACE_COUNTS if dataset.has_faces else OBJECT_COUNTS) if count <= max_count
    ] or [max_count]
    if not 2 <= min(counts := options.per_class or default_counts) <= max(counts) <= max_count:
        raise InputError(
            f"the smallest class has {max_count + 1} images, and --per-class must be at least 2 and below that."
        )
    disguises = [name for name, disguise in dataset.disguises.items() if disguise.test.any() and disguise.train.any()]
    settings: dict[str, list[int] | list[str]] = {"sizes": sorted(set(counts))}
    settings |= {"lighting": settings["sizes"], "disguise": disguises} if dataset.has_faces else {}
    for experiment in dict.fromkeys(options.experiments or filter(settings.__getitem__, settings)):
        if not settings.get(experiment):
            raise InputError(f"the experiment {experiment!r} needs images that {dataset.name} does not have here.")
        for setting in settings[experiment]:
            is_random = isinstance(setting, int) or dataset.disguises[setting].band
            for method in dict.fromkeys(names[method.lower()] for method in options.methods or METHODS):
                yield from (Trial(experiment, setting, method, s) for s in range(options.splits if is_random else 1))


def _read_faces(selection: Selection, dataset: Dataset) -> tuple[PosterData, str]:
    images, valid_mask = [], np.zeros(len(selection), bool)
    content_hashes: list[int] = []
    for batch in selection.rows[dataset.positions].iterate_batches():
        valid_mask[dataset.positions[len(content_hashes) : len(content_hashes) + len(batch)]] = batch.valid_mask
        images += [image.convert("L") for image in batch.values]
        content_hashes += batch.content_hashes.tolist()
    dataset = Dataset.from_images(selection, valid_mask)
    return PosterData(dataset, None, images), digest(content_hashes, dataset.classes)


def _encode_objects(
    selection: Selection, dataset: Dataset, directory: Location, job: Job, session: Session
) -> tuple[PosterData, str]:
    """Encode and reduce every image into a store, with steps fitted on the images that every split trains on."""
    splits = strings(np.where(dataset.mark_anchors(), "train", "other").tolist())
    source = replace(selection.source, overlays=()).with_overlay(
        SplitOverlay(selection.catalog[dataset.positions].ids, splits)
    )
    job, location = replace(job, bytes=str(OBJECT_BYTES), bits=32, allow_removals=True), directory / "vectors.zarr"
    target = StoreTarget(source, location, ProjectionFactory.from_job(job, source), job, Overwrite.ON_CONFLICT, session)
    stored = select_rows(open_result(update_store(target), source), session)
    stored = stored[index_in(selection.catalog.ids, stored.catalog.ids)]
    dataset = Dataset.from_images(selection, stored.catalog.valid_mask)
    rows = get_vectors(stored[dataset.positions], session).load()
    return PosterData(dataset, rows, []), digest(rows, dataset.classes)


def _run_trial(trial: Trial, data: PosterData) -> Record:
    train, classes, test, truth = data.make_problem(trial)
    model = make_classifier(trial.method, classes, train.shape[1], trial.experiment == "disguise")
    return {"accuracy": float(model.fit(train, classes).score(test, truth)), "test_images": len(truth)}


def _make_section(experiment: str, results: list[Record], dataset: Dataset) -> Section:
    scores: dict[str, dict[int | str, list[float]]] = {}
    for result in (result for result in results if result["experiment"] == experiment):
        scores.setdefault(result["method"], {}).setdefault(result["setting"], []).append(100 * result["accuracy"])
    table = [
        {"method": method} | {str(setting): mean(values) for setting, values in settings.items()}
        for method, settings in scores.items()
    ]
    if experiment == "disguise":
        drawn = " Bands are drawn on, in place of AR's sunglasses and scarves." * (dataset.name != "AR")
        return Section(
            TITLES[experiment], f"Percent correct. SRC and SSPIC use their occlusion modes.{drawn}", table=table
        )
    series = [
        Series(method, [*map(int, by)], [*map(mean, by.values())], ([*map(min, by.values())], [*map(max, by.values())]))
        for method, by in scores.items()
    ]
    chart = Chart(f"poster-{experiment}", dataset.name, "training images a class", "% correct", series, log_x=False)
    text = (
        "Percent correct, by training images a class: the mean over the splits, with bars from the worst to the best."
    )
    return Section(TITLES[experiment], text, [chart], table)


def _group_by_method(section: Section) -> Record:
    return {row["method"]: {key: value / 100 for key, value in row.items() if key != "method"} for row in section.table}
