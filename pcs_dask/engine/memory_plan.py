"""What a stage is about to do, and whether it fits in a worker."""

from dataclasses import dataclass

from pcs_dask.engine.session import Session
from pcs_dask.errors import InputError
from pcs_dask.text import MIB, format_size

IDLE_WORKER_BYTES = 330 * MIB
"""A worker with its libraries loaded, its kernels compiled, and the heap that malloc keeps."""

USABLE_SHARE = 0.8
"""Dask pauses a worker above this share of its memory."""


@dataclass(frozen=True)
class MemoryPlan:
    stage: str
    rows: int
    tasks: int
    read_bytes: int
    write_bytes: int
    working_bytes: int
    """What a task holds at its peak."""

    @property
    def peak_bytes(self) -> int:
        return IDLE_WORKER_BYTES + self.working_bytes

    def check(self, memory_bytes: int) -> None:
        if self.peak_bytes > USABLE_SHARE * memory_bytes:
            needed = -(-int(self.peak_bytes / USABLE_SHARE) // 10**7) * 10
            raise InputError(
                f"{self.stage} needs about {format_size(self.peak_bytes)} a worker, which does not fit in "
                f"{format_size(memory_bytes)}. Pass --memory {needed}MB or more."
            )

    def announce(self, session: Session, quietly: bool = False) -> bool:
        """Check and show the plan. Return whether to carry it out, which a dry run does not."""
        self.check(session.memory_bytes)
        if not quietly:
            session.reporter.note(str(self))
        return not session.options.dry_run

    def summary(self) -> dict[str, int]:
        names = ("rows", "tasks", "read_bytes", "write_bytes", "peak_bytes")
        return {name: int(getattr(self, name)) for name in names}

    def __str__(self) -> str:
        reads = f"reads {format_size(self.read_bytes)}, " if self.read_bytes else ""
        return (
            f"{self.stage}: {self.rows:,} rows in {self.tasks:,} tasks; {reads}writes {format_size(self.write_bytes)}; "
            f"a worker needs up to {format_size(self.peak_bytes)}"
        )


def get_spare_bytes(memory_bytes: int) -> int:
    """What a task may hold without pausing its worker."""
    return max(int(USABLE_SHARE * memory_bytes) - IDLE_WORKER_BYTES, 16 * MIB)
