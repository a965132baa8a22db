"""Reading and editing a run's answers.csv and its review log."""

import csv
import io
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from pcs_dask.columns import is_in, strings, take
from pcs_dask.errors import InputError, RunError, StorageError
from pcs_dask.labels.matrix import NEGATIVE, POSITIVE
from pcs_dask.labels.model import fold
from pcs_dask.labels.tables.delimited import read_delimited
from pcs_dask.labels.tables.headers import name_columns
from pcs_dask.labels.tables.values import OTHER, parse_indicators
from pcs_dask.progress import SilentReporter
from pcs_dask.sources.text_files import read_text
from pcs_dask.stages.models.stored_labels import StoredLabels
from pcs_dask.storage.location import Location
from pcs_dask.storage.lock import lock
from pcs_dask.storage.review_log import KIND, Draw, ReviewLog
from pcs_dask.storage.run_directory import RunDirectory
from pcs_dask.text import escape_cell, unescape_cell

COLUMNS = ("id", "concept", "value")
LOCK_TIMEOUT_SECONDS, LOCK_RETRY_SECONDS = 20, 0.02

type Value = Literal["yes", "no", "skip"]
type Pair = tuple[str, str]
"""An id and a case-folded concept."""

VALUE_OF_SIGN: dict[int, Value] = {POSITIVE: "yes", NEGATIVE: "no"}
VALUE_OF_INDICATOR: dict[int, Value] = {1: "yes", 0: "no", -1: "no"}


@dataclass(frozen=True)
class Answer:
    id: str
    concept: str
    value: Value | None
    """None removes the pair's answer."""

    @cached_property
    def pair(self) -> Pair:
        return self.id, fold(self.concept)


@dataclass(frozen=True)
class AnswerTable:
    lines: list[tuple[Answer, tuple[str, ...]]] = field(default_factory=list)
    """Each with its cells in `extra_columns`, which a user may have added."""
    extra_columns: tuple[str, ...] = ()

    @classmethod
    def read(cls, location: Location) -> AnswerTable:
        table = name_columns(read_delimited(location, read_text(location).removeprefix("\ufeff")), [])
        if None in (names := [table.find_column(name) for name in COLUMNS]):
            raise InputError(f"{location} needs the columns id, concept and value, and has {', '.join(table.columns)}.")
        ids, concepts, cells = (table.columns[name or ""] for name in names)
        indicators, extra = parse_indicators(cells).tolist() if cells else [], table.drop_columns(*names).columns
        if OTHER in indicators or (0 in indicators and -1 in indicators):
            row = indicators.index(OTHER if OTHER in indicators else -1)
            raise InputError(
                f"{location} has the value {cells[row][:80]!r} for id {ids[row]!r}. Write 1, 0 or nothing."
            )
        answers = map(
            Answer, map(unescape_cell, ids), map(unescape_cell, concepts), map(VALUE_OF_INDICATOR.get, indicators)
        )
        return cls([(line[0], line[1:]) for line in zip(answers, *extra.values(), strict=True)], tuple(extra))

    def write(self, location: Location) -> None:
        writer, cell_of = csv.writer(text := io.StringIO()), {"yes": 1, "no": 0}
        writer.writerow([*COLUMNS, *self.extra_columns])
        writer.writerows(
            [escape_cell(answer.id), escape_cell(answer.concept), cell_of.get(answer.value or ""), *extra]
            for answer, extra in self.lines
        )
        location.write(text.getvalue().encode())


