"""The directory that `run` fills, and what it remembers between runs."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pcs_dask.arrays import Digests
from pcs_dask.columns import Columns, Strings, make_blanks
from pcs_dask.digests import digest
from pcs_dask.options.base import Settings
from pcs_dask.storage.location import Location
from pcs_dask.storage.outputs.journal import Journal
from pcs_dask.storage.records import (
    FORMAT,
    CorruptionError,
    read_record,
    read_typed_record,
    read_with_checksum,
    write_record,
    write_with_checksum,
)

KIND = "run"
OUTPUTS = {"extract": "features.zarr", "reduce": "reduced.zarr", "train": "model", "tag": "tags"}
ANSWERS = "answers.csv"


@dataclass(frozen=True)
class RunState:
    """What the last run that reached its end left."""

    source: str | None = None
    options: Settings = field(default_factory=dict)
    route: list[str] | None = None
    """The stages that write stores."""
    rows: int = 0
    split_rows: int = 0
    rejected_options: Settings = field(default_factory=dict)
    """Of a run whose candidate model was rejected. Only --accept-model applies them."""
    totals: dict[str, Any] = field(default_factory=dict)
    """What the next run's changes are counted from."""


@dataclass(frozen=True)
class Attempt:
    """The last run, if it did not succeed. Without an `error` it was killed, or is still going on."""

    time: str
    error: str | None = None
    is_rejection: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class SplitTable(Columns):
    """The rows that were labelled or given a split. It outlives the stores, which --overwrite may redo."""

    ids: Strings
    splits: Strings
    former_ids: Strings
    content_hashes: Digests
    """0 where unknown."""

    @classmethod
    def from_splits(cls, ids: Strings, splits: Strings) -> SplitTable:
        return cls(
            ids=ids, splits=splits, former_ids=make_blanks(len(ids)), content_hashes=np.zeros(len(ids), np.uint64)
        )


NO_SPLITS = SplitTable.from_splits(make_blanks(0), make_blanks(0))


@dataclass(frozen=True)
class RunDirectory:
    location: Location

    def __str__(self) -> str:
        return str(self.location)

    @property
    def journal(self) -> Journal:
        return Journal(self.location / f"_{KIND}")

    @property
    def report(self) -> Location:
        return self.location / "report.html"

    @property
    def answers(self) -> Location:
        return self.location / ANSWERS

    def exists(self) -> bool:
        return bool(self.journal.directory.list_names())

    def get_record(self, name: str) -> Location:
        return self.journal.directory / f"{name}.json"

    def get_output(self, stage: str) -> Location:
        """The stage "index", which stands in where no store is written, keeps its journal in the directory itself."""
        return self.location / OUTPUTS[stage] if stage in OUTPUTS else self.journal.directory

    def list_started_outputs(self) -> dict[str, Location]:
        """Return the outputs that exist, finished or not, by stage."""
        names, journals = self.location.list_names(), {"_store", "_model", "_tags"}
        outputs = {stage: self.location / name for stage, name in OUTPUTS.items()}
        return {
            stage: output
            for stage, output in outputs.items()
            if f"_{output.name}" in names or (output.name in names and journals.intersection(output.list_names()))
        }

    def verify_records(self) -> None:
        self.read_splits()
        if (self.journal.read_last_success() or {}).get("format") == FORMAT:
            names = self.journal.directory.list_names()
            if "_tags" in self.location.list_names() and "evaluation.json" not in names and not self.read_attempt():
                raise CorruptionError(
                    f"{self.get_record('evaluation')} is missing. The next `pcs-dask run` writes it again."
                )
        for name in self.journal.directory.list_names():
            if name.endswith(".json"):
                read_record(self.journal.directory / name)
        page, record = self.report.read_if_present(), read_record(self.get_record("report"))
        if page and record and record["page"] != digest(page):
            raise CorruptionError(f"{self.report} is damaged. The next `pcs-dask run` writes it again.")

    def read_state(self) -> RunState:
        state = read_typed_record(self.get_record("job"), RunState)
        if state is None and self.journal.read_last_success():
            raise CorruptionError(
                f"{self.get_record('job')}, which holds the remembered options, is missing. Restore it, or repeat the "
                "first command with all its options and --overwrite."
            )
        return state or RunState()

    def write_state(self, state: RunState) -> None:
        write_record(self.get_record("job"), state)

    def read_attempt(self) -> Attempt | None:
        return read_typed_record(self.get_record("attempt"), Attempt)

    def write_attempt(self, attempt: Attempt) -> None:
        write_record(self.get_record("attempt"), attempt)

    def read_splits(self, state: RunState | None = None) -> SplitTable:
        """The splits bind only once something may have been fitted with them."""
        state, names = state or self.read_state(), self.journal.directory.list_names()
        if state.source is None and not self.list_started_outputs():
            return NO_SPLITS
        if "splits.arrows" not in names and "ledger.parquet" in names:
            from pcs_dask.storage.outputs.version_1 import read_ledger

            ledger, _ = read_ledger(self.journal.directory)
            return SplitTable.from_splits(ledger.ids, ledger.splits)
        if "splits.arrows" in names or state.split_rows:
            return SplitTable.from_bytes(read_with_checksum(self.journal.directory / "splits.arrows")[0])
        return NO_SPLITS

    def write_splits(self, splits: SplitTable) -> None:
        write_with_checksum(self.journal.directory / "splits.arrows", splits.to_bytes())
        (self.journal.directory / "ledger.parquet").delete()
