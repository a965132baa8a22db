"""Every row's scores and tags, kept up to date with its store, its model and the user's labels."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from pcs_dask.arrays import Digests, Floats
from pcs_dask.columns import Strings, digest_strings, index_in, make_blanks, strings, take, to_arrow
from pcs_dask.digests import digest, mix
from pcs_dask.engine.session import Session
from pcs_dask.engine.update.operation import (
    MAX_CHUNK_BYTES,
    RowWork,
    Target,
    UpdateResult,
    choose_layout,
    update_output,
)
from pcs_dask.kernels.calibration import TagRule
from pcs_dask.labels.matrix import POSITIVE, UNKNOWN, LabelMatrix
from pcs_dask.options.writing import Writing
from pcs_dask.rows import drop_embeddings
from pcs_dask.sources.catalog import Catalog
from pcs_dask.sources.source import Source
from pcs_dask.sources.stores import describe_output
from pcs_dask.stages.continuity import get_content_version
from pcs_dask.stages.labelled_rows import select_candidates
from pcs_dask.stages.models.label_changes import find_concepts
from pcs_dask.stages.models.scoring import Scorer
from pcs_dask.stages.models.stored_labels import StoredLabels
from pcs_dask.steps.pipeline import Pipeline
from pcs_dask.storage.headers import SourceState, TaggingModel, TagsHeader
from pcs_dask.storage.location import Location
from pcs_dask.storage.lock import Lease
from pcs_dask.storage.models import SavedModel, find_model
from pcs_dask.storage.outputs.store import Store
from pcs_dask.storage.outputs.tags import TagTable
from pcs_dask.storage.records import FORMAT
from pcs_dask.storage.run_directory import OUTPUTS, RunDirectory


@dataclass(frozen=True, eq=False)
class Tagger:
    """Turns scores into tags. A known label overrides the prediction.

    As an overlay, it makes a row stale when its model, the rule or its own labels change.
    """

    rule: TagRule
    salt: str
    concepts: list[str]
    """The model's, and then those that only the labels have."""
    ids: Strings
    labels: LabelMatrix

    @classmethod
    def create(
        cls, model: SavedModel, stored: StoredLabels | None, labelled: Catalog, min_probability: float | None
    ) -> Tagger:
        """`labelled` has the current ids of the stored labels' rows."""
        rule, concepts = TagRule.from_step(model.classifier, min_probability), model.concepts
        salt = digest(model.pipeline.lineage, model.generation, min_probability)
        if not stored:
            return cls(rule, salt, concepts, make_blanks(0), LabelMatrix.from_dense(np.zeros((0, len(concepts)))))
        concepts += [stored.concepts[column] for column in np.flatnonzero(find_concepts(stored.concepts, concepts) < 0)]
        labels = stored.align(labelled).take_concepts(find_concepts(concepts, stored.concepts))
        rows = np.flatnonzero(labels.labelled_mask)
        return cls(rule, salt, concepts, take(labelled.ids, rows), labels[rows])

    @cached_property
    def version(self) -> str:
        return digest(self.salt, digest_strings(self.ids), self._label_hashes)

    def __call__(self, catalog: Catalog) -> Catalog:
        label_hashes = np.append(self._label_hashes, np.uint64(0))[index_in(catalog.ids, self.ids)]
        return replace(catalog, versions=mix(mix(catalog.versions, int(self.salt, 16)), label_hashes))

    def choose_tags(self, scores: Floats, ids: Strings) -> pa.ListArray:
        """Return each row's tags, the most probable first."""
        extra = ((0, 0), (0, len(self.concepts) - scores.shape[1]))
        tagged = np.pad(self.rule.apply(scores), extra)
        rows = np.flatnonzero((entries := index_in(ids, self.ids)) >= 0)
        signs = self.labels[entries[rows]].to_dense()
        has_class = (signs == POSITIVE).any(axis=1, keepdims=True) & self.rule.best_only
        tagged[rows] = (signs == POSITIVE) | (tagged[rows] & (signs == UNKNOWN) & ~has_class)
        offsets, columns = self.rule.rank(scores, tagged)
        return pa.ListArray.from_arrays(to_arrow(offsets.astype(np.int32)), take(strings(self.concepts), columns))

    @cached_property
    def _label_hashes(self) -> Digests:
        return self.labels.hash_rows(self.concepts)


