"""An XMP sidecar for each tagged image."""

from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from posixpath import splitext

import pyarrow as pa

from pcs_dask.columns import is_equal, to_paths
from pcs_dask.errors import RunError
from pcs_dask.exports.xmp import InvalidXmpError, merge_keywords
from pcs_dask.options.exporting import SidecarName
from pcs_dask.sources.listed_files import ListedCollection
from pcs_dask.sources.source import Source
from pcs_dask.storage.location import Location
from pcs_dask.storage.records import Record
from pcs_dask.text import format_truncated_list

REMOTE_THREAD_COUNT = 16
LISTED_FAILURES = 5


@dataclass
class SidecarWriter:
    root: Location
    naming: SidecarName
    keys_by_id: dict[str, str] = field(default_factory=dict)
    """The paths of the images whose id is not their path."""

    @classmethod
    def create(cls, out: Location, naming: SidecarName, images: Source | None) -> SidecarWriter:
        if not (images and isinstance(images.collection, ListedCollection)):  # A lake's keys are not its images' paths.
            return cls(out, naming)
        keys_by_id: dict[str, str] = {}
        for partition in images.partitions:
            catalog = partition.read_catalog()
            catalog = catalog[~is_equal(catalog.ids, catalog.keys)]
            keys_by_id |= zip(catalog.ids.to_pylist(), to_paths(catalog.keys), strict=True)
        root = images.collection.root  # In a VOC directory, it is JPEGImages.
        is_beside_images = type(root) is Location and out.holds(images.location) and images.location.holds(out)
        return cls(root if is_beside_images else out, naming, keys_by_id)

    def write_all(self, tables: Iterable[pa.Table]) -> Record:
        """A sidecar that cannot be merged is left as it is, and raises RunError once all the others are written."""
        row_count = written_count = failure_count = 0
        failures: list[str] = []
        with ThreadPoolExecutor(1 if self.root.is_local else REMOTE_THREAD_COUNT) as pool:
            for table in tables:
                by_stem = defaultdict(list)  # Images that differ only in their extension may share a sidecar.
                for row_id, tags in zip(table["id"].to_pylist(), table["tags"].to_pylist(), strict=True):
                    key = self.keys_by_id.get(row_id, row_id)
                    by_stem[splitext(key)[0]].append((key, tags))
                row_count += len(table)
                for count, problems in pool.map(self._write_group, by_stem.values(), buffersize=256):
                    written_count, failure_count = written_count + count, failure_count + len(problems)
                    failures = [*failures, *problems][:LISTED_FAILURES]
        if failure_count:
            raise RunError(
                f"{written_count:,} sidecars were written, and {failure_count:,} left as they are: "
                f"{format_truncated_list(failures, failure_count, LISTED_FAILURES)}. Correct those, and export again."
            )
        return {"rows": row_count, "written_files": written_count}

    def _write_group(self, images: list[tuple[str, list[str]]]) -> tuple[int, list[str]]:
        written_count, problems = 0, []
        for key, tags in images:
            relative_key = key.removeprefix(f"{self.root.url}/")
            if {"", ".."} & set(relative_key.replace("\\", "/").split("/")):
                problems += [f"the id {key!r} is not a path below {self.root}"] * bool(tags)
                continue
            sidecar, data = self._find_sidecar(relative_key)
            try:
                if merged := merge_keywords(data, tags, splitext(key)[1][1:].lower().replace(":", "")):
                    _replace_file(sidecar, merged, exists=data is not None)
                    written_count += 1
            except (InvalidXmpError, PermissionError) as error:
                problems.append(f"{sidecar} ({error})")
        return written_count, problems

    def _find_sidecar(self, key: str) -> tuple[Location, bytes | None]:
        """An existing sidecar of either name is used, since a second one would hide it from readers."""
        stems = [key, splitext(key)[0]][:: 1 if self.naming == "full" else -1]
        candidates = [self.root / f"{stem}{suffix}" for stem in dict.fromkeys(stems) for suffix in (".xmp", ".XMP")]
        existing = ((each, data) for each in candidates if (data := each.read_if_present()) is not None)
        return next(existing, (candidates[0], None))


def _replace_file(location: Location, data: bytes, exists: bool) -> None:
    """An existing local file keeps its permissions, and a symbolic link to it stays one."""
    if not (exists and location.is_local):
        location.write(data, durable=False)
        return
    path = Path(location.url).resolve()
    if path.suffix.lower() != ".xmp":
        raise InvalidXmpError(f"it is a link to {path.name}")
    mode = path.stat().st_mode
    Location(str(path)).write(data)
    path.chmod(mode)
