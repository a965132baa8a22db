"""One published version of a run's tags, with all that choosing questions needs from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from pcs_dask.arrays import Floats
from pcs_dask.columns import is_in, make_blanks, strings
from pcs_dask.engine.selection import Selection, has_id, select_rows
from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.kernels.calibration import TagRule
from pcs_dask.labels.matrix import POSITIVE, LabelMatrix
from pcs_dask.labels.model import fold
from pcs_dask.queries.collection import Collection, open_collection
from pcs_dask.review.acquisition import SKETCH_WIDTH, sketch_vectors
from pcs_dask.review.answers import Answer, AnswerStore, Pair, ReviewState, get_labels
from pcs_dask.review.candidates import CandidatePool, CandidateScan, Kind, KnownPairs, collect_candidates
from pcs_dask.rows import BATCH_BYTES, Rows
from pcs_dask.stages.inputs import get_vectors
from pcs_dask.stages.labelled_rows import resolve_ids
from pcs_dask.stages.models.label_changes import find_concepts
from pcs_dask.stages.models.stored_labels import StoredLabels
from pcs_dask.storage.models import SavedModel, find_model
from pcs_dask.storage.outputs.tags import TagTable
from pcs_dask.storage.run_directory import RunDirectory

MAX_CONCEPT_CANDIDATES, MIN_CONCEPT_CANDIDATES, MAX_CANDIDATES = 512, 64, 200_000
MAX_CACHED_SKETCHES = 8192


@dataclass(frozen=True)
class Snapshot:
    collection: Collection
    table: TagTable
    model: SavedModel
    """The generation that made the tags."""
    labels: StoredLabels | None
    pool: CandidatePool
    rows: Selection
    """The vectors of the candidates."""
    session: Session
    _sketches: dict[str, Floats] = field(default_factory=dict)

    @classmethod
    def create(cls, answers: AnswerStore, session: Session, question_count: int = 0) -> Snapshot:
        """Scan the tags, for enough candidates to ask `question_count` questions at once. It takes no lock."""
        directory, table = answers.directory, find_tags(answers.directory)
        collection, concepts = open_collection(directory.location, session), table.header.model.concepts
        if not table.is_published:
            raise table.make_update_error()
        if not (model := find_model(directory.get_output("train"), table.header.model.generation)):
            raise InputError(f"{directory} has tags, but no model. Repeat `pcs-dask run`.")
        if ids := list({row_id for row_id, _ in ReviewState.read(directory).values}):
            answers.set_current_ids(resolve_ids(collection.vectors, ids, session))
        stored, min_probability = StoredLabels.read(model), directory.read_state().options.get("min_probability")
        limit = max(MIN_CONCEPT_CANDIDATES, min(MAX_CONCEPT_CANDIDATES, MAX_CANDIDATES // len(concepts)))
        scan = CandidateScan(
            TagRule.from_step(model.classifier, min_probability),
            _align_labels(stored, concepts),
            _mark_pairs(answers.read().values, concepts),
            max(limit, min(question_count, 8 * question_count // len(concepts))),
        )
        pool = collect_candidates(table, scan, session)
        rows = select_rows(collection.vectors, session, partial(has_id, pool.candidates.ids))
        return cls(collection, table, model, stored, pool, rows[rows.catalog.valid_mask], session)

    @property
    def concepts(self) -> list[str]:
        return self.table.header.model.concepts

    def get_column(self, concept: str) -> int:
        if (column := self._column_of.get(fold(concept))) is None:
            raise InputError(f"the model of {self.collection} has no concept {concept!r}.")
        return column

    def is_depleted(self, column: int, state: ReviewState, question_count: int) -> bool:
        """Whether a group of the concept has fewer than `question_count` open candidates, and a scan would add some."""
        concept = fold(self.concepts[column])
        for kind in set(Kind) - {Kind.UNTRAINED}:
            ids = self.pool.get_group(column, kind).ids.to_pylist()
            open_count = sum((row_id, concept) not in state.values for row_id in ids)
            if open_count < question_count and len(ids) < self.pool.group_sizes[column, kind]:
                return True
        return False

    def add_implied_answers(self, answers: list[Answer], state: ReviewState) -> list[Answer]:
        """With --exclusive, a yes implies a no for the row's earlier concept. Training refuses a row with two."""
        if not self.model.header.settings.get("exclusive"):
            return answers
        concept_of = {answer.id: answer.concept for answer in answers if answer.value == "yes"}
        rivals = [Answer(i, name, "no") for i, own in concept_of.items() for name in self.concepts if name != own]
        values = get_labels(self.labels, (rival.pair for rival in rivals))
        values |= {pair: value for pair, value in state.values.items() if value != "skip"}
        values |= {answer.pair: answer.value for answer in answers if answer.value}
        return answers + [rival for rival in rivals if values.get(rival.pair) == "yes"]

    def load_sketches(self, ids: list[str]) -> Floats:
        """Return a short vector for each candidate; zeros for a row that has left the store since it was tagged."""
        if len(self._sketches) > MAX_CACHED_SKETCHES:
            self._sketches.clear()
        if missing := [row_id for row_id in ids if row_id not in self._sketches]:
            selection = self.rows[is_in(self.rows.catalog.ids, strings(missing))]
            parts = get_vectors(selection, self.session).split_into_parts(BATCH_BYTES)
            sketches = (row for part in self.session.executor(0).map("review-vectors", _sketch, parts) for row in part)
            self._sketches.update(zip(selection.catalog.ids.to_pylist(), sketches, strict=True))
        absent = np.zeros(min(self.collection.vectors.pipeline.width, SKETCH_WIDTH), np.float32)
        return np.array([self._sketches.get(row_id, absent) for row_id in ids])

    @cached_property
    def _column_of(self) -> dict[str, int]:
        return {fold(concept): column for column, concept in enumerate(self.concepts)}


def find_tags(directory: RunDirectory) -> TagTable:
    if not directory.exists():
        raise InputError(f"{directory} is not a run's directory. `pcs-dask run` writes one.")
    if not (table := TagTable.find(directory.get_output("tag"))):
        raise InputError(
            f"{directory} has no tags to review. `pcs-dask run` writes them, given --concepts or --labels."
        )
    return table


def _align_labels(stored: StoredLabels | None, concepts: list[str]) -> KnownPairs:
    if not stored:
        return KnownPairs(make_blanks(0), LabelMatrix.from_dense(np.zeros((0, len(concepts)))))
    return KnownPairs(stored.ids, stored.matrix.take_concepts(find_concepts(concepts, stored.concepts)))


def _mark_pairs(pairs: Iterable[Pair], concepts: list[str]) -> KnownPairs:
    column_of, row_of = {fold(concept): column for column, concept in enumerate(concepts)}, dict[str, int]()
    keys = [row_of.setdefault(i, len(row_of)) * len(concepts) + column_of[c] for i, c in pairs if c in column_of]
    unknown = LabelMatrix.from_constant_rows(np.zeros(len(row_of), bool), np.ones(len(concepts), bool))
    signs = np.full(len(keys), POSITIVE, np.int8)
    matrix = LabelMatrix.from_entries(
        unknown.defaults, unknown.default_indices, np.sort(np.array(keys, np.int64)), signs
    )
    return KnownPairs(strings(list(row_of)), matrix)


def _sketch(rows: Rows) -> Floats:
    return sketch_vectors(rows.load())