@dataclass(frozen=True)
class ReviewState:
    table: AnswerTable
    log: ReviewLog

    @classmethod
    def read(cls, directory: RunDirectory) -> ReviewState:
        has_answers = directory.answers.name in directory.location.list_names()
        return cls(AnswerTable.read(directory.answers) if has_answers else AnswerTable(), ReviewLog.read(directory))

    @cached_property
    def values(self) -> dict[Pair, Value]:
        """The skips, and then the answers in the order in which they were given."""
        values: dict[Pair, Value] = {(row_id, fold(concept)): "skip" for row_id, concept in self.log.skipped}
        return values | {answer.pair: answer.value for answer, _ in self.table.lines if answer.value}

    def rename_ids(self, current_ids: Mapping[str, str]) -> ReviewState:
        if not current_ids:
            return self

        def rename[T: (Answer, Draw)](item: T) -> T:
            return replace(item, id=current_ids[item.id]) if item.id in current_ids else item

        skipped = [(current_ids.get(row_id, row_id), concept) for row_id, concept in self.log.skipped]
        return ReviewState(
            replace(self.table, lines=[(rename(answer), extra) for answer, extra in self.table.lines]),
            replace(self.log, draws=list(map(rename, self.log.draws)), skipped=skipped),
        )

    def apply(self, answers: Sequence[Answer], draws: Sequence[Draw]) -> ReviewState:
        """A later answer replaces an earlier one for the same pair, and so does a later draw."""
        changes, log = {answer.pair: answer for answer in answers}, self.log
        extra_of, blank = {old.pair: extra for old, extra in self.table.lines}, ("",) * len(self.table.extra_columns)
        lines = [line for line in self.table.lines if line[0].pair not in changes]
        lines += [(new, extra_of.get(pair, blank)) for pair, new in changes.items() if new.value in ("yes", "no")]
        skipped = [(row_id, concept) for row_id, concept in log.skipped if (row_id, fold(concept)) not in changes]
        skipped += [(new.id, new.concept) for new in changes.values() if new.value == "skip"]
        withdrawn = {new.id for pair, new in changes.items() if pair in extra_of and new.value in (None, "skip")}
        draw_of = {(draw.id, fold(draw.concept)): draw for draw in (*log.draws, *draws)}
        log = ReviewLog(list(draw_of.values()), skipped, sorted(withdrawn.union(log.withdrawn_ids)))
        return ReviewState(replace(self.table, lines=lines), log)


class AnswerStore:
    """Edits take a lock of their own, so they neither wait for a run nor overwrite another process's edits."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self._current_ids: Mapping[str, str] = {}
        self._cached: tuple[object, ReviewState] | None = None
        self._lock = threading.RLock()

    def read(self) -> ReviewState:
        with self._lock:
            version = self._get_version()
            if not self._cached or self._cached[0] != version:
                self._cached = version, ReviewState.read(self.directory).rename_ids(self._current_ids)
            return self._cached[1]

    def set_current_ids(self, current_ids: Mapping[str, str]) -> None:
        """Replace former and abbreviated ids from now on, so that one pair never has two lines."""
        with self._lock:
            renames = {given: current for given, current in current_ids.items() if given != current}
            if renames != self._current_ids:
                self._current_ids, self._cached = renames, None

    def update(self, answers: Sequence[Answer], draws: Sequence[Draw] = ()) -> list[Answer]:
        """Write the answers durably, and return those that undo them."""
        with self._lock, self._lock_files():
            before = self.read()
            after = before.apply(answers, draws)
            if after.log != before.log:  # First: a withdrawal without its record would count as a lost label.
                after.log.write(self.directory)
            if after.table != before.table:
                after.table.write(self.directory.answers)
            self._cached = self._get_version(), after
        return [replace(answer, value=before.values.get(answer.pair)) for answer in answers]

    def _get_version(self) -> object:
        return self.directory.answers.get_entry(), ReviewLog.get_key(self.directory).get_entry()

    @contextmanager
    def _lock_files(self) -> Iterator[None]:
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        with ExitStack() as stack:
            while True:
                try:
                    stack.enter_context(lock(self.directory.location, KIND, SilentReporter()))
                    break
                except RunError as error:
                    if isinstance(error, StorageError) or time.monotonic() > deadline:
                        raise
                    time.sleep(LOCK_RETRY_SECONDS)
            yield


def get_labels(stored: StoredLabels | None, pairs: Iterable[Pair]) -> dict[Pair, Value]:
    """Return the labels that a model was made with, for those of `pairs` that have one."""
    if not stored or not (pairs := list(pairs)):
        return {}
    rows = np.flatnonzero(is_in(stored.ids, strings([row_id for row_id, _ in pairs])))
    row_of = {row_id: row for row, row_id in enumerate(take(stored.ids, rows).to_pylist())}
    column_of = {fold(concept): column for column, concept in enumerate(stored.concepts)}
    signs = stored.matrix[rows].to_dense()
    known = (pair for pair in pairs if pair[0] in row_of and pair[1] in column_of)
    return {pair: VALUE_OF_SIGN[sign] for pair in known if (sign := signs[row_of[pair[0]], column_of[pair[1]]])}
