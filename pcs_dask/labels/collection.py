"""What reading labels needs to know about a source whose rows are files."""

from collections.abc import Collection, Iterator
from typing import Protocol

from pcs_dask.storage.location import Location


class FileCollection(Protocol):
    @property
    def location(self) -> Location:
        """The directory, glob or archive that the user named."""

    @property
    def root(self) -> Location:
        """The directory that ids and keys are relative to. For a VOC directory it is `JPEGImages`."""

    @property
    def directories(self) -> list[str]:
        """The distinct directories of the rows; an empty string stands for `root`."""

    @property
    def holds_images(self) -> bool: ...

    def list_ids(self, directories: Collection[str] | None = None) -> list[str]:
        """Return the ids of the rows directly in `directories`, or of all rows. It may be expensive."""

    def list_other_files(self, suffixes: tuple[str, ...]) -> Iterator[str]:
        """Yield the keys of the files that are not rows and have one of the lower-case `suffixes`, in any case."""
