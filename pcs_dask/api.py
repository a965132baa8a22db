"""The Python functions beside the estimators."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from pcs_dask.arrays import Floats
from pcs_dask.commands.export import export, read_tag_tables
from pcs_dask.engine.selection import InSplit, Selection, select_rows
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.estimators.data import apply_rows, gather, is_chunked, start_local_threads, to_rows
from pcs_dask.estimators.images import make_image_rows
from pcs_dask.exports.rows import SCHEMA
from pcs_dask.fitted import IMAGES, FittedPipeline
from pcs_dask.kernels import ranking
from pcs_dask.kernels.calibration import TagRule
from pcs_dask.labels.files import read_label_file
from pcs_dask.labels.joining import merge_label_files
from pcs_dask.labels.matrix import POSITIVE, UNKNOWN
from pcs_dask.labels.model import Labels, to_signs
from pcs_dask.options.compute import Compute
from pcs_dask.options.exporting import ExportFormat, SidecarName
from pcs_dask.options.job import Job
from pcs_dask.options.labels import LabelOptions
from pcs_dask.options.models import Tagging
from pcs_dask.options.reading import ReadOptions
from pcs_dask.progress import Reporter
from pcs_dask.queries.collection import Collection, open_collection
from pcs_dask.queries.duplicates import Basis, find_duplicates
from pcs_dask.queries.find import DEFAULT_TOP, find_matches
from pcs_dask.rows import Rows
from pcs_dask.stages.inputs import open_input, validate_vectors
from pcs_dask.stages.models.scoring import Scorer
from pcs_dask.steps.pipeline import Pipeline, decode_rows
from pcs_dask.steps.statistics import Sparsity, compute_source_statistics, compute_statistics, summarise_sparsity
from pcs_dask.storage.location import Location, PathLike
from pcs_dask.storage.models import SavedModel, read_model
from pcs_dask.text import MIB

if TYPE_CHECKING:
    import pandas as pd

DASK_CHUNK_BYTES = 32 * MIB


@dataclass(frozen=True)
class VectorStore:
    """The usable rows of a store, or of a run's last store."""

    _collection: Collection

    @cached_property
    def ids(self) -> list[str]:
        return list(self._selection.catalog.ids.to_pylist())

    @cached_property
    def splits(self) -> list[str]:
        """Each row's split; empty for none."""
        return list(self._selection.catalog.splits.to_pylist())

    @cached_property
    def vectors(self) -> Any:
        """A float32 Dask array, checked against its checksums as it is read, and decoded if the store holds codes."""
        import dask.array as da

        rows = decode_rows(self._selection.rows, self._collection.vectors.pipeline)
        if not (parts := rows.split_into_parts(DASK_CHUNK_BYTES, at_least=1)):
            return da.empty((0, rows.width), np.float32)
        chunks = tuple(map(len, parts)), (rows.width,)
        return da.map_blocks(
            partial(_load_part, parts), chunks=chunks, meta=np.empty((0, 0), np.float32), token="store"
        )

    @property
    def lineage(self) -> str:
        return self._collection.vectors.pipeline.lineage

    def find(
        self,
        *,
        text: str | None = None,
        image: Any = None,
        id: str | int | None = None,
        concept: str | None = None,
        vector: Any = None,
        top: int = DEFAULT_TOP,
        **compute: Any,
    ) -> pd.DataFrame:
        """Return the `id` and `score` of the best matches for one query. `compute` takes the cluster options."""
        with Session(Compute(**compute)) as session:
            query = {"text": text, "image": image, "id": id, "concept": concept, "vector": vector}
            matches = find_matches(self._reopen(session), session, top, **query)
        return _make_frame({"id": matches.ids, "score": matches.scores})

    def duplicates(self, by: Basis | None = None, min_similarity: float | None = None, **compute: Any) -> pd.DataFrame:
        """Return the `group` and `id` of each row that has a copy. `attrs` has the `cross_split_groups`."""
        with Session(Compute(**compute)) as session:
            result = find_duplicates(self._reopen(session), session, by, min_similarity)
        frame = _make_frame({"group": result.groups, "id": result.ids})
        frame.attrs |= {"cross_split_groups": result.cross_split_groups, "by": result.basis}
        return frame

    def export(
        self,
        out: PathLike | None = None,
        format: ExportFormat | None = None,
        sidecar_name: SidecarName | None = None,
        overwrite: bool = False,
    ) -> pd.DataFrame:
        """Return each row's `id`, `split`, `tags`, `probabilities` and `origins`, and write them to `out` if given."""
        job = Job(export_format=format, sidecar_name=sidecar_name, overwrite=overwrite)
        with Session() as session:
            if out is not None:
                export(self._collection.location, Location.from_path(out), job, session)
            return pa.concat_tables([SCHEMA.empty_table(), *read_tag_tables(self._reopen(session))]).to_pandas()

    def _reopen(self, session: Session) -> Collection:
        """A query sees the rows as they are now, so that one removed since `open_store` never appears."""
        collection = self._collection
        return collection if collection.is_current() else open_collection(collection.location, session)

    @cached_property
    def _selection(self) -> Selection:
        with Session() as session:
            return select_rows(self._collection.vectors, session, InSplit())


