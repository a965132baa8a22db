"""What `review` records beside answers.csv, which holds only the answers themselves."""

from dataclasses import dataclass, field

from pcs_dask.storage.location import Location
from pcs_dask.storage.records import CorruptionError, read_typed_record, write_record
from pcs_dask.storage.run_directory import RunDirectory

KIND = "review"


@dataclass(frozen=True)
class Draw:
    """A question that was drawn uniformly from one stratum of a concept's unlabelled rows."""

    id: str
    concept: str
    stratum: int
    """0 for the rows that were tagged at the time."""
    stratum_sizes: list[int]


@dataclass(frozen=True)
class ReviewLog:
    draws: list[Draw] = field(default_factory=list)
    """The oldest first."""
    skipped: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of id and concept."""
    withdrawn_ids: list[str] = field(default_factory=list)
    """The rows that had an answer removed on purpose, so that validation does not take it for a lost label."""

    @classmethod
    def read(cls, directory: RunDirectory) -> ReviewLog:
        try:
            return read_typed_record(cls.get_key(directory), cls) or cls()
        except CorruptionError as error:
            raise CorruptionError(f"{error} Restore or delete it; the answers are in {directory.answers}.") from None

    @staticmethod
    def get_key(directory: RunDirectory) -> Location:
        return directory.location / f"_{KIND}/log.json"

    def write(self, directory: RunDirectory) -> None:
        write_record(self.get_key(directory), self)
