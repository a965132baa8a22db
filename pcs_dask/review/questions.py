"""From candidates to questions: how many for each concept, and which."""

import heapq
from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from pcs_dask.digests import digest
from pcs_dask.labels.model import fold
from pcs_dask.review.acquisition import choose_rows
from pcs_dask.review.answers import ReviewState
from pcs_dask.review.candidates import Kind
from pcs_dask.review.quality import STRATUM_COUNT
from pcs_dask.review.snapshot import Snapshot
from pcs_dask.storage.review_log import Draw

RANDOM_PERIOD = 6
"""One question in this many is random."""
CONTRADICTION_PERIOD = 4
STRATUM_SHARES = (2, 1, 1)
WINDOW_ROWS, WINDOW_CHOICES, MAX_EVIDENCE_ROWS = 160, 48, 128
"""The Gaussian process sees this many candidates at once, and chooses at most that many from them."""
ALLOCATION_POWER = 0.5


@dataclass(frozen=True)
class Question:
    id: str
    concept: str
    probability: float
    draw: Draw | None = None
    """Only for a random question."""


@dataclass(frozen=True)
class _Candidate:
    margin: float
    probability: float


def choose_queue(snapshot: Snapshot, state: ReviewState, count: int) -> list[Question]:
    """Return up to `count` questions, alternating between the concepts so that any prefix is a fair queue."""
    counts = _allocate_questions(snapshot, state, count)
    by_concept = [choose_questions(snapshot, state, column, counts[column]) for column in sorted(counts)]
    return [question for turn in zip_longest(*by_concept) for question in turn if question]


def choose_questions(
    snapshot: Snapshot, state: ReviewState, column: int, count: int, random_only: bool = False
) -> list[Question]:
    """Return up to `count` unanswered questions about one concept, in an order that hides which are random."""
    chooser = _Chooser(snapshot, state, column)
    chooser.add_random(count if random_only else chooser.count_due_random(count))
    if not random_only:
        chooser.add_contradicted(min(-(-count // CONTRADICTION_PERIOD), count - len(chooser.chosen)))
        chooser.add_uncertain(count - len(chooser.chosen))
        chooser.add_contradicted(count - len(chooser.chosen))
    return sorted(chooser.chosen.values(), key=lambda question: digest(question.id, question.concept))


class _Chooser:
    def __init__(self, snapshot: Snapshot, state: ReviewState, column: int) -> None:
        self.chosen: dict[str, Question] = {}
        self._snapshot, self._column, self._concept = snapshot, column, snapshot.concepts[column]
        folded = fold(self._concept)
        self._values = {row_id: value for (row_id, concept), value in state.values.items() if concept == folded}
        self._strata = Counter(d.stratum for d in state.log.draws if d.id in self._values and fold(d.concept) == folded)
        self._groups = {kind: self._list_group(kind) for kind in Kind}

    def count_due_random(self, count: int) -> int:
        """The column sets the phase, so that short lists for many concepts have their share too."""
        asked_count = len(self._values) + self._column
        return (asked_count + count) // RANDOM_PERIOD - asked_count // RANDOM_PERIOD

    def add_random(self, count: int) -> None:
        """Each stratum's candidates are in random order, so its first open one is a uniform draw."""
        sizes = self._snapshot.pool.group_sizes[self._column, :STRATUM_COUNT].tolist()
        open_ids = [self._list_open(Kind(stratum))[::-1] for stratum in range(STRATUM_COUNT)]
        for _ in range(min(count, sum(map(len, open_ids)))):
            strata = [(self._column + offset) % STRATUM_COUNT for offset in range(STRATUM_COUNT)]
            stratum = min((s for s in strata if open_ids[s]), key=lambda s: self._strata[s] / STRATUM_SHARES[s])
            self._strata[stratum] += 1
            row_id = open_ids[stratum].pop()
            self._add(Kind(stratum), row_id, Draw(row_id, self._concept, stratum, sizes))

    def add_contradicted(self, count: int) -> None:
        for row_id in self._list_open(Kind.CONTRADICTED)[:count]:
            self._add(Kind.CONTRADICTED, row_id)

    def add_uncertain(self, count: int) -> None:
        margins = {row_id: item.margin for group in self._groups.values() for row_id, item in group.items()}
        signs = {
            i: 1 if value == "yes" else -1 for i, value in self._values.items() if i in margins and value != "skip"
        }
        evidence = list(signs)[-MAX_EVIDENCE_ROWS:]
        while count > 0 and (window := self._list_open(Kind.UNCERTAIN)[:WINDOW_ROWS]):
            ids = window + evidence
            rows = choose_rows(
                np.array([margins[row_id] for row_id in ids]),
                self._snapshot.load_sketches(ids),
                np.array([signs.get(row_id, 0) for row_id in ids]),
                np.arange(len(ids)) < len(window),
                min(count, WINDOW_CHOICES),
            )
            for row in rows:
                self._add(Kind.UNCERTAIN, ids[row])
            count -= len(rows)

    def _add(self, kind: Kind, row_id: str, draw: Draw | None = None) -> None:
        self.chosen[row_id] = Question(row_id, self._concept, self._groups[kind][row_id].probability, draw)

    def _list_open(self, kind: Kind) -> list[str]:
        return [row_id for row_id in self._groups[kind] if row_id not in self._values and row_id not in self.chosen]

    def _list_group(self, kind: Kind) -> dict[str, _Candidate]:
        group = self._snapshot.pool.get_group(self._column, kind)
        items = map(_Candidate, group.margins.tolist(), group.probabilities.tolist())
        return dict(zip(group.ids.to_pylist(), items, strict=True))


def _allocate_questions(snapshot: Snapshot, state: ReviewState, count: int) -> Counter[int]:
    """Give each question to the concept with the most expected errors for its answers so far, by highest averages."""
    pool, asked_counts = snapshot.pool, Counter(concept for _, concept in state.values)
    sizes = np.bincount(pool.candidates.groups, minlength=pool.group_sizes.size).reshape(pool.group_sizes.shape)
    capacities = (sizes[:, Kind.UNCERTAIN] + sizes[:, Kind.CONTRADICTED]).tolist()
    weights = ((1 + pool.expected_errors + pool.group_sizes[:, Kind.CONTRADICTED]) ** ALLOCATION_POWER).tolist()
    counts = Counter[int]()

    def make_entry(column: int) -> tuple[float, int]:
        return (asked_counts[fold(snapshot.concepts[column])] + counts[column] + 0.25) / weights[column], column

    heap = sorted(make_entry(column) for column, capacity in enumerate(capacities) if capacity)
    for _ in range(min(count, sum(capacities))):
        _, column = heapq.heappop(heap)
        counts[column] += 1
        if counts[column] < capacities[column]:
            heapq.heappush(heap, make_entry(column))
    return counts