@dataclass
class TagsTarget(Target[TagTable]):
    location: Location
    scorer: Scorer
    tagger: Tagger
    model: TaggingModel

    stage = "tag"
    output_class = TagTable
    may_be_redone = True  # Tags hold nothing that cannot be computed again.

    def find_continued(self) -> TagTable | None:
        table = TagTable.find(self.location)
        return table if table and table.header.chunk_rows * self._row_bytes <= 8 * MAX_CHUNK_BYTES else None

    def resume(self, output: TagTable, lease: Lease) -> TagTable:  # noqa: ARG002
        output = output.migrate()
        table = TagTable(self.location, replace(output.header, model=self.model), self.tagger.choose_tags)
        if output.header.model != self.model:
            table.journal.write_manifest(replace(table.read_manifest(), sources={}, finished=False))
            (table.journal.directory / "commits").delete_tree()  # They may hold another model's scores.
            table.write_header()
        return table

    def get_work(self, output: TagTable | None) -> RowWork:  # noqa: ARG002
        cost = self.scorer.steps.estimate_cost()
        return RowWork(
            partial(_score_rows, self.scorer.steps), self._row_bytes, cost.memory_bytes, uses_gpu=cost.uses_gpu
        )

    def create(self, lease: Lease) -> TagTable:  # noqa: ARG002
        TagTable.erase(self.location)
        layout = choose_layout(self.scorer.source, self._row_bytes)
        table = TagTable(self.location, TagsHeader(model=self.model, **layout), self.tagger.choose_tags)
        table.write_header()
        return table

    def describe_source(self) -> SourceState:
        return SourceState(
            url=self.scorer.source.location.name, version=get_content_version(self.scorer.source.partitions)
        )

    @property
    def _row_bytes(self) -> int:
        return 4 * len(self.model.concepts)


def update_tags(
    location: Location,
    model: SavedModel,
    sources: Iterable[Source],
    min_probability: float | None,
    session: Session,
    labelled: Catalog | None = None,
    invalid_chunks: Collection[int] = (),
) -> UpdateResult[TagTable]:
    """Tag the rows of the first of `sources` that the model takes. `labelled` saves looking for its labelled rows."""
    last_store = next(sources := iter(sources))
    scorer, stored = _find_scorer(model, chain([last_store], sources), session), StoredLabels.read(model)
    if labelled is None:
        labelled = select_candidates(last_store, [stored.to_file()] if stored else [], session).catalog
    tagger = Tagger.create(model, stored, labelled, min_probability)
    described = TaggingModel(model.generation, model.pipeline.lineage, model.concepts, stored.digest if stored else "")
    target = TagsTarget(location, scorer, tagger, described)
    return update_output(
        target, scorer.source.with_overlay(tagger), Writing(allow_removals=True), session, invalid_chunks
    )


def explain_stale_tags(table: TagTable) -> str | None:
    """Return why a run's finished tags do not follow from its model, its labels and its store, if they do not."""
    directory, tagged = RunDirectory(table.location.parent), table.header.model
    if not (model := find_model(directory.get_output("train"))):
        return None
    if (tagged.generation, tagged.lineage) != (model.generation, model.pipeline.lineage):
        return f"they are from generation {tagged.generation}, and the model is at {model.generation}"
    if table.header.format < FORMAT:
        return None
    if (labels := StoredLabels.read(model)) and labels.digest != tagged.labels:
        return "the labels have changed since"
    is_store = table.header.source.url in OUTPUTS.values()
    store = Store.find(directory.location / table.header.source.url) if is_store else None
    if (
        store
        and store.is_published
        and get_content_version(describe_output(store)["partitions"]) != table.header.source.version
    ):
        return f"{store.location} has changed since"
    return None


def _score_rows(steps: Pipeline, values: Any) -> Floats:
    return drop_embeddings(steps(values))


def _find_scorer(model: SavedModel, sources: Iterable[Source], session: Session) -> Scorer:
    """After a rollback or a rejection, the model may be older than the stores' steps, and needs an earlier source."""
    for source in sources:
        if model.inputs.head(len(source.pipeline.steps)).lineage == source.pipeline.lineage:
            break
    return Scorer.from_model(model, source, session)
