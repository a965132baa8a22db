"""Tar shards, as WebDataset and img2dataset write them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from posixpath import splitext

import numpy as np
import pyarrow as pa

from pcs_dask.columns import make_blanks, strings
from pcs_dask.digests import digest_each, mix
from pcs_dask.errors import InputError
from pcs_dask.sources.directory_names import escape_name
from pcs_dask.sources.images.reader import Content
from pcs_dask.sources.images.tars import list_tar, open_tar_stream, read_plain_tar, read_tar_stream
from pcs_dask.sources.lakes.index import Block, IndexedRows, split_into_blocks
from pcs_dask.sources.listing import is_image
from pcs_dask.sources.streams import File, translate_read_errors
from pcs_dask.sources.zips import Member
from pcs_dask.storage.location import Entry, Location

SAMPLE_FIELD = re.compile(r"(?i)(.*?)\.((?:[a-z_]\w*\.)?\w+)", re.DOTALL)
"""WebDataset names a member by its sample and its field, as in 0001.jpg and 0001.depth.png."""
CLASS_COLUMN = "label"


def index_tar_shard(file: File, key: str | None) -> Iterator[Block]:
    listing = list_tar(file)
    keys = _select_field(file, list(filter(is_image, listing.members)), key)
    classes = match_class_files(keys, listing.class_files)
    compressed_bytes, file_version = file.entry.size * listing.is_compressed, digest_each([file.entry.version.encode()])
    for block in split_into_blocks(len(keys)):
        details = np.array([(*listing.members[key], compressed_bytes) for key in keys[block]], np.uint64)
        rows = IndexedRows(
            names=strings(list(map(escape_name, keys[block]))),
            splits=make_blanks(len(details)),
            versions=mix(details[:, 0], file_version),  # A tar has no checksums, so any change may affect any member.
            urls=make_blanks(len(details)),
            details=details,
        )
        columns = {CLASS_COLUMN: strings(classes[block])} if any(classes[block]) else {}
        attributes = pa.Table.from_arrays(list(columns.values()), list(columns))
        yield Block.encode(rows, attributes, sequential_rows=len(keys) if listing.is_compressed else 1)


def match_class_files(image_keys: Iterable[str], class_files: Mapping[str, bytes]) -> list[str]:
    """Return the text of each image's .cls file, or an empty string."""
    texts = {splitext(key)[0]: data.decode("utf-8-sig", "replace").strip() for key, data in class_files.items()}
    return [texts.get(splitext(key)[0]) or texts.get(_split_field(key)[0], "") for key in image_keys]


@dataclass(frozen=True)
class TarShardFetcher:
    root: Location

    def fetch(self, keys: list[str], details: list[list[int]]) -> Iterator[Content]:
        for (key, compressed_bytes), rows in groupby(zip(keys, details, strict=True), lambda row: (row[0], row[1][-1])):
            location, members = self.root / key, [Member(*row[:-1]) for _, row in rows]
            if compressed_bytes:
                with (
                    translate_read_errors(location),
                    open_tar_stream(File(location, Entry(compressed_bytes, ""))) as stream,
                ):
                    yield from read_tar_stream(location, stream, members)
            else:
                yield from read_plain_tar(location, members)


def _split_field(key: str) -> tuple[str, str]:
    match = SAMPLE_FIELD.fullmatch(key)
    return (match[1], match[2].lower()) if match else (key, "")


def _select_field(file: File, keys: list[str], field: str | None) -> list[str]:
    """Where most samples have several images, such as a photo and its mask, `field` must name one of them."""
    samples, fields = zip(*map(_split_field, keys), strict=True) if keys else ((), ())
    counts = Counter(samples)
    if 2 * sum(count > 1 for count in counts.values()) <= len(counts) or len(counts) < 2:
        return keys
    if field is None or field.lower() not in fields:
        common = ", ".join(name for name, _ in Counter(fields).most_common(5))
        raise InputError(f"the samples of {file.location} have several images each. Choose with --key among: {common}.")
    return [key for key, own_field in zip(keys, fields, strict=True) if own_field == field.lower()]
