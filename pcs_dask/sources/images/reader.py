"""Reading images from any container: a fetcher gives their bytes, and the reader hashes and decodes them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched
from typing import Protocol

import numpy as np

from pcs_dask.arrays import Array, Digests, Ints
from pcs_dask.digests import digest_each
from pcs_dask.fitted import IMAGES
from pcs_dask.rows import IMAGE_WORK_BYTES, Batch, Rows
from pcs_dask.sources.images.decoding import DecodedImage, UnreadableError, decode_image
from pcs_dask.storage.location import Location

BATCH_IMAGES = 8
MIN_REMOTE_TASK_IMAGES, MAX_REMOTE_TASK_IMAGES, REMOTE_TASK_COUNT = 256, 1024, 64

type Content = bytes | UnreadableError


class Fetcher(Protocol):
    def fetch(self, keys: list[str], details: list[list[int]]) -> Iterator[Content]:
        """Yield each row's bytes, or why it has none. A failed read says nothing about the image, so it raises."""


@dataclass(frozen=True)
class ImageReader:
    fetcher: Fetcher

    def read(self, _positions: Ints, *details: Array) -> Iterator[Batch]:
        for rows in batched(map(_hash_and_decode, self._fetch(*details)), BATCH_IMAGES, strict=False):
            images = [result for _, result in rows if not isinstance(result, str)]
            problems = {index: result for index, (_, result) in enumerate(rows) if isinstance(result, str)}
            yield Batch(images, np.concatenate([content_hash for content_hash, _ in rows]), problems)

    def hash_contents(self, _positions: Ints, *details: Array) -> Digests:
        return digest_each(content if isinstance(content, bytes) else b"" for content in self._fetch(*details))

    def _fetch(self, keys: Array, details: Array) -> Iterator[Content]:
        return self.fetcher.fetch(keys.tolist(), details.tolist())


@dataclass(frozen=True)
class FileFetcher:
    root: Location

    def fetch(self, keys: list[str], _details: list[list[int]]) -> Iterator[Content]:
        return read_files([self.root / key for key in keys])


def make_image_template(fetcher: Fetcher, row_group: int = 1, remote: bool = False) -> Rows:
    return Rows.from_reader(
        ImageReader(fetcher), IMAGES, work_bytes=IMAGE_WORK_BYTES, row_group=row_group, remote=remote
    )


def choose_remote_row_group(row_count: int) -> int:
    """Return how many consecutive images of a remote container one task reads, so that they share their requests."""
    return min(max(row_count // REMOTE_TASK_COUNT, MIN_REMOTE_TASK_IMAGES), MAX_REMOTE_TASK_IMAGES)


def read_files(locations: list[Location]) -> Iterator[bytes]:
    """Remote files are requested a batch at a time."""
    if all(location.is_local for location in locations):
        yield from map(Location.read, locations)
        return
    with ThreadPoolExecutor(BATCH_IMAGES) as pool:
        yield from pool.map(Location.read, locations, buffersize=BATCH_IMAGES)


def _hash_and_decode(content: Content) -> tuple[Digests, DecodedImage | str]:
    if isinstance(content, UnreadableError):
        return digest_each([b""]), str(content)
    try:
        return digest_each([content]), decode_image(content)
    except UnreadableError as error:
        return digest_each([content]), str(error)
