"""What the page can ask of a run, independent of HTTP."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.labels.model import fold
from pcs_dask.queries.find import find_matches
from pcs_dask.review.answers import Answer, AnswerStore, Pair, Value, get_labels
from pcs_dask.review.quality import Quality, estimate_quality
from pcs_dask.review.questions import choose_questions
from pcs_dask.review.snapshot import Snapshot, find_tags
from pcs_dask.review.tag_parts import list_tagged_ids
from pcs_dask.review.web.images import ImageIndex
from pcs_dask.stages.continuity import get_content_version
from pcs_dask.storage.records import Record, to_record
from pcs_dask.storage.review_log import Draw
from pcs_dask.storage.run_directory import RunDirectory

PAGE_ROWS = 12
"""They fit a laptop's screen, so that answering the rest of a grid answers no unseen photo."""
PAGES_IN_SCAN, MAX_PAGE = 40, 10_000

type View = Literal["questions", "random", "tagged", "answered", "search", "similar"]


@dataclass(frozen=True)
class GridRequest:
    concept: str
    view: View
    page: Annotated[int, Meta(ge=0, le=MAX_PAGE)] = 0
    query: str = ""
    row: int = 0
    """For the view "similar"."""
    lowest_first: bool = True


@dataclass(frozen=True)
class Change:
    row: int
    concept: str
    value: Value | None