class Model:
    """A trained model with all the steps that lead to it.

    Its methods take a path or URL (images, raw vectors or a store), a list of images, or a matrix of raw vectors.
    For a path they return one row for each usable image, in the order of `pcs-dask predict`.
    """

    def __init__(self, saved: SavedModel) -> None:
        self._saved, self._rule = saved, TagRule.from_step(saved.classifier)
        self.concepts, self.generation, self.lineage = saved.concepts, saved.generation, saved.pipeline.lineage

    def transform(self, data: Any) -> Any:
        """Return the vectors that the classifier takes, decoded if they are codes. `VectorStore.find` takes one."""
        return self._apply(self._saved.inputs, data)[1]

    def decision_function(self, data: Any, *, with_ids: bool = False) -> Any:
        """Return a score for each row and concept; `with_ids`, as a data frame that is indexed by id."""
        ids, scores = self._apply(self._saved.pipeline, data)
        return (
            _make_frame(np.asarray(scores), index=ids(), columns=self.concepts).rename_axis("id")
            if with_ids
            else scores
        )

    def predict_proba(self, data: Any, *, with_ids: bool = False) -> Any:
        """Return each concept's calibrated probability; `with_ids`, as a data frame that is indexed by id."""
        scores = self.decision_function(data, with_ids=with_ids)
        if with_ids:
            return _make_frame(
                self._rule.get_probabilities(scores.to_numpy()), index=scores.index, columns=self.concepts
            )
        return self._rule.get_probabilities(scores)

    def predict(self, data: Any, min_probability: float | None = None, *, with_ids: bool = False) -> Any:
        """Return each row's tags, the most probable first; `with_ids`, as a data frame with `id` and `tags`."""
        result = self.decision_function(data, with_ids=with_ids)
        scores = np.asarray(result)
        rule = replace(self._rule, min_probability=Tagging(min_probability=min_probability).min_probability)
        offsets, columns = rule.rank(scores, rule.apply(scores))
        tags = [[self.concepts[column] for column in columns[start:stop]] for start, stop in pairwise(offsets)]
        return _make_frame({"id": result.index, "tags": tags}) if with_ids else tags

    def _apply(self, fitted: FittedPipeline, data: Any) -> tuple[Callable[[], Any], Any]:
        """Return a function that gives the rows' ids, and the output of `fitted`. Rows in memory are numbered."""
        if isinstance(data, str | os.PathLike):
            with Session() as session:
                selection = _select_valid_rows(data, session)
                scores = Scorer.from_pipeline(fitted, selection.source, session).score("predict", selection)
            return partial(selection.catalog.get_ids, scores.indices), scores.values
        is_matrix = len(getattr(data, "shape", ())) == 2
        start = FittedPipeline(data.shape[1] if is_matrix else IMAGES)
        steps = replace(Pipeline.between(start, fitted, "the input", "the model"), decodes_output=True)
        if is_matrix:
            return partial(range, data.shape[0]), apply_rows(steps, _to_matrix(data), fitted.width, None)
        rows = make_image_rows(data)
        return partial(range, len(rows)), gather(rows.then(steps, fitted.width), None)


def open_store(url: PathLike) -> VectorStore:
    """Open a store, or a run's directory."""
    with Session() as session:
        return VectorStore(open_collection(Location.from_path(url), session))


def load_model(url: PathLike) -> Model:
    return Model(read_model(Location.from_path(url)))


def read_labels(url: PathLike | Sequence[PathLike], *corrections: PathLike, **options: Any) -> Labels:
    """Return `.ids`, `.concepts`, `.values` (1, -1, or 0 for unknown) and `.splits`. Options are the commands' own.

    Several files, as a list or as more arguments, are merged as `run` merges them: later ones correct earlier ones.
    """
    paths, label_options = (
        [*([url] if isinstance(url, str | os.PathLike) else url), *corrections],
        LabelOptions(**options),
    )
    if not paths:
        raise InputError("read_labels needs at least one file.")
    files: list[Labels] = []
    for path in paths:
        files.append(read_label_file(Location.from_path(path), label_options, Reporter(), files))
    return merge_label_files(files, Reporter())


def estimate_sparsity(data: Any, n_jobs: int | None = None) -> Sparsity:
    """Return `.k_paper`, `.k`, `.dims` and `.curve` for a matrix, or for the vectors at a path."""
    if isinstance(data, str | os.PathLike):
        with Session() as session:
            validate_vectors(source := open_input(Location.from_path(data), ReadOptions(), session))
            return summarise_sparsity(compute_source_statistics(source, "all", session))
    with start_local_threads(n_jobs) as executor:
        return summarise_sparsity(compute_statistics(to_rows(_to_matrix(data)), executor, "sparsity", sort=True))


def average_precision(labels: Any, scores: Any, eleven_points: bool = False) -> float:
    """Return one concept's average precision as in VOC 2010 on or, with `eleven_points`, VOC 2007.

    `labels` holds 1 and 0, or VOC's 1, -1 and 0 for an image to leave out. With no positive the result is NaN.
    """
    signs, scores = to_signs(np.asarray(labels), "labels"), np.asarray(scores, float)
    if signs.ndim != 1 or signs.shape != scores.shape or np.isnan(scores).any():
        raise InputError(
            f"expected a score, not NaN, for each label of one concept; got shapes {signs.shape} and {scores.shape}."
        )
    return ranking.average_precision(signs[signs != UNKNOWN] == POSITIVE, scores[signs != UNKNOWN], eleven_points)


def _select_valid_rows(path: PathLike, session: Session) -> Selection:
    source = open_input(Location.from_path(path), ReadOptions(), session)
    if not len(selection := select_rows(source, session, InSplit())):
        raise InputError(f"{source} has no usable row.")
    return selection


def _make_frame(data: Any, **axes: Any) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(data, **axes)


def _to_matrix(data: Any) -> Any:
    return data if is_chunked(data) else data.tocsr() if hasattr(data, "tocsr") else np.asarray(data)


def _load_part(parts: list[Rows], block_id: tuple[int, int] = (0, 0)) -> Floats:
    return parts[block_id[0]].load()