class ReviewService:
    """The page refers to rows by numbers that it was given, so it can name no other file and no other id."""

    def __init__(self, directory: RunDirectory, session: Session) -> None:
        self.answers, self._session = AnswerStore(directory), session
        self._snapshot: Snapshot | None = None
        self._images: tuple[str, ImageIndex | None] | None = None
        self._ids: list[str] = []
        self._row_of: dict[str, int] = {}
        self._draws: dict[Pair, Draw] = {}
        """Of the random questions that were shown. One is logged only if it is answered as a question."""
        self._last_listing: tuple[object, list[str]] = None, []
        self._lock, self._images_lock = threading.RLock(), threading.Lock()

    def get_snapshot(self) -> Snapshot:
        """Return the latest finished version of the tags. While a run rewrites them, the previous one serves."""
        with self._lock:
            table = find_tags(self.answers.directory)
            if not self._snapshot or (
                table.header != self._snapshot.table.header and table.is_finished(table.read_manifest())
            ):
                self._snapshot = Snapshot.create(self.answers, self._session)
            return self._snapshot

    def get_summary(self) -> Record:
        snapshot, state = self.get_snapshot(), self.answers.read()
        overall, by_concept = estimate_quality(state, snapshot.labels, snapshot.concepts)
        counts = Counter((concept, value) for (_, concept), value in state.values.items())
        labels, pipeline = get_labels(snapshot.labels, state.values), snapshot.collection.vectors.pipeline
        concepts = [
            {"name": name, "tagged": tagged_count, "quality": by_concept.get(name, Quality())}
            | {value: counts[fold(name), value] for value in ("yes", "no", "skip")}
            for name, tagged_count in zip(snapshot.concepts, snapshot.pool.tagged_counts.tolist(), strict=True)
        ]
        return to_record(
            {
                "name": self.answers.directory.location.name,
                "generation": snapshot.model.generation,
                "has_images": pipeline.input_width == 0,
                "has_text_search": bool(pipeline.embedding_bytes),
                "untrained_count": sum(value not in ("skip", labels.get(p)) for p, value in state.values.items()),
                "quality": overall,
                "concepts": concepts,
            }
        )

    def get_grid(self, request: GridRequest) -> Record:
        with self._lock:
            snapshot = self.get_snapshot()
            column, folded = snapshot.get_column(request.concept), fold(request.concept)
            if request.view in ("questions", "random"):
                ids, has_more = self._choose_questions(column, request.view == "random"), True
            else:
                ids = self._list_ids(snapshot, column, request)[request.page * PAGE_ROWS :]
                ids, has_more = ids[:PAGE_ROWS], len(ids) > PAGE_ROWS
            values, labels = self.answers.read().values, get_labels(snapshot.labels, ((i, folded) for i in ids))
            tiles = [
                {"row": self._get_row(i), "id": i, "value": values.get((i, folded)), "label": labels.get((i, folded))}
                for i in ids
            ]
        return {"tiles": tiles, "has_more": has_more}

    def save_changes(self, changes: Sequence[Change], are_questions: bool, is_undo: bool) -> Record:
        """Return, once the answers are on disk, the changes that undo them."""
        snapshot = self._snapshot or self.get_snapshot()  # Saving does not wait for a scan.
        answers = [
            Answer(self._get_id(c.row), snapshot.concepts[snapshot.get_column(c.concept)], c.value) for c in changes
        ]
        draws = [self._draws[answer.pair] for answer in answers if are_questions and answer.pair in self._draws]
        answers = answers if is_undo else snapshot.add_implied_answers(answers, self.answers.read())
        undo = self.answers.update(answers, draws)
        return to_record({"undo": [Change(self._row_of[answer.id], answer.concept, answer.value) for answer in undo]})

    def render_image(self, row: int, max_side: int) -> bytes | None:
        row_id, index = self._get_id(row), self.get_image_index()
        return index.render_jpeg(row_id, max_side) if index else None

    def get_image_index(self) -> ImageIndex | None:
        """The source is listed again only after the run's rows have changed."""
        collection = (self._snapshot or self.get_snapshot()).collection
        with self._images_lock:
            version = get_content_version(collection.vectors.partitions)
            if not self._images or self._images[0] != version:
                source = collection.open_images(self._session)
                self._images = version, ImageIndex(source) if source else None
            return self._images[1]

    def _choose_questions(self, column: int, random_only: bool) -> list[str]:
        snapshot, state = self.get_snapshot(), self.answers.read()
        if snapshot.is_depleted(column, state, PAGE_ROWS):
            self._snapshot = snapshot = Snapshot.create(self.answers, self._session)
        questions = choose_questions(snapshot, state, column, PAGE_ROWS, random_only)
        for question in questions:
            self._draws.pop(pair := (question.id, fold(question.concept)), None)
            if question.draw:
                self._draws[pair] = question.draw
        return [question.id for question in questions]

    def _list_ids(self, snapshot: Snapshot, column: int, request: GridRequest) -> list[str]:
        """Return the view's rows from the first, to beyond the requested page if there are more."""
        if request.view == "answered":
            return [i for i, concept in reversed(self.answers.read().values) if concept == fold(request.concept)]
        limit = (request.page // PAGES_IN_SCAN + 1) * PAGES_IN_SCAN * PAGE_ROWS + 1
        subject = {"tagged": (column, request.lowest_first), "search": request.query, "similar": request.row}
        if self._last_listing[0] != (key := (snapshot.table.header, request.view, subject[request.view], limit)):
            self._last_listing = key, self._scan_ids(snapshot, column, request, limit)
        return self._last_listing[1]

    def _scan_ids(self, snapshot: Snapshot, column: int, request: GridRequest, limit: int) -> list[str]:
        if request.view == "tagged":
            return list_tagged_ids(snapshot.table, column, limit, request.lowest_first, self._session)
        if request.view == "similar":
            query = {"id": self._get_id(request.row)}
        else:
            query = {"text" if snapshot.collection.vectors.pipeline.embedding_bytes else "id": request.query}
        return find_matches(snapshot.collection, self._session, limit, **query).ids

    def _get_row(self, row_id: str) -> int:
        if row_id not in self._row_of:
            self._row_of[row_id] = len(self._ids)
            self._ids.append(row_id)
        return self._row_of[row_id]

    def _get_id(self, row: int) -> str:
        if not 0 <= row < len(self._ids):
            raise InputError(f"row {row} has not been shown by this server. Reload the page.")
        return self._ids[row]
